"""Stores of several hook points."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from safetensors.torch import save_file
from typer.testing import CliRunner

import probestore as ps
from probestore.cli import app
from probestore.config import HarvestConfig
from probestore.errors import InvalidInputError
from probestore.harvesting import worker
from probestore.harvesting.api import plan_harvest
from probestore.layers import resolve_layers
from probestore.models.source import ModelSource
from probestore.store.storage import LocalStorage
from testing.store_fixtures import shrink_parts
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, snapshot_directory

MODULE_PATH = "model.layers.*.self_attn.k_proj"
HOOK_POINTS = ("residual", "mlp_output", "mlp_hidden", MODULE_PATH)
PROMPTS = generate_reviews(24)
OPTIONS = {"layers": "1-2", "hook_points": HOOK_POINTS, "max_new_tokens": 3, "checkpoints": [1]}


@pytest.fixture(scope="module")
def store(tiny_engine, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shrink_parts(patch)
        location = tmp_path_factory.mktemp("hook_points") / "store"
        return ps.harvest(PROMPTS, tiny_engine, location, store_dtype="float32", **OPTIONS)


def record_plain_states(engine, token_ids, hook_point):
    """[tokens, width] at layer 2, from an ordinary hook."""
    block, states = engine.model.model.layers[2], []
    modules = {"residual": block, "mlp_output": block.mlp, "mlp_hidden": block.mlp.down_proj}
    module = modules.get(hook_point, block.self_attn.k_proj)

    def record_value(_, inputs, output):
        states.append((inputs[0] if hook_point == "mlp_hidden" else output)[0])

    with module.register_forward_hook(record_value), torch.no_grad():
        engine.model(token_ids[None])
    return states[0]


@pytest.mark.parametrize("hook_point", HOOK_POINTS)
def test_every_reader_matches_plain_hooks(store, tiny_engine, hook_point):
    row, options = 7, {"hook_point": hook_point}
    first_generated_id = store.records["completion_ids"][row].as_py()[0]
    token_ids = torch.cat([store.token_ids(row), torch.tensor([first_generated_id])])
    expected, generated = record_plain_states(tiny_engine, token_ids, hook_point).split([len(token_ids) - 1, 1])
    weights, bias = torch.randn(3, store.widths[hook_point], generator=torch.manual_seed(0)), torch.ones(3)
    scores = expected @ weights.T + bias
    top_tokens = store.top_tokens(weights, bias, layer=2, k=1, rows=[row], **options)
    for actual, reference in [
        (store.activations(row, 2, **options), expected),
        (store.last([1, 2], **options)[1, row], expected[-1]),
        (store.at(3, 2, **options)[row], expected[3]),
        (store.at(-1, 2, **options)[row], expected[-1]),
        (store.mean(2, own=False, **options)[row], expected.mean(0)),
        (store.generated(1, 2, [row], **options), generated),
        (store.score(weights, bias, 2, **options)[row], scores[-1]),
        (store.score(weights, bias, 2, "all", **options)[row], scores),
        (store.score_quantiles(weights, bias, layer=2, quantiles=0, rows=[row], **options), scores.amin(0)),
        (torch.tensor(top_tokens["score"].to_pylist()), scores.amax(0)),
    ]:
        torch.testing.assert_close(actual, reference, atol=1e-4, rtol=1e-4)
    tokens = torch.cat(list(store.token_batches(2, batch_size=100, **options)))
    assert tokens.shape == (store.get_summary()["distinct_tokens"], expected.shape[1])
    assert (tokens - expected[-1]).abs().amax(1).min() < 1e-4


def test_reading_one_hook_point_opens_only_its_arrays(store, monkeypatch):
    keys, read_into = set(), LocalStorage.read_into
    monkeypatch.setattr(
        LocalStorage, "read_into", lambda self, key, *args: keys.add(key) or read_into(self, key, *args)
    )
    store.mean(2, hook_point="mlp_hidden")
    assert {Path(key).parent.name.partition("-")[2] for key in keys} - {"plan"} == {"index", "mlp_hidden-activations"}


def test_array_names_are_safe_and_zarr_opens_them(store):
    paths = list(Path(store.location).glob("part-000000/*-*"))
    assert len(paths) == 3 + 3 * len(HOOK_POINTS)
    assert all(re.fullmatch(r"[a-z0-9_-]+", path.name) for path in paths)
    (path,) = Path(store.location).glob("part-000000/*-module_*-last")
    assert zarr.open_array(path).shape[::2] == (2, store.widths[MODULE_PATH])
    assert_no_orphaned_files(store)


def test_missing_hook_point_is_refused_with_those_that_are_stored(tiny_engine, tmp_path):
    store = ps.harvest(PROMPTS[:2], tiny_engine, tmp_path / "store", hook_points="mlp_hidden, attention_heads")
    with pytest.raises(InvalidInputError, match=r"'residual' is not stored: .* has attention_heads, mlp_hidden"):
        store.last(0)
    with pytest.raises(InvalidInputError, match=rf"\[probes, {store.widths['mlp_hidden']}\]"):
        store.score(torch.ones(1, store.width), None, 0, hook_point="mlp_hidden")
    files = snapshot_directory(store.location)
    with pytest.raises(
        InvalidInputError, match=r"differs: hook_points \('attention_heads,mlp_hidden' then, 'residual'"
    ):
        ps.harvest(PROMPTS[:2], tiny_engine, store.location)
    ps.harvest(PROMPTS[:2], tiny_engine, store.location, hook_points=["attention_heads", "mlp_hidden"])
    assert snapshot_directory(store.location) == files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hook_points": "model.layers.*.router"}, r"LlamaForCausalLM has no hook point 'model.layers.\*.router'"),
        ({"hook_points": "mlp"}, "hook_points has 'mlp'"),
        ({"hook_points": []}, "hook_points has ''"),
        ({"hook_points": "mlp_output", "layers": "embed,0"}, "'embed' exists only for hook point 'residual'"),
    ],
)
def test_invalid_hook_point_is_refused_before_weights_are_read(
    tiny_model_directory, tmp_path, monkeypatch, options, message
):
    monkeypatch.delattr(ModelSource, "load")
    monkeypatch.delattr(ModelSource, "_hash_files")
    with pytest.raises(InvalidInputError, match=message):
        ps.harvest(PROMPTS, tiny_model_directory, tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("store_dtype", ["bfloat16", "int8"])
def test_estimate_counts_every_array(tiny_engine, tmp_path, store_dtype):
    config = HarvestConfig(store_dtype=store_dtype, **OPTIONS)
    estimate = plan_harvest(PROMPTS, tiny_engine, tmp_path / "store", harvest_config=config).estimate()
    summary = ps.harvest(PROMPTS, tiny_engine, tmp_path / "store", store_dtype=store_dtype, **OPTIONS).get_summary()
    assert estimate.file_count == summary["files"]
    assert 0.93 * summary["bytes"] < estimate.byte_count <= summary["bytes"]


@pytest.mark.parametrize(("hook_points", "expected_count"), [("residual", 1), ("residual,mlp_output", 0)])
def test_engine_is_not_compiled_for_a_sublayer(tiny_engine, tmp_path, monkeypatch, hook_points, expected_count):
    calls = []
    monkeypatch.setattr(worker, "MIN_COMPILED_OPERATIONS", -1)
    monkeypatch.setattr(tiny_engine, "compile", lambda: calls.append(None))
    ps.harvest(PROMPTS[:2], tiny_engine, tmp_path / "store", hook_points=hook_points)
    assert len(calls) == expected_count


def test_layer_ranges_include_both_ends():
    assert resolve_layers("8-12", 30) == (8, 9, 10, 11, 12)
    assert resolve_layers("embed, -3--2, 0 - 1,-1", 30) == ("embed", 0, 1, 27, 28, 29)
    assert resolve_layers(["27--1", np.int64(2)], 30) == (2, 27, 28, 29)
    for layers, message in [("12-8", "empty range '12-8'"), ("8-30", "no layer 30"), ("8-", "not '8-'")]:
        with pytest.raises(InvalidInputError, match=message):
            resolve_layers(layers, 30)


def test_commands_take_hook_points(tiny_model_directory, tmp_path):
    def invoke_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    (tmp_path / "rows.txt").write_text("\n".join(PROMPTS[:3]))
    output = invoke_command(
        *(
            "harvest",
            tmp_path / "rows.txt",
            "--model",
            tiny_model_directory,
            "--out",
            tmp_path / "store",
            "--layers",
            "-2--1",
        ),
        *("--hook-points", "mlp_hidden", "--store-dtype", "int8", "--checkpoints", "all", "--max-new-tokens", 2),
    )
    store = ps.open(tmp_path / "store")
    assert f"of width {store.widths['mlp_hidden']} at mlp_hidden" in output
    assert "with the states of all" in output
    weights = torch.ones(1, store.widths["mlp_hidden"])
    save_file({"weights": weights}, tmp_path / "probes.safetensors")
    arguments = store.location, tmp_path / "probes.safetensors", "--layer", -1, "--hook-point", "mlp_hidden"
    expected = store.score_quantiles(weights, layer=-1, quantiles=1, hook_point="mlp_hidden").item()
    assert json.loads(invoke_command("quantiles", *arguments, "--quantiles", 1))["score"] == expected
    assert json.loads(invoke_command("top-tokens", *arguments, "-k", 1))["score"] == expected
