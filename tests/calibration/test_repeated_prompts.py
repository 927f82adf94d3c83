"""The guarantee with repeated prompts and known error rates. The controls certify one unit alone.

`python -m tests.calibration.test_repeated_prompts` prints the table of docs/guarantee.md.
"""

import numpy as np
import pyarrow as pa
import pytest

from probestore.calibration.multi_exit import ExitScores
from probestore.probes import plan_candidates
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.splits import Splits
from tests.calibration.test_guarantee import is_miss_rate_valid

POPULATION_SIZE = 20_000
GUARDS = ("one exit", "one exit, no select rows", "two exits", "recall")


def build_population(guard):
    """Prompt 0 is an error with a median score or, for recall, a failure with a low score."""
    rng = np.random.default_rng(0)
    scores = rng.uniform(0, 4, (1 + (guard == "two exits"), POPULATION_SIZE))
    outcomes = rng.random(scores.shape) < 1 / (1 + np.exp(-scores if guard != "recall" else 3 - scores))
    scores[:, 0], outcomes[:, 0] = (0.5, True) if guard == "recall" else (2.0, False)
    return ExitScores(scores, outcomes)


def evaluate_threshold(population, threshold, weights, is_recall):
    """Whether the metric is under 0.9, and the coverage."""
    exits = population.find_first_exits(threshold)
    is_selected, outcomes = exits >= 0, population.correct[exits, np.arange(POPULATION_SIZE)]
    is_counted = outcomes if is_recall and is_selected.any() else is_selected
    return weights @ (is_selected & outcomes) < 0.9 * (weights @ is_counted), weights @ is_selected


def simulate_calibrations(traffic, guard, trial_count, prompt_count=1500):
    """For each rule, [trials, 2]: whether either unit misses the target, and the coverage of requests."""
    rng, population, spec = (
        np.random.default_rng(1),
        build_population(guard),
        GuaranteeSpec(recall=guard == "recall"),
    )
    prompt_weights = np.full(POPULATION_SIZE, 1 / POPULATION_SIZE)
    request_weights = prompt_weights.copy()
    if traffic == "heavy":
        request_weights = 0.75 * prompt_weights + 0.25 * (np.arange(POPULATION_SIZE) == 0)
    results = {"both": [], "prompts": [], "requests": []}
    for seed in range(trial_count):
        prompts = rng.choice(np.arange(1, POPULATION_SIZE), prompt_count, replace=False)
        repeats = {"heavy": np.zeros(prompt_count // 3, int), "five": np.tile(prompts, 4), "few": prompts[:30]}[traffic]
        prompts = rng.permutation(np.r_[prompts, repeats])
        partition = Splits.from_rows(pa.table({}), prompts, seed).partition_rows(np.ones(len(prompts), bool))
        sample = partition.calibration
        holdout = population.take_rows(np.unique(prompts[partition.train_mask | partition.select_mask]))
        for rule, rows, is_representative in (
            ("both", sample.rows, sample.is_representative),
            ("prompts", sample.representatives, np.ones(len(sample.representatives), bool)),
            ("requests", sample.rows, np.ones(len(sample.rows), bool)),
        ):
            sequence = None
            if guard == "one exit":
                row_count = int(is_representative.sum())
                sequence = plan_candidates(
                    holdout.scores[0], holdout.correct[0], row_count, by_threshold=rule == "both"
                )
            threshold = spec.certify(population.take_rows(prompts[rows]), sequence, is_representative).threshold
            (prompt_miss, _), (request_miss, coverage) = (
                evaluate_threshold(population, threshold, weights, spec.recall)
                for weights in (prompt_weights, request_weights)
            )
            results[rule].append((prompt_miss or request_miss, coverage))
    return {rule: np.array(trials) for rule, trials in results.items()}


@pytest.mark.parametrize("guard", GUARDS)
def test_one_heavy_prompt_breaks_only_the_rule_that_counts_prompts(guard):
    results = simulate_calibrations("heavy", guard, 30)
    assert is_miss_rate_valid(results["both"][:, 0]) and results["both"][:, 1].mean() > 0.1
    assert not is_miss_rate_valid(results["prompts"][:, 0])


@pytest.mark.parametrize("guard", ["one exit", "recall"])
def test_every_prompt_five_times_keeps_the_guarantee(guard):
    results = simulate_calibrations("five", guard, 40, prompt_count=1000)
    assert is_miss_rate_valid(results["both"][:, 0]) and results["both"][:, 1].mean() > 0.3
    assert results["requests"][:, 0].sum() > results["both"][:, 0].sum()


def test_a_partition_gives_each_row_one_purpose_and_requests_their_weight():
    prompts = np.random.default_rng(0).permutation(np.r_[np.arange(1, 3001), np.zeros(1000, int)])
    row_mask = np.arange(4000) % 10 > 0
    for seed in range(6):
        splits = Splits.from_rows(pa.table({}), prompts, seed)
        partition = splits.partition_rows(row_mask)
        fitted = np.flatnonzero(partition.train_mask | partition.select_mask)
        rows = np.r_[fitted, partition.calibration.rows, partition.test.rows]
        assert len(set(rows)) == len(rows) and row_mask[rows].all()
        for name, sample in (("calibrate", partition.calibration), ("test", partition.test)):
            assert np.array_equal(sample.representatives, splits.sample_one_per_group(splits.get_mask(name) & row_mask))
            assert (prompts[sample.rows] == 0).mean() == pytest.approx(0.25, abs=0.06)
        replayed = splits.sample_unused_rows(row_mask, splits.get_mask("test"), "train", "select", "calibrate", "test")
        assert np.array_equal(replayed.rows, partition.test.rows)
        is_unseen = (prompts > 1500) | splits.get_mask("test")
        grown = splits.sample_unused_rows(row_mask, is_unseen, "train", "select", "calibrate", "test")
        assert (prompts[grown.rows] == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_without_repeats_both_splits_are_the_same():
    splits = Splits.from_rows(pa.table({}), np.arange(500), 0)
    partition = splits.partition_rows(np.ones(500, bool))
    assert np.array_equal(partition.calibration.rows, np.flatnonzero(splits.get_mask("calibrate")))
    assert np.array_equal(partition.train_mask, splits.get_mask("train")) and not partition.calibration.has_repeats


if __name__ == "__main__":
    for traffic in ("heavy", "five", "few"):
        for guard in GUARDS:
            means = (trials.mean(0) for trials in simulate_calibrations(traffic, guard, 300).values())
            print(
                f"| {traffic} | {guard} |", *(f"{miss:.1%}; {coverage:.0%} |" for miss, coverage in means), flush=True
            )
