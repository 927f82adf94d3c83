"""Units, verdicts, unlabelled rows and read-only stores, through run, evaluate and recalibrate."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import probestore as ps
from probestore import ProbestoreError
from probestore.calibration.verdict import compute_verdict
from probestore.cli import app
from probestore.guard import GuardArtifact
from probestore.models.source import ModelSource
from probestore.probes import Certificate
from probestore.report import format_summary
from testing.tiny_runs import COLUMN_BEHAVIOR, build_tiny_recipe, fail_on_model_load, generate_labeled_rows, write_rows

RECIPE = build_tiny_recipe(behavior=COLUMN_BEHAVIOR)
ROWS = generate_labeled_rows(600, noise=0)


@pytest.fixture(scope="module")
def column_run(tiny_model_directory, tmp_path_factory):
    """A quarter of the rows have no label."""
    directory = tmp_path_factory.mktemp("column_run")
    rows = [row if row["id"] % 4 else row | {"judged": None} for row in ROWS]
    ps.run(RECIPE, rows, tiny_model_directory, directory, layers=0, tokens="last")
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def flip_labels(rows):
    return [row | {"judged": {"bad": "fine", "fine": "bad"}[row["judged"]]} for row in rows]


def test_unlabeled_rows_are_left_out_and_counted(column_run):
    results = json.loads((column_run / "results.json").read_text())
    assert (results["completions"]["unlabeled"], results["completions"]["unparsed"]) == (150, 0)
    assert sum(results["rows"].values()) == 450 and results["test"]["consistency"] > 0.95
    summary = " ".join(format_summary(results))
    assert "150 more rows have no label" in summary and "both for a random request and for a random new" in summary
    assert ps.sweep(column_run, test=True)["consistency"][0].as_py() > 0.95


@pytest.mark.parametrize(("label", "message"), [(lambda row: row / 7, "continuous"), (lambda row: [row % 2], "token")])
def test_a_run_refuses_labels_that_are_not_classes(tiny_model_directory, tmp_path, label, message):
    with pytest.raises(ProbestoreError, match=message):
        ps.run(RECIPE, [row | {"judged": label(row["id"])} for row in ROWS], tiny_model_directory, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_frequent_prompt_is_weighted_by_its_frequency(column_run, tiny_model_directory, tmp_path):
    """The frequent prompt's label is a coin flip, so no probe is right on it, whichever split it is in."""
    guard, store = column_run / "guard", column_run / "store.zarr"
    for frequent_row in ROWS[:2]:
        rows = ROWS + [frequent_row, *flip_labels([frequent_row])] * 200
        results = ps.evaluate(guard, rows, store=store)
        assert results["test"]["unit"] == "request" and 0.65 < results["test"]["consistency"] < 0.88
        assert results["test_new_prompts"]["consistency"] > 0.95
        for results in (
            ps.recalibrate(guard, rows, tmp_path / "guard", store=store),
            ps.run(RECIPE, rows, tiny_model_directory, tmp_path / str(frequent_row["id"]), layers=0, tokens="last"),
        ):
            assert results["test"]["coverage"] < 0.8 and (results["test"]["consistency"] or 1) > 0.85


def test_summary_names_the_certified_unit(column_run, tmp_path):
    rows, store = [row | {"user": row["id"] // 2} for row in ROWS], column_run / "store.zarr"
    grouped = ps.recalibrate(column_run / "guard", rows, tmp_path / "grouped", group="user", store=store, target=0.7)
    summary = " ".join(format_summary(grouped))
    assert "random new 'user' group" in summary and "of 'user' groups" in summary and "request" not in summary
    assert GuardArtifact.load(tmp_path / "grouped").provenance.group_column == "user"
    saved = GuardArtifact.load(column_run / "guard")
    replace(saved, provenance=replace(saved.provenance, covers_requests=False)).save(tmp_path / "prompts")
    summary = " ".join(format_summary(ps.evaluate(tmp_path / "prompts", rows, store=store)))
    assert "for a random new prompt (each prompt counts once" in summary and "random request" not in summary


def test_evaluate_exits_with_an_error_status_if_the_rows_refute_the_promise(column_run, tmp_path):
    def run_command(rows, *options):
        arguments = [column_run / "guard", write_rows(tmp_path / "rows.jsonl", rows), *options]
        return CliRunner().invoke(app, ["evaluate", *map(str, arguments), "--store", str(column_run / "store.zarr")])

    supported, refuted = run_command(ROWS), run_command(flip_labels(ROWS))
    assert supported.exit_code == 0 and "Verdict: supported" in supported.stdout
    assert refuted.exit_code == 3 and "Verdict: refuted" in refuted.stdout and "Promise," not in refuted.stdout
    as_json = run_command(flip_labels(ROWS), "--json")
    assert as_json.exit_code == 3 and json.loads(as_json.stdout)["verdict"]["status"] == "refuted"


@pytest.mark.parametrize(
    ("successes", "row_count", "repeat_count", "expected"),
    [
        (0, 82, 1, "refuted"),
        (82, 100, 1, "refuted"),  # P(Binomial(100, 0.9) <= 82) = 0.010
        (84, 100, 1, "inconclusive"),  # 0.040
        (84, 100, 5, "inconclusive"),
        (97, 100, 1, "supported"),
        (0, 0, 1, "inconclusive"),
    ],
)
def test_verdicts(successes, row_count, repeat_count, expected):
    certificate, rows = Certificate(0.0, "recall", "certified", 0.9, 0.9, 1, 1, 0), np.arange(row_count)
    outcomes = {"request": (np.repeat(rows < successes, repeat_count), np.repeat(rows, repeat_count))}
    assert compute_verdict(certificate, outcomes)["status"] == expected


def test_an_existing_store_is_only_read(column_run, tmp_path, monkeypatch):
    guard, store = column_run / "guard", shutil.copytree(column_run / "store.zarr", tmp_path / "store.zarr")
    files, rows = (
        read_files(store),
        generate_labeled_rows(60, seed=5) + flip_labels(ROWS[300::-2]) + generate_labeled_rows(20, seed=6),
    )
    expected = ps.evaluate(guard, rows, store=tmp_path / "new.zarr")
    assert ps.evaluate(guard, rows, store=store) == expected and 0.5 < expected["test"]["consistency"] < 0.9
    ps.recalibrate(guard, rows, tmp_path / "guard", store=store)
    monkeypatch.setattr(ModelSource, "load", fail_on_model_load)
    assert ps.evaluate(guard, rows[::-1], store=tmp_path / "new.zarr")["test"] == expected["test"]
    assert ps.evaluate(guard, ROWS[:100:-1], store=store)["test"]["consistency"] > 0.95
    assert read_files(store) == files


def test_an_unfinished_store_is_read_and_one_with_other_settings_is_refused(column_run, tiny_model_directory, tmp_path):
    guard, store = column_run / "guard", shutil.copytree(column_run / "store.zarr", tmp_path / "store.zarr")
    expected = ps.evaluate(guard, ROWS, store=store)
    shutil.rmtree(store / "part-000000")
    files = read_files(store)
    assert ps.evaluate(guard, ROWS, store=store) == expected and read_files(store) == files
    ps.harvest(["A prompt"], tiny_model_directory, tmp_path / "other.zarr", layers=1)
    with pytest.raises(ProbestoreError, match="what differs: layers"):
        ps.evaluate(guard, ROWS, store=tmp_path / "other.zarr")
