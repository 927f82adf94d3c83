"""The engine's float32 RMSNorm on a CPU."""

import numpy as np
import torch

from probestore import _core
from probestore.kernels.runtime import get_thread_count


def rms_norm(weight: np.ndarray, epsilon: float, rows: torch.Tensor) -> torch.Tensor:
    """`rows / sqrt(mean(rows ** 2) + epsilon) * weight`, along the last dimension."""
    inputs = np.ascontiguousarray(rows.numpy())
    out, flat_shape = np.empty_like(inputs), (-1, inputs.shape[-1])
    _core.rms_norm(inputs.reshape(flat_shape), weight, out.reshape(flat_shape), epsilon, get_thread_count())
    return torch.from_numpy(out)
