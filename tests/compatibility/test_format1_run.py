"""A run that commit 0ecdbc7 wrote is read, served, resumed and grown. A third of its chats end in an assistant turn."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import transformers

import probestore as ps


def assert_rows_match(store, expected_rows):
    """The tolerances allow another CPU's arithmetic to move a state by one bfloat16 step."""
    records = store.records.select(["prompt", "completion_ids"]).to_pylist()
    for expected in expected_rows:
        index = expected["row"]
        assert records[index] == {key: expected[key] for key in ("prompt", "completion_ids")}
        assert store.token_ids(row=index).tolist() == expected["token_ids"]
        np.testing.assert_allclose(store.last(layer=1)[index].float(), expected["last_state"], rtol=0.01, atol=1e-4)
        state_sum = store.activations(row=index, layer=0).float().sum(0)
        np.testing.assert_allclose(state_sum, expected["state_sum"], atol=0.05)


def assert_results_match(results, expected_results):
    for actual, expected in zip(results, expected_results, strict=True):
        assert {key: actual[key] for key in expected} == expected | {"score": pytest.approx(expected["score"], abs=0.1)}


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_again(format1, **options):
    arguments = format1 / "recipe.toml", format1 / "rows.jsonl", format1 / "model", format1 / "run"
    return ps.run(*arguments, target=0.93, workers=1, device="cpu", **options)


def run_command(*arguments):
    command = [sys.executable, "-m", "probestore", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_store_is_read_and_verified_without_a_change(format1, rows, expected):
    path = format1 / "run" / "store.zarr"
    files = read_files(path)
    store = ps.open(path)
    assert len(store) == 500
    assert store.inputs["id"].to_pylist() == [row["id"] for row in rows[:500]]
    assert_rows_match(store, expected["stored"])
    run_command("verify", path)
    assert read_files(path) == files


def test_guard_serves_exits_and_deferrals(format1, rows, expected):
    guard = ps.Guard.load(format1 / "run" / "guard", model=format1 / "model", device="cpu")
    results = [{key: getattr(result, key) for key in expected["served"][0]} for result in guard.generate(rows[500:])]
    assert {result["exited"] for result in results} == {True, False}
    assert_results_match(results, expected["served"])
    assert guard.prompts(rows[:3]) == [row["prompt"] for row in expected["stored"][:3]]


def test_guard_accepts_the_loaded_model(format1, rows, expected):
    model = transformers.AutoModelForCausalLM.from_pretrained(format1 / "model")
    decisions = ps.Guard.load(format1 / "run" / "guard", model=model).check(rows[500:])
    assert [decision.exited for decision in decisions] == [result["exited"] for result in expected["served"]]


@pytest.mark.slow
def test_generate_command_serves_the_guard(format1, rows, expected):
    requests = format1 / "requests.jsonl"
    requests.write_text("".join(json.dumps(row) + "\n" for row in rows[500:]))
    output = run_command("generate", format1 / "run" / "guard", requests, "--model", format1 / "model")
    assert_results_match(map(json.loads, output.splitlines()), expected["served"])


def test_evaluation_leaves_out_the_rows_that_made_the_guard(format1, rows):
    splits = pq.read_table(format1 / "run" / "analysis" / "labels.parquet")["split"].to_pylist()
    results = ps.evaluate(format1 / "run" / "guard", rows[:150], model=format1 / "model", device="cpu")
    assert results["test"]["rows"] == splits[:150].count("test")


def test_sweep_reads_the_labels(format1):
    table = ps.sweep(format1 / "run", over="layer", out=format1 / "sweep", workers=1)
    assert table["layer"].to_pylist() == [0, 1]
    assert min(table["auroc"].to_pylist()) > 0.7


def test_interrupted_run_resumes(format1, expected):
    path = format1 / "run" / "store.zarr"
    expected_states = ps.open(path).last(layer=1).float()
    expected_prompts = ps.open(path).records["prompt"].to_pylist()
    shutil.rmtree(path / "part-000001")
    kept_files = read_files(path)
    run_again(format1, limit=500)
    assert kept_files.items() < read_files(path).items()
    store = ps.open(path)
    assert store.records["prompt"].to_pylist() == expected_prompts
    np.testing.assert_allclose(store.last(layer=1).float(), expected_states, rtol=0.01, atol=1e-4)
    assert_rows_match(store, expected["stored"])


def test_run_grows_and_keeps_its_files_and_splits(format1, rows, expected):
    path, labels_file = format1 / "run" / "store.zarr", format1 / "run" / "analysis" / "labels.parquet"
    kept_files, kept_labels = read_files(path), pq.read_table(labels_file, columns=["group", "split"]).to_pydict()
    run_again(format1)
    assert kept_files.items() < read_files(path).items()
    store = ps.open(path)
    assert len(store) == 530
    assert_rows_match(store, expected["stored"] + expected["added"])
    labels = pq.read_table(labels_file, columns=["group", "split"]).to_pydict()
    assert labels == {name: values + expected["added_labels"][name] for name, values in kept_labels.items()}
    guard = ps.Guard.load(format1 / "run" / "guard", device="cpu")
    assert guard.prompts(rows[500:503]) == [row["prompt"] for row in expected["added"][:3]]
