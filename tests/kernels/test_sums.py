import numpy as np
import pytest
import torch

from probestore import _core
from probestore.kernels import torch_ops
from probestore.kernels.launch import launch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "width", "sums"), [(0, 5, 1), (1, 1, 1), (17, 39, 6), (700, 2100, 14), (3000, 64, 3)])
def test_rows_are_summed_by_their_weights(cpu_target, dtype, rows, width, sums):
    # Small whole numbers add exactly in any order.
    generator = torch.Generator().manual_seed(0)
    shapes = (2 * rows + 1, width + 3), (width,), (sums, rows)
    acts, center, weights = (torch.randint(-4, 5, shape, generator=generator).float() for shape in shapes)
    acts[::2] = torch.nan
    acts, indices = acts.to(dtype)[:, 1 : width + 1], 2 * torch.randperm(rows, generator=generator) + 1
    expected = weights.double() @ (acts[indices].double() - center)
    for kernel in (lambda *arguments: launch(_core.sum_rows, *arguments), torch_ops.sum_rows):
        kernel(acts, indices, center, weights, out := torch.full((sums, width), torch.nan))
        np.testing.assert_array_equal(out, expected)
