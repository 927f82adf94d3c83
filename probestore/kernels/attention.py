"""The engine's attention on a CPU: packed sequences whose keys lie in spans of a shared pool."""

import numpy as np
import torch
from numpy.typing import NDArray

from probestore import _core
from probestore.kernels.arrays import to_dlpack

_NO_WINDOW = 1 << 31


def attend_spans(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sequences: NDArray[np.int64],
    positions: NDArray[np.int64],
    span_offsets: NDArray[np.int64],
    spans: NDArray[np.int64],
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Queries [tokens, heads, head_dim] and a head-major cache [slots, kv_heads, head_dim] give the queries' shape.

    A token of sequence `s` sees, up to its position, the (first slot, length) pairs
    `spans[span_offsets[s] : span_offsets[s + 1]]`.
    """
    out = np.empty((*query.shape[:2], values.shape[2]), np.float32)
    _core.attend(
        to_dlpack((query if query.stride(2) == 1 else query.contiguous()).transpose(0, 1)),
        to_dlpack(keys.transpose(0, 1)),
        to_dlpack(values.transpose(0, 1)),
        out,
        sequences,
        positions,
        span_offsets,
        spans,
        scale,
        window or _NO_WINDOW,
        softcap or 0.0,
        None if sinks is None else to_dlpack(sinks.detach().float()),
        torch.get_num_threads(),
    )
    return torch.from_numpy(out).to(query.dtype)
