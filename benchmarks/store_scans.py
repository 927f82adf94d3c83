"""Exact quantiles and top tokens of a cached local store, against zarr-python with torch on the same files.

The stores are synthetic: one layer of normal activations, in rows of 40 tokens that share no prefix. Parts have 65,536
tokens when one layer is harvested, and about 4,096 when all are. Memory is measured at width 64, since 10 million
tokens of width 576 would take 11.5 GB of disk; a scan holds blocks of a fixed byte size, whatever the width.
"""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr

import probestore as ps
from benchmarks.common import report_results
from benchmarks.kernels_timing import time_routes
from probestore.store import Store
from probestore.store.parts import as_tensor
from testing.synthetic_stores import write_synthetic_store

PROBE_COUNT, K, ROW_TOKENS, VOCABULARY_SIZE = 64, 20, 40, 8192
QUANTILE_LISTS = [0.99], [0.5, 0.9, 0.99]


def build_store(directory: str, token_count: int, width: int, part_tokens: int) -> Store:
    rng, row_count = np.random.default_rng(0), token_count // ROW_TOKENS
    token_ids = rng.integers(VOCABULARY_SIZE, size=(row_count, ROW_TOKENS), dtype=np.int32)
    token_ids[:, 0] = VOCABULARY_SIZE + np.arange(row_count)
    pool = torch.from_numpy(rng.standard_normal((part_tokens, width), np.float32)).bfloat16()

    def compute_activations(index: Any) -> torch.Tensor:
        return pool[: len(index.token_ids)] * torch.from_numpy(rng.choice([-1, 1], width)).bfloat16()

    rows_by_part = np.array_split(np.arange(row_count), -(-row_count // (part_tokens // ROW_TOKENS)))
    return write_synthetic_store(directory, token_ids, rows_by_part, compute_activations, width)


def generate_probes(width: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(PROBE_COUNT, width, generator=generator), torch.randn(PROBE_COUNT, generator=generator)


def score_with_zarr(store: Store, weights: torch.Tensor, bias: torch.Tensor, token_count: int) -> torch.Tensor:
    """[probes, tokens], the layout that selection is fastest on. Blocks are widened while they are in the cache."""
    scores, start = torch.empty(PROBE_COUNT, token_count), 0
    for path in sorted(Path(store.location).glob("part-*/*-activations")):
        for block in as_tensor(zarr.open_array(path, mode="r")[0]).split(4096):
            torch.addmm(bias[:, None], weights, block.float().T, out=scores[:, start : start + len(block)])
            start += len(block)
    return scores


def measure_speed(store: Store, part_tokens: int) -> list[dict[str, object]]:
    weights, bias = generate_probes(store.width)
    scores = torch.cat(list(store.score(weights, bias, 0, "all", device="cpu"))).T.contiguous()
    sorted_scores, token_count = np.sort(scores.numpy()), scores.shape[1]
    torch.testing.assert_close(
        score_with_zarr(store, weights, bias, token_count).amax(1), scores.amax(1), rtol=1e-5, atol=0
    )
    results = []
    for quantiles in QUANTILE_LISTS:
        ranks = [round(quantile * token_count) for quantile in quantiles]
        scan = partial(store.scan_scores, weights, bias, layer=0, quantiles=quantiles, k=K, device="cpu")
        actual_quantiles, table = scan()
        np.testing.assert_array_equal(actual_quantiles, sorted_scores[:, np.subtract(ranks, 1)].T)
        np.testing.assert_array_equal(table["score"], sorted_scores[:, : -K - 1 : -1].ravel())
        probes, rows, positions = (table[name].to_numpy() for name in ("probe", "row", "position"))
        np.testing.assert_array_equal(table["score"], scores.numpy()[probes, rows * ROW_TOKENS + positions])

        def select_with_kthvalue(ranks: list[int] = ranks) -> object:
            return [scores.kthvalue(rank) for rank in ranks], scores.topk(K)

        def select_with_topk(ranks: list[int] = ranks) -> object:
            """Each rank, and then the top K, is selected among the scores above the previous one."""
            highest, minima = scores, []
            for rank in ranks:
                highest = highest.topk(token_count - rank + 1, sorted=False).values
                minima.append(highest.amin(1))
            return minima, highest.topk(K)

        read_and_score = partial(score_with_zarr, store, weights, bias, token_count)
        routes = {"probestore": scan, "zarr": read_and_score, "topk": select_with_topk}
        seconds, zarr_seconds, topk_seconds = time_routes(routes, "cpu", min_rounds=2).values()
        (kthvalue_seconds,) = time_routes({"kthvalue": select_with_kthvalue}, "cpu", min_rounds=1).values()
        baseline_seconds = zarr_seconds + min(topk_seconds, kthvalue_seconds)
        results.append(
            {
                "work": f"quantiles {quantiles} and top {K}",
                "tokens": token_count,
                "width": store.width,
                "part tokens": part_tokens,
                "seconds": seconds,
                "zarr and torch": baseline_seconds,
                "ratio": baseline_seconds / seconds,
                "ratio with kthvalue": (zarr_seconds + kthvalue_seconds) / seconds,
            }
        )
    return results


def read_memory_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_memory(location: str) -> dict[str, object]:
    """In a fresh process: the peak resident memory during a scan, above that before it."""
    store = ps.open(location)
    weights, bias = generate_probes(store.width)
    store.top_tokens(weights, bias, layer=0, rows=[], device="cpu")  # Imports what the scan needs.
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes, start = read_memory_bytes("VmRSS"), time.perf_counter()
    store.scan_scores(weights, bias, layer=0, quantiles=QUANTILE_LISTS[-1], k=K, device="cpu")
    return {
        "work": f"quantiles {QUANTILE_LISTS[-1]} and top {K}",
        "tokens": len(store) * ROW_TOKENS,
        "width": store.width,
        "seconds": time.perf_counter() - start,
        "peak MB": (read_memory_bytes("VmHWM") - initial_bytes) // 10**6,
        "all scores MB": len(store) * ROW_TOKENS * PROBE_COUNT * 4 // 10**6,
    }


def main() -> None:
    results = []
    for part_tokens in (65_536, 4096):
        with tempfile.TemporaryDirectory() as directory:
            results += measure_speed(build_store(directory, 1_000_000, 576, part_tokens), part_tokens)
    for token_count in (1_000_000, 10_000_000):
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, context) as pool:
            results.append(
                pool.submit(measure_memory, build_store(directory, token_count, 64, 65_536).location).result()
            )
    report_results("store_scans", results)


if __name__ == "__main__":
    main()
