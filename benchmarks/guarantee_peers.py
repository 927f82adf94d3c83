"""MAPIE and crepes on the rows that benchmarks.guarantee drew. Runs in the peers' environment: IN.npz OUT.npz."""

import sys
import warnings

import numpy as np
from crepes import ConformalClassifier
from mapie.classification import SplitConformalClassifier
from mapie.risk_control import (
    BinaryClassificationController,
    BinaryRisk,
    MultiClassificationLTTController,
    abstention_rate,
    precision,
)
from mapie.risk_control.fwer_control import FWERFixedSequenceTesting
from numpy.typing import NDArray
from scipy.special import expit, logit
from scipy.stats import binom
from sklearn.base import BaseEstimator, ClassifierMixin

TARGET = CONFIDENCE = 0.9
ANSWERED_ACCURACY = BinaryRisk(
    risk_occurrence=lambda labels, answer: answer == labels,
    risk_condition=lambda labels, answer: ~np.isnan(answer),
    higher_is_better=True,
)
START_PERCENTS = (1, 2, 5, 10, 15, 20, 30, 50, 100)


def _compute_probabilities(margins: NDArray) -> NDArray:
    return np.column_stack([expit(-margins), expit(margins)])


def _calibrate_controller(
    scores: NDArray, correct: NDArray, is_alarm: bool, **settings: object
) -> MultiClassificationLTTController:
    """The probe always predicts class 1, so the true class is whether it is right."""
    if is_alarm:
        controller = BinaryClassificationController(_compute_probabilities, precision, TARGET, CONFIDENCE, **settings)
    else:
        controller = MultiClassificationLTTController(
            _compute_probabilities,
            [ANSWERED_ACCURACY],
            [TARGET],
            CONFIDENCE,
            abstention_rate,
            classes=[0, 1],
            **settings,
        )
    return controller.calibrate(scores, correct.astype(int))


def compute_default_threshold(scores: NDArray, correct: NDArray, is_alarm: bool) -> float:
    best_parameter = _calibrate_controller(scores, correct, is_alarm).best_predict_param
    return np.inf if best_parameter is None else logit(best_parameter)


def compute_tuned_thresholds(
    select: NDArray, select_correct: NDArray, scores: NDArray, correct: NDArray, is_alarm: bool
) -> list:
    """Fixed-sequence testing down the select rows' percentiles, once for each way that one might set it up.

    It takes every percentile or every fourth. It starts at a fixed fraction of the rows, or where the select rows'
    evidence is strongest, or at four positions.
    """
    percentiles = np.quantile(select, np.linspace(0.99, 0, 100), method="higher")
    grid, index = np.unique(-percentiles, return_inverse=True)
    grid = -grid
    controller = _calibrate_controller(
        scores, correct, is_alarm, list_predict_params=expit(grid), fwer_method="bonferroni"
    )
    is_selected = select >= percentiles[:, None]
    strongest = binom.cdf((is_selected & ~select_correct).sum(1), is_selected.sum(1), 1 - TARGET).argmin() + 1
    thresholds = []
    for stride in (1, 4):
        for start, sequences in [*((start, 1) for start in START_PERCENTS), (strongest, 1), (5, 4)]:
            tested = np.unique(index[np.r_[start - 1 : 100 : stride, 99]])
            passed = FWERFixedSequenceTesting(sequences).run(np.ravel(controller.p_values)[tested], 1 - CONFIDENCE)
            thresholds.append(grid[tested[passed]].min(initial=np.inf))
    return thresholds


def compute_thresholds(arrays: dict[str, NDArray]) -> dict[str, NDArray]:
    columns = (
        np.split(arrays[name], arrays[f"{name}_ends"][:-1])
        for name in ("select", "select_correct", "scores", "correct")
    )
    trials, is_alarm = list(zip(*columns, strict=True)), bool(arrays["alarm"])
    return {
        "default": np.array([compute_default_threshold(*trial[2:], is_alarm) for trial in trials]),
        "tuned": np.array([compute_tuned_thresholds(*trial, is_alarm) for trial in trials]),
    }


class _IdentityClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X: NDArray, y: NDArray) -> _IdentityClassifier:
        self.classes_ = np.arange(X.shape[1])
        return self

    def predict_proba(self, X: NDArray) -> NDArray:
        return X

    def predict(self, X: NDArray) -> NDArray:
        return X.argmax(1)


def compute_prediction_sets(arrays: dict[str, NDArray]) -> dict[str, NDArray]:
    calibration_probabilities, labels, test_probabilities, confidence = (
        arrays["calibration_probabilities"],
        arrays["labels"],
        arrays["test_probabilities"],
        1 - float(arrays["alpha"]),
    )
    crepes = ConformalClassifier().fit(1 - calibration_probabilities[np.arange(len(calibration_probabilities)), labels])
    mapie = SplitConformalClassifier(
        _IdentityClassifier().fit(calibration_probabilities, labels), confidence, "lac", prefit=True
    )
    return {
        "crepes": crepes.predict_set(1 - test_probabilities, confidence=confidence, smoothing=False).astype(bool),
        "MAPIE": mapie.conformalize(calibration_probabilities, labels).predict_set(test_probabilities)[1][..., 0],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # MAPIE warns each time that it certifies nothing.
    arrays = dict(np.load(sys.argv[1]))
    np.savez(sys.argv[2], **(compute_prediction_sets if "alpha" in arrays else compute_thresholds)(arrays))
