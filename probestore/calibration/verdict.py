"""Whether test rows refute a guard's certificate."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import bdtr

from probestore.calibration.binomial import compute_p_value
from probestore.calibration.certificate import Certificate

# A certificate has at most two units, and each is tested at half of this level.
SIGNIFICANCE_LEVEL = 0.05


def compute_verdict(certificate: Certificate, outcomes: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
    """Exact one-sided binomial tests of the certified metric against its target.

    `outcomes` has, for each certified unit, whether each row that the metric counts is a success, and its group's hash.
    The status is "refuted" if any unit is significantly below the target, and "supported" if all are above.
    """
    tests = [_test_unit(unit, *arrays, certificate.target) for unit, arrays in outcomes.items()]
    if certificate.rule != "certified" or not certificate.can_act:
        status, tests = "no_promise", []
    elif any(test["status"] == "refuted" for test in tests):
        status = "refuted"
    else:
        status = "supported" if all(test["status"] == "supported" for test in tests) else "inconclusive"
    return {"status": status, "refuted": status == "refuted", "significance_level": SIGNIFICANCE_LEVEL, "tests": tests}


def _test_unit(unit: str, is_success: np.ndarray, groups: np.ndarray, target: float) -> dict[str, Any]:
    successes, row_count = int(is_success.sum()), len(is_success)
    # Where the typical prompt occurs k times, k rows count as one trial: replicating a file adds no evidence.
    repeat_count = int(np.median(np.unique(groups, return_counts=True)[1])) if row_count else 1
    trial_count, error_count = row_count // repeat_count, (row_count - successes) // repeat_count
    refutation_p_value = float(bdtr(trial_count - error_count, trial_count, target))
    status = "inconclusive"
    if refutation_p_value <= SIGNIFICANCE_LEVEL / 2:
        status = "refuted"
    elif compute_p_value(error_count, trial_count, target) <= SIGNIFICANCE_LEVEL / 2:
        status = "supported"
    return {"unit": unit, "successes": successes, "rows": row_count, "p_value": refutation_p_value, "status": status}
