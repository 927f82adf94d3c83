import json
import subprocess
import sys

import pytest

from probestore.cli.run_commands import DEMO_MODEL
from probestore.data import read_rows, sample_path
from testing.tiny_runs import generate_tiny_rows, write_rows


@pytest.mark.parametrize(
    ("rows", "model", "message"),
    [
        (None, None, "no such file"),
        ([], None, "empty|no rows"),
        ([{"sentence": "Fine."}], None, "no column 'text'"),
        ([{"text": "Fine."}], "./absent-model", "no such directory"),
        ([{"text": "Fine."}, {"text": "long " * 2000}], None, "too long in row 1"),
        ([{"text": "Fine."}], None, "leave none to"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(cli, tiny_model_directory, tmp_path, rows, model, message):
    data = tmp_path / "rows.jsonl"
    if rows is not None:
        write_rows(data, rows)
    exit_code, stdout, stderr = cli(
        "run", "cot-sentiment", data, "--model", model or tiny_model_directory, "--out", tmp_path / "out"
    )
    assert (exit_code, stdout, stderr.count("\n")) == (1, "", 1) and any(part in stderr for part in message.split("|"))
    assert not (tmp_path / "out").exists()


def test_generate_prints_no_warning_at_exit(tiny_run, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", generate_tiny_rows(3))
    command = [sys.executable, "-m", "probestore", "generate", tiny_run / "guard", data]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(process.stdout.splitlines()) == 3
    assert [line for line in process.stderr.splitlines() if not line.startswith("Generating")] == []


def test_generate_evaluate_and_calibrate(cli, tiny_run, tmp_path):
    guard, data = tiny_run / "guard", write_rows(tmp_path / "rows.jsonl", generate_tiny_rows(300, seed=2))
    exit_code, stdout, _ = cli("generate", guard, data, "--limit", 30)
    lines = [json.loads(line) for line in stdout.splitlines()]
    assert (exit_code, len(lines), list(lines[0])) == (0, 30, ["text", "exited", "label", "score", "tokens_generated"])
    assert json.loads(cli("evaluate", guard, data, "--json")[1])["test"]["coverage"] > 0
    assert "at least 80%" in cli("calibrate", guard, data, "--out", tmp_path / "guard", "--target", 0.8)[1]


def test_cli_import_loads_no_large_library():
    script = "import sys, probestore.cli; print(sorted({'torch', 'numpy', 'ray', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_demo_runs_on_the_real_model(cli, tmp_path):
    """The demo: the shipped sample and the 135M model."""
    exit_code, stdout, _ = cli("demo", "--out", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert exit_code == 0 and "synthetic" in stdout and "Promise, with 90% confidence" in stdout
    assert results["model"] == DEMO_MODEL and min(results["completions"]["classes"].values()) > 150
    assert results["test"]["coverage"] > 0.5 and results["test"]["consistency"] > 0.85
    assert (tmp_path / "report.html").read_text().count("<svg") == 4
    data = write_rows(tmp_path / "rows.jsonl", read_rows(sample_path(), 40).to_pylist())
    lines = [json.loads(line) for line in cli("generate", tmp_path / "guard", data)[1].splitlines()]
    assert len(lines) == 40 and any(line["exited"] for line in lines)
    assert all(line["tokens_generated"] == 0 if line["exited"] else line["tokens_generated"] > 5 for line in lines)
