"""Linear probes over rows of activations."""

import sys
from typing import Any, cast

import numpy as np

from probestore import _core
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import allocate_empty, is_on_gpu, is_tensor, to_device_of, to_host
from probestore.kernels.launch import launch

MIN_MATMUL_PROBES = 16


def score[Acts](
    acts: Acts, weights: Any, bias: Any, rows: Any = None, *, threads: int | None = None, batch_invariant: bool = False
) -> Acts:
    """`acts[rows] @ weights.T + bias` as float32 [rows, probes]: a tensor for a tensor, an array for an array.

    `acts` is [rows, width] in bfloat16, float16 or float32, and is never copied; NumPy uint16 is read as bfloat16
    bits. `weights` is [probes, width] and `bias` is [probes]. `threads` overrides torch's number, for callers that have
    threads of their own.

    A score depends on its own row and probe alone, except that on a GPU, large batches with 16 or more probes use
    matrix products, whose rounding depends on the shape. `batch_invariant` rules those out.
    """
    weights, bias = to_device_of(acts, "weights", weights, "float32"), to_device_of(acts, "bias", bias, "float32")
    rows, n_rows = _validate_rows(acts, rows)
    logits = allocate_empty(acts, (n_rows, *weights.shape[:1]), "float32")
    if logits.shape[-1] >= MIN_MATMUL_PROBES and not batch_invariant and is_on_gpu(logits):
        from probestore.kernels.gpu_scoring import score_by_matmul

        if score_by_matmul(cast(Any, acts), weights, bias, rows, logits):
            return logits
    launch(_core.score, acts, weights, bias, rows, None, logits, threads=threads)
    return match_type(acts, logits)


def classify[Acts](
    acts: Acts, weights: Any, bias: Any, rows: Any = None, *, threads: int | None = None
) -> tuple[Acts, Acts]:
    """Each row's class (int64) and logit margin (float32), without holding the logits. Always batch-invariant.

    One probe is `weights` [classes, width] and `bias` [classes], and gives results [rows]. A stack of probes
    [probes, classes, width] gives [rows, probes]. The margin is the top logit less the next. A binary probe has one
    weight row: class 1 where its logit is positive, with the logit's size as margin. A NaN logit gives a NaN margin.
    """
    weights, bias = to_device_of(acts, "weights", weights, "float32"), to_device_of(acts, "bias", bias, "float32")
    rows, n_rows = _validate_rows(acts, rows)
    shape = (n_rows, *weights.shape[:-2])
    classes, margins = allocate_empty(acts, shape, "int64"), allocate_empty(acts, shape, "float32")
    launch(_core.score, acts, weights, bias, rows, classes, margins, threads=threads)
    return match_type(acts, classes), match_type(acts, margins)


def _validate_rows(acts: Any, rows: Any) -> tuple[Any, int]:
    """The checked row numbers, and how many rows will be scored."""
    shape = getattr(acts, "shape", None)
    if shape is None or len(shape) != 2:
        actual = type(acts).__name__ if shape is None else list(shape)
        raise InvalidInputError(f"acts must be an array or a tensor of shape [rows, width], not {actual}")
    if is_tensor(acts) and not (acts.is_cpu or acts.is_cuda):
        raise InvalidInputError(f"acts must be on the CPU or a CUDA device, not {acts.device}")
    if rows is None:
        return None, shape[0]
    indices = to_host("rows", rows)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise InvalidInputError(
            f"rows must be a list of row indices, not {indices.dtype} of shape {list(indices.shape)}"
        )
    if indices.size and not 0 <= indices.min() <= indices.max() < shape[0]:
        invalid_index = indices[(indices < 0) | (indices >= shape[0])][0]
        raise InvalidInputError(f"rows holds {invalid_index}, but acts has {shape[0]} rows")
    return to_device_of(acts, "rows", rows, "int64"), len(indices)


def match_type(acts: Any, result: Any) -> Any:
    return sys.modules["torch"].from_numpy(result) if isinstance(result, np.ndarray) and is_tensor(acts) else result
