import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import probestore as ps
from probestore.guard import GuardArtifact
from testing.scan_reference import generate_probes, write_branching_store

RUN_DIRECTORY = Path(__file__).parents[1] / "compatibility/format1/run"
PROMPT = "[bold]\x1b[2J\n=1+1"


@pytest.fixture(scope="module")
def store(tiny_engine, tmp_path_factory):
    return ps.harvest([PROMPT, "plain"], tiny_engine, tmp_path_factory.mktemp("store"))


@pytest.fixture
def read_output(cli):
    def run_command(*arguments):
        status, output, errors = cli(*arguments)
        assert status == 0, errors
        assert output.replace("\n", "").isprintable()
        return list(map(json.loads, output.splitlines()))

    return run_command


def test_commands_print_the_results_of_the_methods(store, read_output, tmp_path):
    weights, bias = generate_probes(2, store.width)
    save_file({"weights": weights.bfloat16(), "bias": bias}, path := tmp_path / "probes.safetensors")
    scores = store.score_quantiles(weights, bias, layer=-1, quantiles=[0.5, 1], own=True).T.tolist()
    assert read_output("quantiles", store.location, path, "--layer", -1, "--quantiles", "0.5, 1", "--own") == [
        {"probe": probe, "quantile": quantile, "score": scores[probe][index]}
        for probe in range(2)
        for index, quantile in enumerate([0.5, 1])
    ]
    entries = read_output("top-tokens", store.location, path, "--layer", 1, "--k", 99, "--context-tokens", 50)
    assert entries == store.top_tokens(weights, bias, layer=1, k=99, context_tokens=50).to_pylist()
    assert any(entry["context"].endswith(PROMPT) for entry in entries)


def test_one_vector_without_a_bias_scores_the_only_layer(read_output, tmp_path):
    store = write_branching_store(tmp_path / "store", 1)
    save_file({"weight": torch.ones(8)}, path := tmp_path / "probe.safetensors")
    assert read_output("top-tokens", store.location, path) == store.top_tokens(torch.ones(1, 8), layer=0).to_pylist()


def test_invalid_probe_files_are_named(store, cli, tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "other")
    save_file({"weights": torch.ones(1, store.width)}, tmp_path / "valid")
    (tmp_path / "text").write_text("no tensors")
    for name, message in {
        "other": "must have a tensor named weights or weight, but it has ['w']",
        "valid": "layer is required",
        "text": "neither a guard's directory nor a safetensors file",
        "absent": "neither a guard's directory nor a safetensors file",
        ".": "is not a guard",
    }.items():
        status, _, errors = cli("quantiles", store.location, tmp_path / name)
        assert (status, errors.count("\n")) == (1, 1)
        assert message in errors


def test_a_guard_scores_its_own_layer_of_its_own_model(cli, read_output, tmp_path):
    guard_directory = RUN_DIRECTORY / "guard"
    guard, matching_store = GuardArtifact.load(guard_directory), ps.open(RUN_DIRECTORY / "store.zarr")
    head = guard.exit_heads[0]
    entries = read_output("top-tokens", matching_store.location, guard_directory, "--k", 2)
    assert {entry.pop("class") for entry in entries} <= {*guard.classes, None}
    assert entries == matching_store.top_tokens(head.probe.weights, head.probe.bias, layer=head.layer, k=2).to_pylist()
    status, _, errors = cli("quantiles", write_branching_store(tmp_path, 1).location, guard_directory)
    assert status == 1
    assert "differs from that of the store's model, synthetic" in errors
