"""The worker of benchmarks.kernels_compare: for each case name on stdin, prints one call's CPU seconds.

It runs against any revision's build, so it imports only NumPy and the documented names of probestore.kernels.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from probestore import kernels

MIN_TIMED_SECONDS = 3e-3


def make_cases() -> dict[str, Callable[[], Any]]:
    rng = np.random.default_rng(0)
    acts = (rng.standard_normal((1536, 1024), np.float32).view(np.uint32) >> 16).astype(np.uint16)
    weights, bias = rng.standard_normal((256, 1024), np.float32), np.zeros(256, np.float32)
    cases: dict[str, Callable[[], Any]] = {
        f"score, {count} probes": partial(kernels.score, acts, weights[:count], bias[:count])
        for count in (1, 8, 64, 256)
    }
    cases["classify, 1 row"] = partial(kernels.classify, acts[:1], weights[:1], bias[:1])
    for shape in [(1000,), (100_000,), (3_000_000,), (5000, 48)]:
        scores = rng.standard_normal(shape, np.float32)
        correct = rng.standard_normal(shape, np.float32) < scores + 0.9
        ranks, size = np.linspace(1, shape[0], 500).astype(np.int64), " x ".join(f"{length:,}" for length in shape)
        cases[f"Eq. 1, {size}"] = partial(kernels.conformal_quantile, scores, 0.1)
        cases[f"Eq. 3, {size}"] = partial(kernels.lowest_threshold, scores, correct, 0.9)
        cases[f"certified, {size}"] = partial(kernels.kth_highest, scores, correct, ranks)
    return cases


def time_case(case: Callable[[], Any]) -> float:
    """CPU time leaves out the time for which other processes had the core."""
    start, call_count = time.thread_time(), 0
    while (seconds := time.thread_time() - start) < MIN_TIMED_SECONDS:
        case()
        call_count += 1
    return seconds / call_count


def main() -> None:
    cases = make_cases()
    print(*cases, sep="\t", flush=True)
    for line in sys.stdin:
        print(time_case(cases[line.rstrip("\n")]), flush=True)


if __name__ == "__main__":
    main()
