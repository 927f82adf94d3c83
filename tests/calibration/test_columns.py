"""Many columns in one call, and scores on a device. The reference is a loop over host columns."""

import numpy as np
import pytest
import torch

from probestore import probes
from probestore.calibration.labeled_scores import LabeledScores
from probestore.calibration.merit import estimate_coverage, estimate_specificity
from probestore.calibration.thresholds import calibrate_columns, calibrate_recall_columns
from probestore.errors import InvalidInputError
from testing.device_emulation import DEVICES, HostCopyLog, treat_tensors_as_cuda


def sample_columns(row_count, seed=0):
    """Three strengths of signal, ties, some -inf, some +inf, no signal, and only -inf."""
    rng = np.random.default_rng(seed)
    scores = np.abs(rng.normal(size=(8, row_count)) * [[2], [3], [6], [3], [9], [3], [1], [1]]).astype(np.float32)
    correct = rng.logistic(size=scores.shape) < scores
    scores[3], scores[4, ::20], scores[5, ::9], scores[7] = scores[3].round(), -np.inf, np.inf, -np.inf
    correct[6] = rng.random(row_count) < 0.5
    return scores, correct


@pytest.fixture(params=[None, *DEVICES])
def to_device(request, monkeypatch):
    if request.param == "cpu":
        treat_tensors_as_cuda(monkeypatch)
    return lambda array: array if request.param is None else torch.tensor(array, device=request.param)


@pytest.mark.parametrize("row_count", [0, 10, 400, 21_000])
@pytest.mark.parametrize("rule", ["certified", "empirical"])
def test_certificates_equal_a_loop_over_columns(to_device, row_count, rule):
    scores, all_flags = sample_columns(row_count)
    for flags in (all_flags, all_flags[1]):
        columns = list(zip(scores, np.broadcast_to(flags, scores.shape), strict=True))
        for batched, single in (
            (calibrate_columns, probes.calibrate),
            (calibrate_recall_columns, probes.calibrate_recall),
        ):
            expected = [single(*column, rule=rule) for column in columns]
            assert batched(to_device(scores), to_device(flags), rule=rule) == expected
            assert row_count < 400 or {certificate.can_act for certificate in expected} == {True, False}


def test_each_column_is_tested_with_its_own_sequence(to_device):
    scores, correct = sample_columns(400)
    sequences = [probes.plan_candidates(*column, 400) for column in zip(*sample_columns(400, seed=1), strict=True)]
    assert {sequence.kind for sequence in sequences} == {"rank", "threshold"}
    columns = zip(scores, correct, sequences, strict=True)
    expected = [probes.calibrate(*column, candidates=sequence) for *column, sequence in columns]
    assert calibrate_columns(to_device(scores), correct, sequences=sequences) == expected
    assert sum(certificate.can_act for certificate in expected) >= 5


def test_merits_equal_a_loop_over_columns(to_device):
    scores, flags = sample_columns(700)
    for batched, single in ((estimate_coverage, probes.coverage_merit), (estimate_specificity, probes.recall_merit)):
        expected = [single(*column, 900) for column in zip(scores, flags, strict=True)]
        np.testing.assert_allclose(batched(to_device(scores), to_device(flags), 900), expected, rtol=1e-12)
        assert len(set(expected)) == 8


def test_the_search_count_does_not_grow_with_the_columns(monkeypatch):
    (scores, correct), searches, transpose = sample_columns(400), [], LabeledScores._transpose
    monkeypatch.setattr(LabeledScores, "_transpose", lambda columns: searches.append(columns) or transpose(columns))
    calibrate_columns(np.tile(scores[2], (20, 1)), correct[2])
    estimate_coverage(np.tile(scores[2], (20, 1)), correct[2], 400)
    assert [columns.column_count for columns in searches] == [20] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_scores_stay_on_their_device(device, monkeypatch):
    if device == "cpu":
        treat_tensors_as_cuda(monkeypatch)
    scores, flags = (array[4] for array in sample_columns(60_000))
    calls = [
        lambda scores: probes.calibrate(scores, flags),
        lambda scores: probes.calibrate(scores, ~flags),
        lambda scores: probes.calibrate(scores, flags, rule="empirical"),
        lambda scores: probes.calibrate(scores, flags, candidates=[1, 2, 3], groups=np.arange(60_000) // 2),
        lambda scores: probes.calibrate_recall(scores, flags),
        lambda scores: round(probes.coverage_merit(scores, flags, 1000), 10),
        lambda scores: round(probes.recall_merit(scores, flags, 1000), 10),
        lambda scores: probes.alarm_metrics(scores, flags, 2.0),
        lambda scores: probes.tradeoff_curve(scores, flags),
    ]
    device_scores = torch.tensor(scores, device=device)
    for call in calls:
        call(device_scores)  # A search route checks itself on first use.
        with HostCopyLog() as log:
            actual = call(device_scores)
        assert actual == call(scores) and max(log.sizes, default=0) <= 60_000 // 20


def test_a_threshold_is_not_rounded_to_the_dtype_of_the_scores(to_device):
    certificate = probes.Certificate(1 + 1e-12, "consistency", "certified", 0.9, 0.9, 50, 50, 0)
    assert certificate.acts_on(to_device(np.float32([1, 2, np.nan]))).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": np.zeros(3)}, r"\[columns, rows\], not \[3\]"),
        ({"scores": np.array([[0, 0, 0], [0, 0, np.nan]])}, "NaN at index 1, 2"),
        ({"correct": np.ones((3, 2))}, r"3 rows, or shape \[2, 3\]"),
        ({"correct": np.array([0, 1, 2])}, "1 and 0, not 2"),
    ],
)
def test_invalid_columns_are_named(to_device, change, message):
    arguments = {"scores": np.zeros((2, 3)), "correct": np.ones(3)} | change
    with pytest.raises(InvalidInputError, match=message):
        calibrate_columns(*map(to_device, arguments.values()))
