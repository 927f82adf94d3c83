"""The engine's float32 linear layers on a CPU."""

import numpy as np
import torch
from torch.nn.functional import pad

from probestore import _core
from probestore.kernels.runtime import get_thread_count

_PANEL = 16


class PanelLinear:
    """`rows @ weight.T + bias`, from a copy of the weights that is laid out for the kernel.

    The copy is in bfloat16 where that is exact.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._outputs, padding_count = len(weight), -len(weight) % _PANEL
        words = weight.detach().contiguous()
        if words.shape[1] % 2 == 0 and not np.bitwise_or.reduce(words.view(torch.int32).numpy(), None) & 0xFFFF:
            words = words.bfloat16().view(torch.int32)
        panels = (pad(words, (0, 0, 0, padding_count)) if padding_count else words).unflatten(0, (-1, _PANEL))
        self._weights = np.ascontiguousarray(panels.transpose(1, 2).numpy())  # NumPy asks for huge pages.
        self._bias = pad(weight.new_zeros(len(weight)) if bias is None else bias.detach(), (0, padding_count)).numpy()

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        # NumPy's views and allocations take a fraction of the time of torch's, which counts when decoding one row.
        inputs = np.ascontiguousarray(rows.numpy(force=rows.requires_grad))
        out = np.empty((*inputs.shape[:-1], len(self._bias)), np.float32)
        flat_inputs, flat_out = inputs.reshape(-1, inputs.shape[-1]), out.reshape(-1, len(self._bias))
        _core.linear(flat_inputs, self._weights, self._bias, flat_out, get_thread_count())
        return torch.from_numpy(np.ascontiguousarray(out[..., : self._outputs]))
