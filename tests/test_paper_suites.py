import importlib.util
import json
import sys
from pathlib import Path

import pytest

from testing.tiny_runs import generate_tiny_rows, write_rows


@pytest.fixture
def paper():
    spec = importlib.util.spec_from_file_location("paper", Path(__file__).parents[1] / "jobs/paper.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(("setting", "chain_of_thought_count"), [("paper", 27), ("small", 15)])
def test_every_suite_has_runs_and_shared_runs_agree(paper, setting, chain_of_thought_count):
    runs = {name: list(paper.iterate_runs(paper.get_suite(setting, name))) for name in paper.SUITES["suites"]}
    assert all(runs.values()) and len(runs["figure-4"]) == chain_of_thought_count
    by_name = {}
    assert all(by_name.setdefault(run.name, run) == run for suite_runs in runs.values() for run in suite_runs)


def test_suite_saves_metrics_and_no_row_text(paper, tiny_model_directory, tmp_path, monkeypatch, capsys):
    recipe = tmp_path / "tiny.toml"
    recipe.write_text("decoding.max_new_tokens = 2\nbehavior = { kind = \"regex\", pattern = '^[\\x00-\\x7f]' }")
    small = {"models": [tiny_model_directory], "recipes": [str(recipe)], "data": ["sentiment-sst2"], "over": ["target"]}
    paper.SUITES["suites"]["figure-6"]["small"] = small | {"checkpoints": []}
    monkeypatch.setattr(sys, "argv", ["", "small", str(tmp_path), str(tmp_path / "out"), "--suites", "figure-6"])
    with pytest.raises(paper.ps.ProbestoreError, match=r"sentiment-sst2\.jsonl is missing: it needs the columns text"):
        paper.main()
    write_rows(tmp_path / "sentiment-sst2.jsonl", rows := generate_tiny_rows(200))
    paper.main()
    paper.main()
    assert capsys.readouterr().out.count("tiny.sentiment-sst2") == 1
    (metrics_path,) = (tmp_path / "out/numbers").glob("*/*.json")
    assert json.loads(metrics_path.read_text())["test"]["rows"] > 10
    saved_text = "".join(path.read_text() for path in (tmp_path / "out/numbers").glob("*/*"))
    assert "certified_coverage" in saved_text and not any(row["text"] in saved_text for row in rows)
