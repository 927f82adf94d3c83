"""Scoring bfloat16 rows: the `score` table of benchmarks.kernels."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from benchmarks.kernels_timing import Routes, make_row, time_routes
from probestore import kernels


def multiply_onednn(acts: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(acts, weights, bias, "none", [], "")


def score_blocks_torch(
    product: Callable[..., Tensor], block: int, acts: Tensor, weights: Tensor, bias: Tensor
) -> Tensor:
    """Widen a block at a time into one buffer that stays in cache."""
    out, buffer = bias.new_empty(len(acts), len(bias)), bias.new_empty(block, acts.shape[1])
    for rows, logits in zip(acts.split(block), out.split(block), strict=True):
        logits.copy_(product(buffer[: len(rows)].copy_(rows), weights, bias))
    return out


def score_blocks_numpy(block: int, bits: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    out, buffer = np.empty((len(bits), len(weights)), np.float32), np.empty((block, bits.shape[1]), np.uint32)
    for start in range(0, len(bits), block):
        rows = bits[start : start + block]
        widened = np.left_shift(rows, 16, out=buffer[: len(rows)], dtype=np.uint32).view(np.float32)
        np.matmul(widened, weights.T, out=out[start : start + block])
    return np.add(out, bias, out=out)


def get_routes(acts: Tensor, weights: Tensor, bias: Tensor) -> Routes:
    """Every route of float32 accuracy, and for one probe over many rows the bfloat16 ones too."""
    routes: Routes = {"torch": lambda: linear(acts.float(), weights, bias)}
    if len(weights) == 1 and len(acts) > 1:
        rounded = weights.bfloat16()
        routes["torch bfloat16 linear"] = lambda: linear(acts, rounded) + bias
        routes["torch bfloat16 mv"] = lambda: torch.mv(acts, rounded[0])[:, None] + bias
    if acts.is_cuda:
        return routes
    products = {"torch BLAS": (linear, weights)}
    if torch.backends.mkldnn.is_available():
        products["torch oneDNN"] = (multiply_onednn, torch.ops.mkldnn._reorder_linear_weight(weights, 512))
    blocks = [block for block in (128, 512, 2048) if block <= len(acts)]
    for name, (product, prepared) in products.items():
        for block in blocks:
            routes[f"{name}, blocks of {block}"] = partial(score_blocks_torch, product, block, acts, prepared, bias)
    bits, matrix, vector = acts.view(torch.uint16).numpy(), weights.numpy(), bias.numpy()
    routes["NumPy"] = lambda: np.left_shift(bits, 16, dtype=np.uint32).view(np.float32) @ matrix.T + vector
    return routes | {f"NumPy, blocks of {n}": partial(score_blocks_numpy, n, bits, matrix, vector) for n in blocks}


def compare(acts: Tensor, probes: int, device: str) -> dict[str, Any]:
    rows, width = acts.shape
    weights, bias = torch.randn(probes, width, device=device) / width**0.5, torch.randn(probes, device=device)
    run_probestore = partial(kernels.score, acts, weights, bias)
    exact = linear(acts[-500:].double(), weights.double(), bias.double())
    torch.testing.assert_close(run_probestore()[-500:].double(), exact, rtol=0, atol=1e-4)

    # All routes run on a fraction of the rows that still overflows the caches; the best two then run on every row.
    trial_seconds = time_routes(get_routes(acts[: max(rows // 16, 2048)], weights, bias), device, min_rounds=2)
    routes = get_routes(acts, weights, bias)
    finalists = {name: routes[name] for name in sorted(trial_seconds, key=trial_seconds.__getitem__)[:2]}
    seconds = dict.fromkeys(["probestore", *finalists], math.inf)
    for _ in range(2):
        for name, route in {"probestore": run_probestore, **finalists}.items():
            time.sleep(0.15 if device == "cpu" and rows > 256 else 0)  # The previous route's threads stop spinning.
            seconds[name] = min(seconds[name], time_routes({name: route}, device, min_rounds=1)[name])
    return make_row(f"{rows:,} x {width:,}, {probes} probes", seconds) | {
        "GB/s": acts.nbytes / seconds["probestore"] / 1e9,
        "GFLOP/s": 2 * acts.numel() * probes / seconds["probestore"] / 1e9,
    }


def measure_scoring(small: bool, device: str) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    acts = torch.randn(1000, 4096, device=device).bfloat16().repeat(4 if small else 50 if device == "cpu" else 200, 1)
    cases = [(acts, probes) for probes in (1, 8, 64, 256)]
    cases += [
        (acts.view(-1)[: rows * 576].view(rows, 576), probes)
        for rows, probes in ((len(acts), 64), (len(acts), 256), (256, 64), (1, 1), (1, 8))
    ]
    for rows, probes in cases:
        yield compare(rows, probes, device)
