"""Real results match the schema, and the schema matches the documentation."""

import json
import re
from pathlib import Path

import pydantic
import pytest

import probestore as ps
from probestore.training.results import RESULTS_VERSION, EvaluationResults, GuardMetrics, RunResults
from probestore.workflows.outputs import check_run_directory
from testing.tiny_runs import COLUMN_BEHAVIOR, build_tiny_recipe, generate_labeled_rows, generate_tiny_rows

REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "reference.md"


def assert_matches_schema(results, schema):
    pydantic.TypeAdapter(schema).validate_python(results, strict=True, extra="forbid")
    assert type(results) is dict and json.loads(json.dumps(results, allow_nan=False)) == results
    assert results["version"] == RESULTS_VERSION


def test_results_file_matches_the_schema_and_can_be_replaced(tiny_run):
    results = json.loads((tiny_run / "results.json").read_text())
    assert_matches_schema(results, RunResults)
    assert results["mistakes"] and results["tradeoff"] and results["verdict"]["tests"]
    check_run_directory(tiny_run)
    results["test"]["exits"][0]["consistency"]["row_count"] = 1
    with pytest.raises(pydantic.ValidationError, match="row_count"):
        assert_matches_schema(results, RunResults)


def test_alarm_results_with_repeated_prompts_match_the_schema(tiny_model_directory, tmp_path):
    recipe = build_tiny_recipe(behavior=COLUMN_BEHAVIOR, action={"kind": "flag", "on": "bad", "promise": "recall"})
    rows = generate_labeled_rows(300)
    results = ps.run(
        recipe, rows + rows[:100], tiny_model_directory, tmp_path, layers="embed", tokens="last", target=0.7
    )
    assert_matches_schema(results, RunResults)
    assert results["test_new_prompts"]["recall"] is not None


def test_evaluation_results_match_the_schema(tiny_run, tmp_path):
    rows = generate_tiny_rows(150, seed=5)
    assert_matches_schema(ps.evaluate(tiny_run / "guard", rows, group="id"), EvaluationResults)
    assert_matches_schema(ps.recalibrate(tiny_run / "guard", rows, tmp_path / "guard"), EvaluationResults)


def test_documented_keys_are_those_of_the_schema():
    tables = re.findall(r"^\| Key \| Meaning \|\n((?:\|.*\n)+)", REFERENCE_PATH.read_text(), re.MULTILINE)
    documented_keys = [
        {key for line in table.splitlines() for key in re.findall(r"`(\w+)`", line.split("|")[1])} for table in tables
    ]
    assert GuardMetrics.__required_keys__ in documented_keys
    assert RunResults.__required_keys__ | EvaluationResults.__required_keys__ in documented_keys
