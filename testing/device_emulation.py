"""Runs the code for CUDA tensors on CPU tensors, and records what it copies to the host."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from probestore import _core
from probestore.kernels import arrays

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def treat_tensors_as_cuda(monkeypatch):
    """Every imported probestore module takes its CUDA branch for any tensor. Compiled kernels still run on the CPU."""
    monkeypatch.setattr(_core, "cuda", False)  # The CUDA search refuses CPU tensors, so torch's operators search.
    is_on_gpu = arrays.is_on_gpu
    for name, module in list(sys.modules.items()):
        if (
            name.startswith("probestore.")
            and name != "probestore.kernels.launch"
            and vars(module).get("is_on_gpu") is is_on_gpu
        ):
            monkeypatch.setattr(module, "is_on_gpu", arrays.is_tensor)


class HostCopyLog(TorchFunctionMode):
    """`sizes` has the element count of each tensor that is converted to an array or a list."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__):
            self.sizes.append(args[0].numel())
        return function(*args, **(kwargs or {}))
