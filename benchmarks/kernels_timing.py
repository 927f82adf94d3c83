"""Timing for the tables of benchmarks.kernels."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Routes = dict[str, Callable[[], Any]]

MIN_TIMED_SECONDS = 2e-3  # Shorter work is timed over several calls.
MIN_TOTAL_SECONDS = 0.05  # for each route


def time_routes(routes: Mapping[str, Callable[[], Any]], device: str, min_rounds: int = 3) -> dict[str, float]:
    """Each route's shortest seconds per call. They alternate, since a shared machine's speed changes by the second."""
    min_seconds, call_counts = dict.fromkeys(routes, math.inf), dict.fromkeys(routes, 1)
    deadline, round_count = time.perf_counter() + MIN_TOTAL_SECONDS * len(routes), 0
    while round_count < min_rounds or time.perf_counter() < deadline:
        round_count += 1
        for name, route in routes.items():
            start = time.perf_counter()
            for _ in range(call_counts[name]):
                route()
            if device != "cpu":
                torch.cuda.synchronize(device)
            min_seconds[name] = min(min_seconds[name], (time.perf_counter() - start) / call_counts[name])
            call_counts[name] = math.ceil(MIN_TIMED_SECONDS / min_seconds[name])
    return min_seconds


def make_row(work: str, seconds: Mapping[str, float]) -> dict[str, Any]:
    """Compares the route named "probestore" with the fastest other."""
    best_route = min(seconds.keys() - {"probestore"}, key=seconds.__getitem__)
    return {
        "work": work,
        "probestore ms": seconds["probestore"] * 1e3,
        "best route": best_route,
        "its ms": seconds[best_route] * 1e3,
        "speed-up": seconds[best_route] / seconds["probestore"],
    }
