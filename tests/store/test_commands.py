import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import probestore as ps
from probestore.cli import store_commands
from testing.store_helpers import generate_reviews


@pytest.fixture
def run_command():
    app = typer.Typer()
    for function in (store_commands.harvest, store_commands.info, store_commands.verify):
        app.command()(function)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def run_harvest(run_command, tiny_model_directory, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"review": text}) + "\n" for text in generate_reviews(20)))
    arguments = ["harvest", tmp_path / "rows.jsonl", "--model", tiny_model_directory, "--out", tmp_path / "s"]
    return lambda *extra_arguments: run_command(
        *arguments, "--column", "text=review", "--template", "Is {{ text }} kind?", *extra_arguments
    )


def test_harvest_then_info(run_command, run_harvest, tmp_path):
    output = run_harvest("--limit", 12, "--layers", "embed,-1", "--max-new-tokens", 2)
    assert output == run_command("info", tmp_path / "s")
    for expected_text in ("(finished)", "12, with columns review", "embed, 2, of width 32", "up to 2 tokens"):
        assert expected_text in output
    assert json.loads(run_command("info", tmp_path / "s", "--json")) == ps.open(tmp_path / "s").get_summary()


def test_dry_run_writes_nothing(run_harvest, tmp_path):
    output = run_harvest("--dry-run")
    for expected_text in ("20 to harvest, of 20", "distinct", "kB", "17, for 1 parts", "calibration rows"):
        assert expected_text in output
    assert not (tmp_path / "s").exists()


def test_verify_fails_until_the_store_is_repaired_and_finished(run_command, run_harvest, tmp_path):
    run_harvest()
    assert "every file is sound" in run_command("verify", tmp_path / "s")
    next((tmp_path / "s").glob("part-000000/*-last/c.*")).unlink()
    with pytest.raises(ps.ProbestoreError, match="is damaged"):
        run_command("verify", tmp_path / "s")
    assert "-last/c.0.0.0 is missing" in run_command("verify", tmp_path / "s", "--repair")
    with pytest.raises(ps.ProbestoreError, match="is unfinished"):
        run_command("verify", tmp_path / "s")
    assert "unfinished, 0 of 1 parts done" in run_command("info", tmp_path / "s")
    run_harvest()
    assert "every file is sound" in run_command("verify", tmp_path / "s")


@pytest.mark.parametrize("name", ["info", "verify"])
def test_error_names_missing_store(run_command, tmp_path, name):
    with pytest.raises(ps.ProbestoreError, match=r"there is no store at .*absent"):
        run_command(name, tmp_path / "absent")


def test_info_imports_no_heavy_library(reference_store):
    script = (
        "import sys; from probestore.cli.store_commands import info; info(sys.argv[1]);"
        "assert not {'torch', 'pyarrow', 'zarr', 'ray', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, reference_store.location], check=True, capture_output=True)
