"""NumPy arrays and torch tensors, handled alike. torch is used only when the caller's data is already in it."""

import sys
from typing import Any

import numpy as np

from probestore.errors import InvalidInputError


def is_tensor(values: object) -> bool:
    return type(values) is not np.ndarray and isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_gpu(values: Any) -> bool:
    return is_tensor(values) and values.is_cuda


def to_dlpack(values: Any) -> Any:
    """What the compiled module takes: a tensor as a DLPack capsule, which shares its memory; anything else as is."""
    return sys.modules["torch"].to_dlpack(values) if values is not None and is_tensor(values) else values


def as_array(values: Any) -> np.ndarray:
    """Any values as an array, sharing memory where it can. A CUDA tensor is copied, and bfloat16 is widened."""
    if is_tensor(values):
        return (values.float() if values.dtype is sys.modules["torch"].bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def to_numpy(name: str, values: Any) -> np.ndarray:
    """Real numbers or booleans on the CPU, sharing memory where they can."""
    if is_tensor(values) and not values.is_cpu:
        raise InvalidInputError(f"{name} must be on cpu, not {values.device}")
    try:
        array = as_array(values)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InvalidInputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def to_host(name: str, values: Any) -> np.ndarray:
    """`to_numpy` for small arrays, which may be copied from a GPU."""
    return to_numpy(name, values.cpu() if is_on_gpu(values) else values)


def to_device_of(reference: Any, name: str, values: Any, dtype: str) -> Any:
    """Contiguous `values` of this dtype, where `anchor` is. Host data is sent to a GPU; GPU data never moves."""
    if type(values) is type(reference) is not np.ndarray and _has_layout(values, reference, dtype):
        return values  # Converting would take longer than scoring one row.
    if not is_on_gpu(reference):
        return np.asarray(to_numpy(name, values), dtype, order="C")
    torch = sys.modules["torch"]
    if not is_on_gpu(values):
        return torch.tensor(to_device_of(None, name, values, dtype), device=reference.device)
    if values.device != reference.device:
        raise InvalidInputError(f"{name} must be on {reference.device}, not {values.device}")
    return values.detach().to(getattr(torch, dtype)).contiguous()


def _has_layout(values: Any, reference: Any, dtype: str) -> bool:
    is_on_cpu = is_tensor(values) and values.is_cpu and reference.is_cpu
    return is_on_cpu and values.dtype is getattr(sys.modules["torch"], dtype) and values.is_contiguous()


def allocate_empty(reference: Any, shape: tuple[int, ...], dtype: str) -> Any:
    if not is_on_gpu(reference):
        return np.empty(shape, dtype)
    return reference.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))


def allocate_zeros(reference: Any, shape: tuple[int, ...], dtype: str) -> Any:
    zeros = allocate_empty(reference, shape, dtype)
    zeros[...] = 0
    return zeros


def to_score_matrix(scores: Any, column_count: int) -> Any:
    """Contiguous float32 [rows, column_count]: a CUDA tensor on its device, and anything else as an array."""
    scores = scores.detach() if is_on_gpu(scores) else to_numpy("scores", scores)
    if not str(scores.dtype).endswith("float32") or scores.shape[1:] != (column_count,) or column_count < 1:
        actual = f"{scores.dtype} of shape {list(scores.shape)}"
        raise InvalidInputError(f"scores must be float32 of shape [rows, {column_count}] with a column, not {actual}")
    return to_device_of(scores, "scores", scores, "float32")
