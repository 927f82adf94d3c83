"""Exact threshold search: the `search`, `distributions` and `columns` tables of benchmarks.kernels."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.kernels_timing import Routes, make_row, time_routes
from probestore import kernels

CASES = ("sorted", "all equal", "clustered", "near target")
RANK_COUNT = 2000  # the order of what the certified rule asks for
COLUMN_RANK_COUNT = 200


def make_scores(case: str, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if case == "near target":  # At every threshold consistency is just under 0.9, so no bin can be ruled out.
        rank = rng.permutation(row_count).astype(np.int32)
        return (np.float32(8).view(np.int32) - rank).view(np.float32), (rank % 10 != 9) & (rank != 0)
    normal = rng.standard_normal(row_count, np.float32)
    if case == "sorted":
        normal.sort()
    correct = rng.random(row_count, np.float32) < 1 / (1 + np.exp(-1.5 * normal - 1.2))
    return {"all equal": np.ones_like(normal), "clustered": 1 + normal * np.float32(1e-5)}.get(case, normal), correct


def sort_packed(scores: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One sort of (score, wrong) packed in 64 bits. Returns the keys, highest score first, and the running errors."""
    bits = scores.view(np.int32)
    packed = np.empty((len(scores), 2), np.int32)
    packed[:, 0], packed[:, 1] = ~correct, ~(bits ^ ((bits >> 31) & 0x7FFFFFFF))
    packed.view(np.int64).ravel().sort()
    return packed[:, 1], np.cumsum(packed[:, 0], dtype=np.int32)


def unpack_keys(keys: np.ndarray) -> np.ndarray:
    return (~keys ^ ((~keys >> 31) & 0x7FFFFFFF)).view(np.float32)


def find_lowest_numpy(scores: np.ndarray, correct: np.ndarray) -> float:
    keys, errors = sort_packed(scores, correct)
    meets = errors * 10 <= np.arange(1, len(keys) + 1, dtype=np.int32)
    meets[:-1] &= keys[1:] != keys[:-1]
    return unpack_keys(keys[len(keys) - 1 - meets[::-1].argmax()]) if meets.any() else np.inf


def count_at_ranks_numpy(scores: np.ndarray, correct: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, ...]:
    keys, errors = sort_packed(scores, correct)
    counts = np.searchsorted(keys, keys[ranks - 1], "right")
    return unpack_keys(keys[ranks - 1]), counts, errors[counts - 1]


def find_lowest_torch(scores: torch.Tensor, correct: torch.Tensor) -> float:
    ordered, order = scores.sort(descending=True)
    meets = (~correct)[order].cumsum(0) * 10 <= torch.arange(1, len(scores) + 1, device=scores.device)
    meets[:-1] &= ordered[1:] != ordered[:-1]
    return torch.where(meets, ordered, torch.inf).min().item()


def count_at_ranks_torch(scores: torch.Tensor, correct: torch.Tensor, ranks: np.ndarray) -> tuple[np.ndarray, ...]:
    negated, order = (-scores).sort()
    keys = negated[ranks - 1]
    counts = torch.searchsorted(negated, keys, right=True)
    return tuple(part.cpu().numpy() for part in (-keys, counts, (~correct)[order].cumsum(0)[counts - 1]))


def get_searches(scores: Any, correct: Any, rank_count: int) -> Iterator[tuple[str, Callable[[], Any], Routes]]:
    """Each search's name, our call, and the library's routes to the same answer, which loop over any columns."""
    row_count = len(scores)
    index = -(-(row_count + 1) * 9 // 10) - 1
    ranks = np.linspace(row_count // 20, row_count, min(rank_count, row_count)).astype(np.int64)

    def over_columns(search: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        if scores.ndim == 1:
            return partial(search, scores, correct, *arguments)
        return lambda: np.stack([search(*column, *arguments) for column in zip(scores.T, correct.T, strict=True)], -1)

    if isinstance(scores, np.ndarray):
        selections = {"np.partition": lambda values, _: np.partition(values, index)[index]}
        if scores.ndim == 2:
            selections = {"np.sort": lambda values, _: np.sort(values)[index]}
        sort, find_lowest, count_at_ranks = "packed np.sort", find_lowest_numpy, count_at_ranks_numpy
    else:
        selections = {"torch.sort": lambda values, _: values.sort().values[index].item()}
        if scores.ndim == 1 and row_count <= 100_000:  # It uses one block, so it cannot win on more.
            selections["torch.kthvalue"] = lambda values, _: values.kthvalue(index + 1).values.item()
        sort, find_lowest, count_at_ranks = "torch.sort", find_lowest_torch, count_at_ranks_torch
    routes = {name: over_columns(select) for name, select in selections.items()}
    yield "Eq. 1", partial(kernels.conformal_quantile, scores, 0.1), routes
    yield "Eq. 3", lambda: kernels.lowest_threshold(scores, correct, 0.9).threshold, {sort: over_columns(find_lowest)}
    routes = {sort: over_columns(count_at_ranks, ranks)}
    yield f"certified, {len(ranks):,} ranks", partial(kernels.kth_highest, scores, correct, ranks), routes


def compare(case: str, shape: tuple[int, ...], device: str, rank_count: int = RANK_COUNT) -> Iterator[dict[str, Any]]:
    scores, correct = (array.reshape(shape) for array in make_scores(case, math.prod(shape)))
    inputs = [array if device == "cpu" else torch.from_numpy(array).to(device) for array in (scores, correct)]
    for search, run_probestore, routes in get_searches(inputs[0], inputs[1], rank_count):
        for route in routes.values():
            np.testing.assert_equal(np.array(run_probestore()), np.array(route()))
        seconds = time_routes(
            {"probestore": run_probestore, **routes}, device, min_rounds=1 if scores.size > 10**7 else 3
        )
        yield make_row(f"{search}, {' x '.join(f'{length:,}' for length in shape)} {case}", seconds)


def measure_sizes(small: bool, device: str) -> Iterator[dict[str, Any]]:
    for exponent in range(3, 7 if small else 9):
        yield from compare("normal", (10**exponent,), device)


def measure_distributions(small: bool, device: str) -> Iterator[dict[str, Any]]:
    for row_count in (100_000,) if small else (100_000, 10_000_000):
        for case in CASES:
            yield from compare(case, (row_count,), device)


def measure_columns(small: bool, device: str) -> Iterator[dict[str, Any]]:
    """The shape of a sweep's calibration."""
    yield from compare("normal", (5000, 480), device, COLUMN_RANK_COUNT)
