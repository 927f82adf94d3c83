"""Guards with exit points during generation, and guards that audit themselves."""

from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import probestore as ps
from probestore import ProbestoreError
from probestore.calibration.multi_exit import FALLBACK_ALPHA_WEIGHT, ExitPolicy
from probestore.calibration.sequences import TestSequence
from probestore.training import selection
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.workflows.run_workflow import plan_run
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows
from tests.guard.test_guard import encode_rows, get_outcome

# Is the second character ASCII? The state after one generated token predicts that far better than the prompt's.
SECOND_CHARACTER = {"kind": "regex", "pattern": "^.[\\x00-\\x7f]"}


@pytest.mark.slow
def test_live_later_exits_equal_the_evaluated_ones(tiny_model_directory, tmp_path):
    recipe, rows = (
        build_tiny_recipe(behavior=SECOND_CHARACTER, decoding={"max_new_tokens": 12}),
        generate_tiny_rows(1500),
    )
    settings = {"target": 0.85, "checkpoints": "1,2,4"}
    results = ps.run(recipe, rows, tiny_model_directory, tmp_path, **settings)
    assert results["test"]["cost_reduction"] > max(layer["cost_reduction"] for layer in results["layers"])
    splits = plan_run(recipe, rows, tiny_model_directory, tmp_path / "unused").splits
    test_rows = splits.partition_rows(np.ones(len(rows), bool)).test.rows
    guard, requests = ps.Guard.load(tmp_path / "guard"), [rows[row] for row in test_rows]
    live_results = guard.generate(requests)
    for exit_point in results["test"]["exits"]:
        assert exit_point["consistency"]["rows"] == sum(
            result.exited and result.tokens_generated == exit_point["after"] for result in live_results
        )
    pass_count = sum(map(len, ps.open(tmp_path / "store.zarr").records["completion_ids"].take(test_rows).to_pylist()))
    live_pass_count = sum(result.tokens_generated + result.exited for result in live_results)
    assert results["test"]["cost_reduction"] == pytest.approx(1 - live_pass_count / pass_count)
    with guard.attach(model := AutoModelForCausalLM.from_pretrained(tiny_model_directory)) as attached:
        model.generate(**encode_rows(guard, requests))
    assert list(map(get_outcome, attached.results)) == list(map(get_outcome, live_results))
    with pytest.raises(ProbestoreError, match="exit points together"):
        guard.check(requests)
    assert (
        ps.recalibrate(tmp_path / "guard", generate_tiny_rows(600, 1), tmp_path / "new", target=0.8)["test"]["coverage"]
        > 0
    )


@pytest.mark.slow
def test_the_first_exit_is_the_fallback_if_several_are_not_certified(tiny_model_directory, tmp_path, monkeypatch):
    infeasible_policy = ExitPolicy(
        np.ones(2), np.zeros(2), TestSequence("threshold", np.array([1e6]), np.array([1 - FALLBACK_ALPHA_WEIGHT]))
    )
    alpha_weights, certify = [], GuaranteeSpec.certify
    monkeypatch.setattr(selection, "select_exit_policy", lambda *_: infeasible_policy)
    monkeypatch.setattr(
        GuaranteeSpec,
        "certify",
        lambda *arguments: alpha_weights.append(arguments[2].alpha_weights.sum()) or certify(*arguments),
    )
    results = ps.run(
        build_tiny_recipe(), generate_tiny_rows(600), tiny_model_directory, tmp_path, target=0.8, checkpoints="1"
    )
    assert sum(alpha_weights[:2]) == pytest.approx(1)
    assert len(results["test"]["exits"]) == 1 and results["test"]["coverage"] > 0


def test_audits_disable_only_a_guard_that_is_below_its_target(tiny_run, caplog):
    rows = generate_tiny_rows(600, seed=3)
    valid_guard = ps.Guard.load(tiny_run / "guard", audit=0.3)
    exit_count = sum(decision.exited for decision in valid_guard.check(rows))
    assert sum(result.exited for result in valid_guard.generate(rows)) == exit_count - valid_guard.monitor.audits
    assert 0.15 * exit_count < valid_guard.monitor.audits < 0.45 * exit_count and not valid_guard.monitor.drifted

    (exit_point,) = valid_guard.saved.exit_heads
    inverted_head = replace(exit_point, probe=replace(exit_point.probe, classes=exit_point.probe.classes[::-1]))
    invalid_guard = ps.Guard(replace(valid_guard.saved, exit_heads=(inverted_head,)), valid_guard.engine, audit=0.3)
    invalid_guard.generate(rows)
    assert invalid_guard.monitor.drifted and "now defers every request" in caplog.text
    restored = ps.Guard.load(tiny_run / "guard", monitor=invalid_guard.monitor.to_dict())
    assert not any(result.exited for guard in (invalid_guard, restored) for result in guard.generate(rows[:50]))


@pytest.mark.slow
def test_an_alarm_reports_drift_and_stays_enabled(tiny_model_directory, tmp_path, caplog):
    recipe, rows = build_tiny_recipe(action={"kind": "abstain", "on": "match"}), generate_tiny_rows(600)
    ps.run(recipe, rows, tiny_model_directory, tmp_path, target=0.8)
    with pytest.raises(ProbestoreError, match="let a flagged request through"):
        ps.Guard.load(tmp_path / "guard", audit=0.05)
    guard = ps.Guard.load(tmp_path / "guard")
    before = guard.check(rows[:100])
    for decision in before:
        guard.feedback(decision, "No Match")
    assert guard.monitor.audits == sum(decision.exited for decision in before)
    assert guard.monitor.drifted and "goes on acting" in caplog.text
    after = guard.check(rows[:100])  # These reuse cached keys, which changes the rounding of a score.
    assert after == [replace(decision, score=pytest.approx(decision.score, abs=1e-4)) for decision in before]
