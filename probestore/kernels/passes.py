"""What a search asks of one shard of the scores. Each runs where the shard is, and returns small NumPy arrays."""

from typing import Any

import numpy as np

from probestore import _core
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import allocate_empty, allocate_zeros, is_on_gpu, to_device_of, to_host, to_numpy
from probestore.kernels.bin_edges import BinEdges
from probestore.kernels.keys import encode_keys
from probestore.kernels.launch import launch


def as_scores(scores: Any) -> Any:
    """float32 or float64 scores: narrower floats widen to the first, and integers to the second."""
    if is_on_gpu(scores):
        return (
            scores.detach().float() if scores.is_floating_point() and scores.itemsize <= 4 else scores.detach().double()
        )
    scores = to_numpy("scores", scores)
    dtype = np.float32 if scores.dtype.kind == "f" and scores.itemsize <= 4 else np.float64
    return scores.astype(dtype, copy=not scores.flags.aligned)


def as_correct(correct: Any) -> Any:
    correct = correct if is_on_gpu(correct) else to_numpy("correct", correct)
    if correct.dtype == bool if isinstance(correct, np.ndarray) else str(correct.dtype) == "torch.bool":
        return correct
    if ((correct != 0) & (correct != 1)).any():
        raise InvalidInputError("correct must hold only booleans, or 0 and 1")
    return correct == 1


def validate_shard(scores: Any, correct: Any) -> tuple[Any, Any]:
    """One contiguous column of scores, and whether each row is correct (or None), on the same device."""
    scores = as_scores(scores)
    if scores.ndim != 1:
        raise InvalidInputError(f"a shard's scores must have shape [rows], not {list(scores.shape)}")
    scores = to_device_of(scores, "scores", scores, f"float{8 * scores.itemsize}")
    if correct is None:
        return scores, None
    correct = to_device_of(scores, "correct", as_correct(correct), "bool")
    if correct.shape != scores.shape:
        raise InvalidInputError(f"correct must have shape {list(scores.shape)}, not {list(correct.shape)}")
    return scores, correct


def get_shard_info(scores: Any, correct: Any) -> tuple[int, int, bool]:
    """The number of rows, the bytes in a score, and whether the shard says which rows are correct."""
    scores, correct = validate_shard(scores, correct)
    return len(scores), scores.itemsize, correct is not None


def sample_keys(step: int, scores: Any, correct: Any) -> np.ndarray:
    """The keys of one row in each `step`. They only guide the search, so a bad sample costs time and nothing else."""
    scores, _ = validate_shard(scores, None)
    starts = np.arange(0, len(scores), step)
    # The offsets vary, or scores that repeat with the step's period would all look alike.
    rows = np.minimum(starts + np.random.default_rng(0).integers(step, size=len(starts)), len(scores) - 1)
    return encode_keys(to_host("scores", scores[to_device_of(scores, "rows", rows, "int64")]))


def compute_histogram(bin_edges: BinEdges, scores: Any, correct: Any) -> np.ndarray:
    """[bins, 2]: the correct and the wrong rows in each bin."""
    scores, correct = validate_shard(scores, correct)
    counts = allocate_zeros(scores, (bin_edges.n_bins, 2), "int64")
    if len(scores):  # An empty shard may have any dtype.
        launch(_core.compute_histogram, scores, correct, bin_edges.edges, bin_edges.shifts, counts)
    return to_host("counts", counts)


def gather_bins(
    bin_edges: BinEdges, bins: np.ndarray, capacities: tuple[int, int], scores: Any, correct: Any
) -> list[np.ndarray]:
    """The sorted keys in these bins, and those of the wrong rows among them. `capacities` bounds the number of each."""
    scores, correct = validate_shard(scores, correct)
    is_selected = np.zeros(bin_edges.n_bins, bool)
    is_selected[bins] = True
    keys, error_keys = (
        allocate_empty(scores, (min(capacity, len(scores)),), bin_edges.edges.dtype.name) for capacity in capacities
    )
    gathered_counts = allocate_zeros(scores, (2,), "int64")
    if len(scores):
        bin_mask = to_device_of(scores, "is_selected", is_selected, "bool")
        launch(
            _core.gather_bins,
            scores,
            correct,
            bin_edges.edges,
            bin_edges.shifts,
            bin_mask,
            keys,
            error_keys,
            gathered_counts,
        )
    n_keys, n_wrong = gathered_counts.tolist()
    require_unchanged(n_keys <= len(keys) and n_wrong <= len(error_keys))
    return [_sort_to_host(keys[:n_keys]), _sort_to_host(error_keys[:n_wrong])]


def _sort_to_host(keys: Any) -> np.ndarray:
    if is_on_gpu(keys):
        return to_host("keys", keys.sort().values)
    keys.sort()
    return keys


def require_unchanged(unchanged: bool) -> None:
    if not unchanged:
        raise InvalidInputError("the scores changed during the search")
