"""A fixture that moves tensors to a GPU, or marks CPU tensors so that they take the same Python path."""

import pytest
import torch

from probestore import _core, kernels
from probestore.kernels import gpu_scoring, gpu_search, launch


class FakeCudaTensor(torch.Tensor):
    is_cuda, is_cpu = True, False

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.fixture(
    params=["fake", pytest.param("kernels", marks=pytest.mark.gpu), pytest.param("torch", marks=pytest.mark.gpu)]
)
def to_gpu(request, monkeypatch):
    if request.param == "kernels":
        assert "cuda" in kernels.get_backends(), "this build has no CUDA kernels"
    else:
        monkeypatch.setattr(_core, "cuda", False)
        monkeypatch.setattr(launch, "launch_on_stream", lambda *arguments: False)
    routes = gpu_search.COMPILED_SEARCH, gpu_search.BATCHED_SEARCH, gpu_scoring.MATMUL_SCORING
    for route in routes:
        monkeypatch.setattr(route, "is_enabled", {})
    if request.param == "fake":  # Only CUDA has `out_dtype`.
        monkeypatch.setattr(torch, "mm", lambda left, right, out_dtype: left.to(out_dtype) @ right.to(out_dtype))
    yield (lambda tensor: tensor.as_subclass(FakeCudaTensor)) if request.param == "fake" else torch.Tensor.cuda
    assert all(all(route.is_enabled.values()) for route in routes), "a route was disabled"
