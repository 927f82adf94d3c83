"""Resolves device and dtype names, and copies arrays to a device."""

import numpy as np
import torch

from probestore.errors import InvalidInputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CPU_FEATURES = {"bfloat16": ("avx512_bf16", "amx_bf16"), "float16": ("amx_fp16",)}


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
        torch.empty(1, device=resolved)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidInputError(f"device {str(device)!r} cannot be used: {str(error).splitlines()[0]}") from None
    return resolved


def get_torch_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise InvalidInputError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES[name]


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def resolve_dtype(dtype: str, checkpoint_dtype: str, device: str | torch.device = "auto") -> str:
    """ "auto" is the checkpoint's dtype where the hardware multiplies in it; emulation is slower than float32."""
    if dtype != "auto":
        return get_dtype_name(get_torch_dtype(dtype))
    if checkpoint_dtype not in _CPU_FEATURES:
        return "float32"
    if resolve_device(device).type == "cuda":
        has_hardware_support = checkpoint_dtype == "float16" or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_hardware_support = any(
            torch.cpu.get_capabilities().get(feature) for feature in _CPU_FEATURES[checkpoint_dtype]
        )
    return checkpoint_dtype if has_hardware_support else "float32"


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy to a GPU goes through pinned memory, so that the host does not wait for earlier work."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
