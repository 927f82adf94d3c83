"""Quantiles and top scores of batches that are already scored: the `quantiles` table of benchmarks.kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.kernels_timing import make_row, time_routes
from probestore import kernels

COLUMN_COUNT, BATCH_ROWS, K = 64, 16_000, 20


def measure_quantiles(small: bool, device: str) -> Iterator[dict[str, Any]]:
    """The library's routes hold every score at once; ours take a batch at a time, on one thread."""
    torch.manual_seed(0)
    scores = torch.randn(100_000 if small else 1_000_000, COLUMN_COUNT, device=device)
    batches, rank = scores.split(BATCH_ROWS), len(scores) * 99 // 100

    def compute_quantiles(sample: Any) -> np.ndarray:
        return kernels.compute_quantiles(lambda summarize: [summarize(batches)], 0.99, COLUMN_COUNT, sample=sample)

    def find_top_scores() -> np.ndarray:
        top = kernels.TopScores(K, COLUMN_COUNT)
        for index, batch in enumerate(batches):
            top.add(batch, index * BATCH_ROWS)
        return top.scores

    selections = {"torch.kthvalue": lambda: scores.T.contiguous().kthvalue(rank).values.cpu().numpy()}
    if device == "cpu":
        selections["np.partition"] = lambda: np.partition(scores.T.contiguous().numpy(), rank - 1)[:, rank - 1]
    for work, run_probestore, routes in [
        ("quantile 0.99, two passes", lambda: compute_quantiles(None), selections),
        ("quantile 0.99, with a sample", lambda: compute_quantiles(batches[0]), selections),
        (f"top {K}", find_top_scores, {"torch.topk": lambda: scores.T.topk(K).values.cpu().numpy()}),
    ]:
        np.testing.assert_equal(run_probestore(), next(iter(routes.values()))())
        yield make_row(
            f"{work}, {len(scores):,} x {COLUMN_COUNT}",
            time_routes({"probestore": run_probestore, **routes}, device, 2),
        )
