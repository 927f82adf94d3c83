"""5 seeds x 4 values of C with fit_probes and with scikit-learn: the time taken, and how near the optimum each gets."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from benchmarks.common import RESULTS_DIRECTORY, measure_min_seconds, report_results
from probestore.data import read_rows
from probestore.engine import Engine
from probestore.probes import LinearProbe, fit_probes
from testing.logistic_reference import compute_objective, fit_scikit_learn_path, generate_synthetic_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
C_VALUES = (0.001, 0.01, 0.1, 1.0)
SEED_COUNT = 5


def load_real_rows(data: Path) -> tuple[torch.Tensor, NDArray]:
    """Layer 22 at the last token of 1,500 reviews. The activations are kept for the next run."""
    table, cache_path = read_rows(data, 1500), RESULTS_DIRECTORY / f"fitting-{data.stem}.pt"
    if not cache_path.exists():
        engine = Engine(MODEL)
        prompts = [
            f"Is this review positive or negative?\nReview: {text}\nAnswer:" for text in table["text"].to_pylist()
        ]
        RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.save(
            engine.harvest(engine.prompt_tokenizer.encode(prompts, 0), layers=22, tokens="last").last[0].clone(),
            cache_path,
        )
    return torch.load(cache_path), np.array(table["label"].to_pylist())


def sample_masks(rows: int) -> list[NDArray]:
    return list(np.random.default_rng(0).random((SEED_COUNT, rows)) < 0.8)


def fit_with_scikit_learn(
    x: NDArray, y: NDArray, masks: list, workers: int, threads: int, c_values: tuple
) -> list[LinearProbe]:
    with threadpool_limits(threads), ThreadPoolExecutor(workers) as pool:
        paths = pool.map(lambda mask: fit_scikit_learn_path(x[mask], y[mask], c_values, warm_start=True), masks)
        return [probe for path in paths for probe in path]


def measure_speed(name: str, x: torch.Tensor, y: NDArray, repeats: int) -> dict[str, Any]:
    """scikit-learn gets float32, its default tolerance, warm starts, and the threading that wins a short trial."""
    masks, float_features, core_count = sample_masks(len(x)), x.float().numpy(), torch.get_num_threads()
    settings = {(1, 1), (1, core_count), (core_count, 1)}

    def time_setting(setting: tuple) -> float:
        return measure_min_seconds(
            partial(fit_with_scikit_learn, float_features, y, masks[:2], *setting, C_VALUES[:2]), repeats, warm_up=False
        )

    best_setting = min(settings, key=time_setting)
    actual_probes, reference_probes = [], []
    actual_seconds = measure_min_seconds(lambda: actual_probes.append(fit_probes(x, y, C_VALUES, masks)), repeats)
    reference_seconds = measure_min_seconds(
        lambda: reference_probes.append(fit_with_scikit_learn(float_features, y, masks, *best_setting, C_VALUES)),
        repeats,
        warm_up=False,
    )
    first = float_features[masks[0]].astype(np.float64), y[masks[0]]
    gaps = [
        compute_objective(actual, *first, C) / compute_objective(reference, *first, C) - 1
        for actual, reference, C in zip(actual_probes[0], reference_probes[0], C_VALUES, strict=False)
    ]
    return {
        "work": f"{name}, {len(x)} x {x.shape[1]}",
        "fit_probes s": actual_seconds,
        "scikit-learn s": reference_seconds,
        "ratio": reference_seconds / actual_seconds,
        "its workers, threads": best_setting,
        "objective above its": max(gaps),
    }


def measure_optimality_gap(name: str, x: torch.Tensor, y: NDArray) -> dict[str, Any]:
    """Against scikit-learn in float64, at a tolerance of 1e-10."""
    masks, c_values, gaps = sample_masks(len(x))[:2], (*C_VALUES, 100.0), []
    actual_probes = iter(fit_probes(x, y, c_values, masks))
    for mask in masks:
        rows = x.double().numpy()[mask], y[mask]
        exact = fit_scikit_learn_path(*rows, c_values, solver="newton-cg", tol=1e-10)
        gaps += [
            compute_objective(next(actual_probes), *rows, C) / compute_objective(reference, *rows, C) - 1
            for reference, C in zip(exact, c_values, strict=True)
        ]
    return {"rows": f"{name}, {len(x)} x {x.shape[1]}", "objective above the optimum": max(gaps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/sentiment-sst2.jsonl"), help="text and label")
    parser.add_argument("--parts", nargs="+", choices=(parts := ["optimum", "small", "large"]), default=parts)
    args = parser.parse_args()
    if "optimum" in args.parts:
        constant, labels = generate_synthetic_rows(1000, 256)
        constant[:, ::4] = 7.0
        cases = {
            "real": load_real_rows(args.data),
            "separable": generate_synthetic_rows(1000, 64, noise=0),
            "constant channels": (constant, labels),
            "more channels than rows": generate_synthetic_rows(200, 2048),
            "six classes": generate_synthetic_rows(1000, 256, class_count=6),
        }
        report_results("fitting-optimum", [measure_optimality_gap(name, *rows) for name, rows in cases.items()])
    if "small" in args.parts:
        report_results("fitting-small", [measure_speed("real", *load_real_rows(args.data), repeats=5)])
    if "large" in args.parts:
        report_results("fitting-large", [measure_speed("synthetic", *generate_synthetic_rows(20_000, 4096), repeats=1)])


if __name__ == "__main__":
    main()
