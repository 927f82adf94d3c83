"""Faster linear layers and norms for a CPU.

On x86, weights are laid out once: for our own kernel in float32 with AVX2, else for oneDNN. torch's products lay
the weights out again on every call, which dominates decoding, and its float32 one does not use AVX-512
on AMD processors. With AVX2, oneDNN is slower than the kernel, most of all on a few rows.
"""

import inspect
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from probestore.kernels import get_backends
from probestore.kernels.linear import PanelLinear
from probestore.kernels.norm import rms_norm
from probestore.memory_limits import colocated_workers, read_memory_limit_bytes

_TYPICAL_ROWS = 256


def replace_cpu_layers(model: torch.nn.Module) -> None:
    _prepack_linear_layers(model)
    for layer in model.modules():
        if type(layer).__name__.endswith("RMSNorm") and "forward" not in vars(layer):
            _fuse_rms_norm(layer)


@torch.no_grad()
def _fuse_rms_norm(layer: Any) -> None:
    """Architectures store the scale as w or as 1 + w. The kernel takes whichever reproduces the layer, if either."""
    weight, epsilon = getattr(layer, "weight", None), getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if weight is None or epsilon is None or not weight.is_cpu or weight.dtype != torch.float32 or weight.ndim != 1:
        return
    if len(inspect.signature(layer.forward).parameters) != 1:
        return
    rows = torch.linspace(-1, 3, len(weight)) * torch.tensor([[[1.0], [epsilon**0.5]]])
    for scale in (weight, 1 + weight):
        forward = partial(rms_norm, scale.detach().contiguous().numpy(), epsilon)
        if torch.allclose(forward(rows), layer.forward(rows), rtol=1e-5, atol=1e-7):
            layer.forward = forward
            return


def _prepack_linear_layers(model: torch.nn.Module) -> None:
    """The original weights stay, since model code may read them, so a model that would not fit twice is left alone."""
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    x86 = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()
    if not x86 or weight_bytes * colocated_workers.per_node > read_memory_limit_bytes() // 3:
        return
    for layer in model.modules():
        if type(layer) not in (torch.nn.Linear, Conv1D) or "forward" in vars(layer):
            continue
        weight = layer.get_parameter("weight").detach()
        supported = weight.dtype == torch.float32 or (
            weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        if weight.is_cpu and supported:
            rows_out = weight.T.contiguous() if isinstance(layer, Conv1D) else weight
            layer.forward = _prepack_linear(rows_out, layer._parameters["bias"])


def _prepack_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    if weight.dtype == torch.float32 and {"avx2", "openmp"} <= set(get_backends()):
        return PanelLinear(weight, bias)
    return partial(_multiply, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias)


def _multiply(weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
