"""Keeps page faults out of a CPU's steps, where they would take a fifth of the time of a harvest."""

import numpy as np
import torch


def allocate_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Host memory from NumPy, which asks Linux for huge pages and leaves the zeroing to it."""
    return torch.from_numpy(np.zeros(shape, dtype=f"i{dtype.itemsize}")).view(dtype)


def raise_mmap_threshold() -> None:
    """glibc returns each step's temporaries to the system until it has seen a larger block freed, of up to 32 MiB."""
    np.empty(31 << 20, dtype=np.uint8)
