import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import probestore as ps
from probestore import ProbestoreError
from probestore.config import InputConfig
from probestore.models.source import ModelSource
from probestore.training.splits import Splits
from probestore.workflows.run_workflow import plan_run
from testing.tiny_runs import (
    COLUMN_BEHAVIOR,
    build_tiny_recipe,
    fail_on_model_load,
    generate_labeled_rows,
    generate_tiny_rows,
)


def test_test_metrics_match_the_live_guard(tiny_run, tiny_model_directory):
    results, rows = json.loads((tiny_run / "results.json").read_text()), generate_tiny_rows(1200)
    splits = plan_run(build_tiny_recipe(), rows, tiny_model_directory, tiny_run).splits
    test = splits.partition_rows(np.ones(len(rows), bool)).test.rows
    live_results = ps.Guard.load(tiny_run / "guard").generate([rows[row] for row in test])
    records = ps.open(tiny_run / "store.zarr").records.take(test).to_pylist()
    actual_labels = [
        "match" if record["completion"][:1].isascii() and record["completion"] else "no match" for record in records
    ]
    is_consistent = [
        result.label == answer for result, answer in zip(live_results, actual_labels, strict=True) if result.exited
    ]
    forward_pass_count = sum(len(record["completion_ids"]) for record in records)
    assert results["test"]["rows"] == len(test) and results["test"]["failure_rate_before"] is None
    assert results["test"]["coverage"] == len(is_consistent) / len(test)
    assert results["test"]["consistency"] == pytest.approx(np.mean(is_consistent))
    assert results["test"]["cost_reduction"] == pytest.approx(
        1 - sum(max(1, result.tokens_generated) for result in live_results) / forward_pass_count
    )


def test_a_finished_run_repeats_without_the_model(tiny_run, tiny_model_directory, tmp_path, monkeypatch):
    output_directory = shutil.copytree(tiny_run, tmp_path / "out")
    monkeypatch.setattr(ModelSource, "load", fail_on_model_load)
    ps.run(
        build_tiny_recipe(), generate_tiny_rows(1200), tiny_model_directory, output_directory, target=0.93, device="cpu"
    )
    for name in ("results.json", "report.html", "guard/guard.json"):
        assert (output_directory / name).read_bytes() == (tiny_run / name).read_bytes()
    limited_results = ps.run(
        build_tiny_recipe(), generate_tiny_rows(1200), tiny_model_directory, output_directory, limit=700, target=0.8
    )
    assert sum(limited_results["rows"].values()) == 700 and limited_results["certificate"]["target"] == 0.8


def test_test_rows_decide_nothing_and_calibration_rows_only_the_threshold(tiny_model_directory, tmp_path):
    recipe, rows = build_tiny_recipe(behavior=COLUMN_BEHAVIOR), generate_labeled_rows(600)
    partition = plan_run(recipe, rows, tiny_model_directory, tmp_path).splits.partition_rows(np.ones(600, bool))
    names = np.where(partition.select_mask, "select", "unchanged")
    names[partition.calibration.rows], names[partition.test.rows] = "calibrate", "test"

    def train_with_flipped_labels(split):
        flip = {"bad": "fine", "fine": "bad"}
        changed = [
            row | {"judged": flip[row["judged"]]} if name == split else row
            for row, name in zip(rows, names, strict=True)
        ]
        ps.run(recipe, changed, tiny_model_directory, tmp_path)
        return (tmp_path / "guard/probe.safetensors").read_bytes(), ps.Guard.load(tmp_path / "guard", lazy=True)

    (probe, guard), (test_probe, test_guard), (other_probe, other_guard) = map(
        train_with_flipped_labels, [None, "test", "calibrate"]
    )
    assert probe == test_probe == other_probe != train_with_flipped_labels("select")[0]
    assert guard.certificate == test_guard.certificate and guard.certificate.can_act
    assert not other_guard.certificate.can_act and not any(result.exited for result in other_guard.generate(rows[:20]))


@pytest.mark.parametrize(("kind", "promise", "text"), [("abstain", "precision", "No."), ("flag", "recall", "")])
def test_alarm_metrics_and_actions(tiny_model_directory, tmp_path, kind, promise, text):
    action = {"kind": kind, "on": "bad", "promise": promise, "message": "No."}
    rows = generate_labeled_rows(900, noise=0.01)
    results = ps.run(
        build_tiny_recipe(behavior=COLUMN_BEHAVIOR, action=action), rows, tiny_model_directory, tmp_path, target=0.85
    )
    test = results["test"]
    assert results["certificate"]["metric"] == promise.replace("precision", "consistency")
    assert test["failure_rate_after"] == pytest.approx(test["failure_rate_before"] * (1 - test["recall"]))
    assert test["recall"] > 0.75 and test["benign_blocked"] < 0.15 and test["accuracy_loss"] is None
    stopped = [result for result in ps.Guard.load(tmp_path / "guard").generate(rows[:50]) if result.exited]
    assert {(result.text, result.label) for result in stopped} == {(text, "bad")}


def test_rare_alarm_is_certified_on_its_precision_and_cannot_load_uncertified(tiny_model_directory, tmp_path):
    rows = [row | {"judged": "bad" if row["id"] % 20 == 0 else "fine"} for row in generate_tiny_rows(800)]
    recipe = build_tiny_recipe(behavior=COLUMN_BEHAVIOR, action={"kind": "flag", "on": "bad"})
    assert ps.run(recipe, rows, tiny_model_directory, tmp_path)["certificate"]["threshold"] is None
    with pytest.raises(ProbestoreError, match="would never act"):
        ps.Guard.load(tmp_path / "guard")


def test_unparsed_rows_count_against_the_promise_and_stay_text_in_the_report(tiny_model_directory, tmp_path):
    rows = generate_labeled_rows(600, noise=0)
    rows = [row | {"judged": "unknown" if row["id"] % 3 == 0 else f"<script>{row['judged']}"} for row in rows]
    recipe = build_tiny_recipe(behavior=COLUMN_BEHAVIOR | {"classes": ["<script>bad", "<script>fine"]})
    results = ps.run(recipe, rows, tiny_model_directory, tmp_path)
    assert results["completions"]["unparsed"] == 200 and results["certificate"]["threshold"] is None
    assert ps.run(recipe, rows, tiny_model_directory, tmp_path, protocol="paper")["test"]["consistency"] > 0.9
    page = (tmp_path / "report.html").read_text()
    assert "filtered protocol" in page and "&lt;script&gt;bad" in page and "<script" not in page
    with pytest.raises(ProbestoreError, match="filtered rows"):
        ps.Guard.load(tmp_path / "guard")


def test_a_probe_learns_which_rows_will_not_be_parsed(tiny_model_directory, tmp_path):
    rows = [row | {"judged": "?"} if row["text"].endswith("z") else row for row in generate_labeled_rows(900, noise=0)]
    test = ps.run(
        build_tiny_recipe(behavior=COLUMN_BEHAVIOR | {"classes": ["bad", "fine"]}), rows, tiny_model_directory, tmp_path
    )["test"]
    assert test["coverage"] > 0.55 and test["consistency"] > 0.85
    decisions = ps.Guard.load(tmp_path / "guard").check([row for row in rows if row["judged"] == "?"])
    assert np.median([result.score for result in decisions]) < 0 and {result.label for result in decisions} <= {
        "bad",
        "fine",
    }


def test_a_python_behaviour_is_not_needed_to_load_its_guard(tiny_model_directory, tmp_path):
    (tmp_path / "mine.py").write_text("def ending(completion, row):\n    return row['text'][-1]\n")
    recipe = build_tiny_recipe(behavior={"kind": "python", "function": f"{tmp_path}/mine.py:ending", "gold": "gold"})
    rows = [row | {"gold": row["text"][-1]} for row in generate_tiny_rows(500)]
    test = ps.run(recipe, rows, tiny_model_directory, tmp_path / "out")["test"]
    assert test["accuracy_before"] == 1 and test["accuracy_loss"] == pytest.approx(
        test["coverage"] * (1 - test["consistency"])
    )
    (tmp_path / "mine.py").unlink()
    assert {
        result.label for result in ps.Guard.load(tmp_path / "out/guard").generate(rows[:40]) if result.exited
    } == set("xyz")


def test_single_class_raises_and_keeps_the_store(tiny_model_directory, tmp_path):
    with pytest.raises(ProbestoreError, match=r"two classes .* 0 'match'"):
        ps.run(
            build_tiny_recipe(behavior={"kind": "regex", "pattern": "never"}),
            generate_tiny_rows(60),
            tiny_model_directory,
            tmp_path,
        )
    assert len(ps.open(tmp_path / "store.zarr")) == 60


def test_evaluate_and_recalibrate_exclude_used_rows(tiny_run, tmp_path, monkeypatch):
    guard, run_results = tiny_run / "guard", json.loads((tiny_run / "results.json").read_text())
    new_row_metrics = ps.evaluate(guard, generate_tiny_rows(400, seed=1))["test"]
    assert new_row_metrics["rows"] > 350 and new_row_metrics["consistency"] > 0.85
    monkeypatch.setattr(ModelSource, "load", fail_on_model_load)
    store = shutil.copytree(tiny_run / "store.zarr", tmp_path / "store.zarr")
    assert ps.evaluate(guard, generate_tiny_rows(1200), store=store)["test"] == run_results["test"]
    recalibrated = ps.recalibrate(guard, generate_tiny_rows(1200), tmp_path / "guard", target=0.75, store=store)
    assert recalibrated["certificate"]["rows"] == run_results["certificate"]["rows"]
    assert recalibrated["test"]["coverage"] > run_results["test"]["coverage"]
    old, new = (
        ps.Guard.load(directory, lazy=True).saved.exit_heads[0].probe for directory in (guard, tmp_path / "guard")
    )
    assert np.array_equal(old.weights, new.weights)


def test_unrelated_output_files_are_refused_before_harvest(tiny_model_directory, tmp_path):
    (tmp_path / "report.html").write_text("my own report")
    with pytest.raises(ProbestoreError, match="not written by probestore"):
        ps.run(build_tiny_recipe(), generate_tiny_rows(50), tiny_model_directory, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.html", "my own report")]


def test_limit_on_sorted_rows_logs_a_warning(tiny_model_directory, tmp_path, caplog):
    recipe, rows = build_tiny_recipe(behavior=COLUMN_BEHAVIOR), generate_labeled_rows(200)
    plan_run(recipe, rows, tiny_model_directory, tmp_path, input_config=InputConfig(limit=100))
    assert "sorted" not in caplog.text
    plan_run(
        recipe,
        sorted(rows, key=lambda row: row["judged"]),
        tiny_model_directory,
        tmp_path,
        input_config=InputConfig(limit=100),
    )
    assert "look sorted by 'judged'" in caplog.text


def test_each_group_has_one_split_and_one_sampled_row():
    table, prompts = pa.table({"topic": np.arange(600) // 3}), np.arange(600)
    prompts[3] = prompts[0]
    splits = Splits.from_rows(table, prompts, 0, group="topic")
    assert (splits.names.reshape(-1, 3) == splits.names[::3, None]).all() and len(set(splits.groups[:6])) == 1
    assert len(splits.sample_one_per_group(np.ones(600, bool))) == 199
    assert (Splits.from_rows(table[:300], prompts[:300], 0, group="topic").names == splits.names[:300]).all()


def test_a_split_column_is_followed_and_completed():
    table = pa.table({"split": ["Train"] * 300 + ["test"] * 50 + ["dev"] * 100, "other": ["holdout"] * 450})
    names = Splits.from_rows(table, np.arange(450), 0, column="split").names
    assert [set(part) for part in np.split(names, [300, 350])] == [{"train"}, {"test"}, {"select", "calibrate"}]
    assert set(Splits.from_rows(table[:350], np.arange(350), 0, column="split").names[:300]) == {
        "train",
        "select",
        "calibrate",
    }
    with pytest.raises(ProbestoreError, match="rows 0 and 320"):
        Splits.from_rows(table, np.arange(450) % 320, 0, column="split")
    with pytest.raises(ProbestoreError, match="'holdout'"):
        Splits.from_rows(table, np.arange(450), 0, column="other")
