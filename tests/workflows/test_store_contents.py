"""Guards and stores of int8 states, several hook points or every generated token."""

import pytest

import probestore as ps
from probestore.errors import InvalidInputError
from probestore.guard import GuardArtifact
from probestore.models.source import ModelSource
from testing.tiny_runs import build_tiny_recipe, fail_on_model_load, generate_tiny_rows

RECIPE = build_tiny_recipe(decoding={"max_new_tokens": 3})
OPTIONS = {"layers": 0, "sweeps": False, "target": 0.6}


@pytest.fixture(scope="module")
def run_directory(tiny_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    ps.run(RECIPE, generate_tiny_rows(120), tiny_model_directory, directory, **OPTIONS)
    return directory


def test_run_in_int8_gives_the_bfloat16_guard(run_directory, tiny_model_directory, tmp_path):
    ps.run(RECIPE, generate_tiny_rows(120), tiny_model_directory, tmp_path, store_dtype="int8", **OPTIONS)
    assert ps.open(tmp_path / "store.zarr").settings.store_dtype == "int8"
    assert GuardArtifact.load(tmp_path / "guard").exit_heads[0].store_dtype == "bfloat16"
    for name in ("guard/probe.safetensors", "guard/guard.json"):
        assert (tmp_path / name).read_bytes() == (run_directory / name).read_bytes()


def test_evaluation_reads_only_the_residual_stream_in_16_bits(
    run_directory, tiny_model_directory, tmp_path, monkeypatch
):
    rows, guard = generate_tiny_rows(30, seed=1), run_directory / "guard"
    options = {"template": RECIPE.build_prompt_template(), "layers": 0, "max_new_tokens": 3}
    contents = {"hook_points": "residual,mlp_output", "store_dtype": "int8", "checkpoints": "all"}
    ps.harvest(rows, tiny_model_directory, tmp_path / "plain", **options)
    ps.harvest(rows, tiny_model_directory, tmp_path / "int8", **options, **contents)
    ps.harvest(rows, tiny_model_directory, tmp_path / "mlp", **options, hook_points="mlp_output")
    monkeypatch.setattr(ModelSource, "load", fail_on_model_load)
    assert ps.evaluate(guard, rows, store=tmp_path / "int8") == ps.evaluate(guard, rows, store=tmp_path / "plain")
    with pytest.raises(InvalidInputError, match=r"hook_points \('mlp_output' then, 'residual' now\)"):
        ps.evaluate(guard, rows, store=tmp_path / "mlp")
