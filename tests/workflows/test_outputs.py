import html
import json
import re
import shutil

import pytest

import probestore as ps
from probestore import ProbestoreError
from probestore.files import create_output_directory, lock_directory
from probestore.sweeps import Trial
from probestore.workflows import run_job
from testing.fault_injection import call_around_file_operations, snapshot_kill_states
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows


def read_outputs(directory):
    patterns = ["*.html", "results.json", "guard/guard.json", "analysis/*.svg", "analysis/labels.parquet"]
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


@pytest.fixture
def run_directory(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "out")


def run_again(directory, model):
    return ps.run(
        build_tiny_recipe(), generate_tiny_rows(1200), model, directory, limit=400, seed=1, target=0.7, device="cpu"
    )


def test_a_kill_at_any_file_operation_leaves_the_outputs_of_one_run(run_directory, tiny_model_directory):
    (run_directory / "analysis/layer-position-2.svg").write_text("a figure that the next run does not produce")
    old_outputs, states = read_outputs(run_directory), []
    (run_directory / "analysis/notes.svg").write_text("the user's own")

    def record_state():
        ps.Guard.load(run_directory / "guard", lazy=True)
        states.append(read_outputs(run_directory))
        assert states[-1].pop("analysis/notes.svg") == b"the user's own"

    with call_around_file_operations(record_state):
        run_again(run_directory, tiny_model_directory)
    new_outputs = states[-1]
    assert old_outputs.keys() - new_outputs.keys() == {"analysis/layer-position-2.svg"}
    assert not old_outputs.items() & new_outputs.items()
    for state in states:
        assert state.items() <= old_outputs.items() or state.items() <= new_outputs.items()
        assert "results.json" not in state or state in (old_outputs, new_outputs)


def test_the_guard_is_saved_before_the_sweeps(run_directory, tiny_model_directory, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run_job, "run_trials", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_again(run_directory, tiny_model_directory)
    assert ps.Guard.load(run_directory / "guard", lazy=True).certificate.target == 0.7
    assert sorted(read_outputs(run_directory)) == ["analysis/labels.parquet", "guard/guard.json"]


def test_a_simultaneous_run_is_refused_and_changes_nothing(run_directory, tiny_model_directory):
    expected = read_outputs(run_directory)
    with lock_directory(run_directory), pytest.raises(ProbestoreError, match="another probestore command"):
        run_again(run_directory, tiny_model_directory)
    assert read_outputs(run_directory) == expected


def test_a_directory_can_be_claimed_after_a_kill(tmp_path):
    directory = tmp_path / "analysis"
    for snapshot in snapshot_kill_states(lambda: create_output_directory(directory), directory, tmp_path / "snapshots"):
        create_output_directory(snapshot)
        assert (snapshot / "README.txt").is_file()


def test_only_the_examples_page_quotes_rows_and_completions(tiny_model_directory, tmp_path):
    rows = [row | {"text": f"{row['id']}QZROW{row['text']}"} for row in generate_tiny_rows(500)]
    recipe = build_tiny_recipe(behavior={"kind": "regex", "pattern": r"^[\x00-\x7f]"}, decoding={"max_new_tokens": 12})
    results = ps.run(recipe, rows, tiny_model_directory, tmp_path, target=0.55, rule="empirical", layers="2")
    completions = ps.open(tmp_path / "store.zarr").records["completion"].to_pylist()
    markers = ["QZROW", *(text for text in completions if len(text) >= 10)]
    outputs = {name: data.decode(errors="replace") for name, data in read_outputs(tmp_path).items()}
    outputs["results.json"] = json.dumps(json.loads(outputs["results.json"]), ensure_ascii=False)
    examples = html.unescape(outputs.pop("examples.html"))
    assert rows[results["mistakes"][0]["row"]]["text"] in examples
    assert completions[results["completions"]["hit_length_limit_examples"][0]["row"]] in examples
    for text in outputs.values():
        plain_text = re.sub(r"</?span[^>]*>", "", html.unescape(text))
        assert not any(marker in plain_text or json.dumps(marker, ensure_ascii=False) in text for marker in markers)
    assert '"tokens"' not in outputs["results.json"]


def test_a_sweep_deletes_only_its_previous_figures(tiny_run, tmp_path):
    create_output_directory(tmp_path)
    (tmp_path / "figures").mkdir()
    for name in ("train-size.svg", "notes.svg"):
        (tmp_path / "figures" / name).write_text("<svg/>")
    ps.sweep(tiny_run, out=tmp_path, seeds=1, C=[1.0])
    assert sorted(path.name for path in (tmp_path / "figures").iterdir()) == ["layer.svg", "notes.svg"]


def test_a_corrupt_sweep_cache_is_recomputed(tiny_run, tmp_path, monkeypatch):
    def run_sweep():
        return ps.sweep(tiny_run, out=tmp_path, seeds=1, C=[1.0]).to_pylist()

    expected, path = run_sweep(), next((tmp_path / "cells").iterdir())
    valid = path.read_bytes()
    for corrupt in (valid[:40], b"\xff\x00", b"[1]", valid.replace(b'"seeds": 1', b'"seeds": 7')):
        path.write_bytes(corrupt)
        assert corrupt != valid and run_sweep() == expected and path.read_bytes() == valid
    monkeypatch.setattr(Trial, "run", lambda *_, **__: pytest.fail("a cached trial was run again"))
    assert run_sweep() == expected
