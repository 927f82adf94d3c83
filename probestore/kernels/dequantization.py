"""Reading int8 states: as floats, as means, or as scores. `quantization.py` defines the scheme. Imports no torch.

Throughout, `values` is int8 [tokens, width], `token_scales` is float32 [tokens], and `channel_statistics` is float32
[2, width]: each channel's centre, then its scale.
"""

import sys
from typing import Any

import numpy as np

from probestore import _core
from probestore.kernels.arrays import allocate_zeros, is_on_gpu, to_dlpack
from probestore.kernels.runtime import get_thread_count
from probestore.kernels.scoring import match_type, score


def dequantize_rows(
    values: np.ndarray,
    token_scales: np.ndarray,
    channel_statistics: np.ndarray,
    rows: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    out: np.ndarray | None = None,
    dtype: str = "uint16",
    threads: int | None = None,
) -> np.ndarray:
    """Gather the int64 `rows` (all by default) as "float32" or "uint16" (bfloat16 bits), in one pass.

    For tokens of several parts, `channel_statistics` is [groups, 2, width], and int32 `groups` has each token's index.
    """
    if out is None:
        out = np.empty((len(values if rows is None else rows), values.shape[1]), dtype)
    statistics = channel_statistics[None] if channel_statistics.ndim == 2 else channel_statistics
    _core.dequantize_rows(values, token_scales, statistics, rows, groups, out, get_thread_count(threads))
    return out


def average_quantized_rows(
    values: np.ndarray, token_scales: np.ndarray, channel_statistics: np.ndarray, rows: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """The float32 mean of each run of `rows`. A run starts at its entry of `offsets`, and ends at the next."""
    means = np.empty((len(offsets), values.shape[1]), np.float32)
    _core.average_quantized_rows(values, token_scales, channel_statistics[None], rows, offsets, means)
    return means


def fold_statistics(weights: Any, bias: Any, channel_statistics: Any) -> tuple[Any, Any]:
    """The weights and bias that give, on `values * token_scales`, the scores that these give on the states."""
    centers = channel_statistics[:1]
    return weights * channel_statistics[1], score(centers, weights, bias, threads=1, batch_invariant=True)[0]


def score_quantized[Values](values: Values, token_scales: Any, weights: Any, bias: Any, threads: int = 1) -> Values:
    """float32 [tokens, probes], from the results of `fold_statistics`. All arguments are on one device."""
    array: Any = values
    if is_on_gpu(values):
        torch = sys.modules["torch"]  # bfloat16 holds every int8 value exactly.
        products = score(array.to(torch.bfloat16), weights, allocate_zeros(values, bias.shape, "float32"))
        return torch.addcmul(bias, products, token_scales[:, None], out=products)
    logits = np.empty((len(array), len(weights)), np.float32)
    _core.score_quantized(
        to_dlpack(values), to_dlpack(token_scales), to_dlpack(weights), to_dlpack(bias), logits, threads
    )
    return match_type(values, logits)
