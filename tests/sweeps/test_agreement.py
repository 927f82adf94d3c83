"""A sweep's first seed certifies what a run does."""

import numpy as np
import pytest

import probestore as ps
from testing.tiny_runs import COLUMN_BEHAVIOR, build_tiny_recipe, generate_labeled_rows

ROWS = generate_labeled_rows(700, noise=0.06)
CASES = {
    "early exit": ({}, ROWS),
    "repeats and unlabeled rows": (
        {},
        [row | {"judged": None} for row in ROWS[:200]] + ROWS[100:] + ROWS[:300] + [ROWS[0]] * 50,
    ),
    "unparsed": ({}, [row | {"judged": "?"} if row["text"].endswith("z") else row for row in ROWS]),
    "precision": ({"action": {"kind": "flag", "on": "bad"}}, generate_labeled_rows(700, noise=0.02)),
    "recall": ({"action": {"kind": "flag", "on": "bad", "promise": "recall"}}, ROWS + ROWS[:100]),
}


@pytest.mark.parametrize("case", CASES)
def test_sweep_certificate_equals_run_certificate(tiny_model_directory, tmp_path, case):
    recipe_overrides, rows = CASES[case]
    recipe = build_tiny_recipe(behavior=COLUMN_BEHAVIOR | {"classes": ["bad", "fine"]}, **recipe_overrides)
    guarantee_options = {"target": 0.85 if case in ("early exit", "unparsed") else 0.9, "confidence": 0.8}
    results = ps.run(
        recipe, rows, tiny_model_directory, tmp_path, layers="0,1", tokens="last", seed=3, **guarantee_options
    )
    trials = ps.sweep(tmp_path, test=True, seeds=1, **guarantee_options).to_pylist()
    assert 0 < results["test"]["coverage"] <= 1
    for trial, expected in zip(trials, results["layers"], strict=True):
        assert (trial["C"], trial["judged_rows"]) == (expected["C"], results["test"]["rows"])
        for name in ("coverage", "consistency"):
            assert trial[f"certified_{name}"] == pytest.approx(expected[name])
    (report_trial,) = (row for row in results["sweeps"] if (row["sweep"], row["method"]) == ("baselines", "linear"))
    (trial,) = (
        ps.sweep(tmp_path, over="layer", test=True, **guarantee_options)
        .filter(np.array([layer["layer"] == results["layer"] for layer in results["layers"]]))
        .to_pylist()
    )
    assert report_trial["certified_coverage"] == trial["certified_coverage"]


def test_confidence_is_part_of_the_cache_key(tiny_run, tmp_path):
    low_confidence_coverage, high_confidence_coverage = (
        ps.sweep(tiny_run, seeds=1, out=tmp_path, confidence=confidence)["certified_coverage"].to_numpy()
        for confidence in (0.5, 0.999)
    )
    assert low_confidence_coverage.sum() > high_confidence_coverage.sum()
