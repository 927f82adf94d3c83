"""The searches by their definitions, on sorted rows and Python's exact integers."""

import math
from fractions import Fraction

import numpy as np


def conformal_quantile(scores, alpha):
    rank = math.ceil((len(scores) + 1) * (1 - Fraction(str(alpha))))
    return math.inf if rank > len(scores) else float(np.sort(scores)[rank - 1])


def counts_at(scores, correct, threshold):
    covered = scores.astype(np.float64) >= threshold
    return float(threshold), int(covered.sum()), int((covered & ~correct).sum())


def kth_highest(scores, correct, rank):
    return counts_at(scores, correct, np.sort(scores)[-rank])


def lowest_threshold(scores, correct, target):
    target = Fraction(str(target))
    order = np.argsort(scores)
    values, starts = np.unique(scores[order], return_index=True)
    correct_counts = np.cumsum(correct[order][::-1])[::-1][starts].astype(object)
    meets = correct_counts * target.denominator >= (len(scores) - starts).astype(object) * target.numerator
    return counts_at(scores, correct, values[meets.argmax()]) if meets.any() else (math.inf, 0, 0)


def to_tuples(counts):
    return list(zip(*(values.tolist() for values in counts), strict=True))


def _draw_near_target(rng, n):
    """Every tenth row from the top is wrong, and so is the top one: consistency stays just under 0.9."""
    order = rng.permutation(n)
    return -order / 7, (order % 10 != 9) & (order != 0)


def _add_labels(draw):
    def make(rng, n):
        scores = draw(rng, n)
        return scores, rng.random(n) < 0.6 + 0.4 * np.argsort(np.argsort(scores)) / max(n, 1)

    return make


SPECIAL = [0.0, -0.0, np.inf, -np.inf, 1e-45, -1e-45, 5e-324, 3.4e38, -3.4e38, 1.0, 1.0000001]
DISTRIBUTIONS = {
    "normal": _add_labels(lambda rng, n: rng.normal(size=n)),
    "sorted": _add_labels(lambda rng, n: np.sort(rng.normal(size=n))),
    "equal": _add_labels(lambda rng, n: np.full(n, 0.25)),
    "ties": _add_labels(lambda rng, n: rng.integers(-20, 20, n) / 4),
    "clustered": _add_labels(lambda rng, n: rng.choice([-5, 1, 1e9], n) * (1 + 1e-6 * rng.normal(size=n))),
    "special": _add_labels(lambda rng, n: rng.choice(SPECIAL, n)),
    "near target": _draw_near_target,
}
