"""Many probes over many CUDA rows, as matrix products of float32 accuracy.

16-bit rows are exact on tensor cores. Each float32 weight is split into three 16-bit terms whose sum restores it, and
the products are accumulated in float32. The order of summation depends on the shape, so these are not batch-invariant.
"""

import torch
from torch import Tensor

from probestore.kernels.checked_route import CheckedRoute
from probestore.kernels.scoring import score

MIN_PRODUCTS = 1 << 29  # With fewer multiplications, splitting the weights takes longer than the compiled kernel.
TERM_COUNT = 3
MAX_BLOCK_ELEMENTS = 1 << 26  # Bounds the partial products and the gathered rows.


def score_by_matmul(acts: Tensor, weights: Tensor, bias: Tensor, rows: Tensor | None, logits: Tensor) -> bool:
    """Fills `logits` and returns True, or returns False to leave the work, and any bad argument, to the kernel."""
    acts = acts.detach().view(torch.bfloat16) if acts.dtype == torch.uint16 else acts.detach()
    is_valid = weights.shape[1:] == acts.shape[1:] and bias.shape == weights.shape[:1] and acts.stride(1) == 1
    is_accurate = acts.dtype in (torch.bfloat16, torch.float16) or (
        acts.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    )
    if not (is_valid and is_accurate and len(logits) * weights.numel() >= MIN_PRODUCTS):
        return False
    return MATMUL_SCORING.run((acts.device, acts.dtype), acts, weights, bias, rows, logits) is not None


def multiply_blocks(acts: Tensor, weights: Tensor, bias: Tensor, rows: Tensor | None, logits: Tensor) -> Tensor:
    terms, scales = (weights, None) if acts.dtype == torch.float32 else split_weights(weights, acts.dtype)
    block_size = max(MAX_BLOCK_ELEMENTS // max(len(terms), 0 if rows is None else acts.shape[1]), 1)
    with torch.autocast(acts.device.type, enabled=False):
        for start in range(0, len(logits), block_size):
            block = slice(start, start + block_size)
            inputs, output = acts[block] if rows is None else acts[rows[block]], logits[block]
            if acts.dtype == torch.float32:
                torch.addmm(bias, inputs, weights.T, out=output)
                continue
            products = torch.mm(inputs, terms.T, out_dtype=torch.float32)
            torch.sum(products.unflatten(1, (TERM_COUNT, -1)), 1, out=output)
            output.add_(bias) if scales is None else torch.addcmul(bias, output, scales, out=output)
    return logits


def split_weights(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """[terms * probes, width] in `dtype`, and for float16, whose range is narrow, each probe's power-of-two scale."""
    scales = None
    if dtype == torch.float16:
        exponents = weights.abs().amax(1).view(torch.int32) >> 23
        scales = ((exponents - 14).clamp(min=1) << 23).view(torch.float32)
        weights = weights / scales[:, None]
    terms = weights.new_empty((TERM_COUNT, *weights.shape), dtype=dtype)
    for index, term in enumerate(terms):
        term.copy_(weights)
        if index < TERM_COUNT - 1:
            weights = weights - term
    return terms.flatten(0, 1), scales


def _matches_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    acts, weights, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
        for shape in ((300, 512), (24, 512), (24,))
    )
    acts, weights = acts.to(dtype), weights / 512**0.5
    expected = score(acts, weights, bias, batch_invariant=True)
    actual = multiply_blocks(acts, weights, bias, None, torch.empty_like(expected))
    return bool((actual - expected).abs().max() < 3e-5)  # Weights rounded to 16 bits, or to TF32, are 20 times worse.


MATMUL_SCORING = CheckedRoute("scoring by matrix products", multiply_blocks, _matches_kernel)
