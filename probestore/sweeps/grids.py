"""The trials of each sweep."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probestore.data.columns import format_suggestion
from probestore.errors import InvalidInputError
from probestore.layers import Layer, resolve_layer
from probestore.sweeps.datasets import SweepDataset
from probestore.sweeps.trials import Trial, TrialConfig
from probestore.training.selection import C_GRID

SWEEPS = (
    "layer",
    "position",
    "layer-position",
    "train-size",
    "target",
    "probe",
    "baselines",
    "correctness",
    "transfer",
)
_OFFSETS_FROM_END = (1, 2, 3, 4, 6, 8, 12, 16)
_TARGETS = (0.6, 0.7, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99)
_HEAT_MAP_LAYER_COUNT = 8
# The paper probes layer 18 of 32.
_DEFAULT_DEPTH_FRACTION = 0.6


def plan_trials(
    datasets: Sequence[SweepDataset],
    sweep_names: Sequence[str],
    *,
    layer: int | str | None = None,
    target: float = 0.9,
    confidence: float = 0.9,
    seed_count: int = 5,
    c_values: Sequence[float] = C_GRID,
    text_models: Sequence[str] = (),
) -> list[Trial]:
    """`layer` and `target` apply wherever they are not swept. `layer` defaults to the guard's, or 60% of the depth."""
    trials, c_grid = [], tuple(map(float, c_values))
    for dataset in datasets:
        default_layer = _resolve_default_layer(dataset, layer)
        for sweep_name in sweep_names:
            base = TrialConfig(sweep_name, layer=default_layer, targets=(float(target),))
            configs = _build_configs(base, dataset, text_models)
            trial_dataset = _label_correctness(dataset) if sweep_name == "correctness" else dataset
            for seed in range(seed_count):  # The dataset caches its splits, and takes them to the workers.
                trial_dataset.draw_split(seed)
            sources = _find_transfer_sources(dataset, datasets) if sweep_name == "transfer" else ()
            trials += [
                Trial(config, trial_dataset, int(seed_count), c_grid, sources, float(confidence)) for config in configs
            ]
    return trials


def _build_configs(base: TrialConfig, dataset: SweepDataset, text_models: Sequence[str]) -> list[TrialConfig]:
    store = dataset.store
    has_all_tokens = store.settings.tokens == "all"
    match base.sweep:
        case "position" | "layer-position" if not has_all_tokens:
            raise InvalidInputError(f"a {base.sweep} sweep needs every token, and {store.location} holds only the last")
        case "layer":
            return [replace(base, layer=layer) for layer in store.layers]
        case "position":
            relative_configs = [replace(base, input="relative", position=step / 10) for step in range(11)]
            return relative_configs + [replace(base, input="from end", position=offset) for offset in _OFFSETS_FROM_END]
        case "layer-position":
            layer_indices = np.unique(np.linspace(0, len(store.layers) - 1, _HEAT_MAP_LAYER_COUNT).round().astype(int))
            return [
                replace(base, layer=store.layers[index], input="relative", position=step / 5)
                for index in layer_indices
                for step in range(6)
            ]
        case "train-size":
            max_size = len(dataset.draw_split(0).train_rows)
            sizes = [factor * 10**power for power in range(1, 9) for factor in (1, 2, 5)]
            return [*(replace(base, train_size=size) for size in sizes if 20 <= size < 0.9 * max_size), base]
        case "target":
            return [replace(base, targets=_TARGETS)]
        case "probe":
            probe_configs = [replace(base, method=method) for method in ("linear", "mean difference", "mlp")]
            return probe_configs + [replace(base, input="mean")] * has_all_tokens
        case "baselines":
            methods = ["random", "majority", "bag of words", *["direct answer"] * ("direct_label" in dataset)]
            methods += map(os.fspath, text_models)
            baseline_configs = [replace(base, method=method, layer=None, input=None) for method in methods]
            return [base, replace(base, method="shuffled labels"), *baseline_configs]
        case "correctness":
            return [base, replace(base, method="majority", layer=None, input=None)]
        case "transfer":
            return [base]
    raise InvalidInputError(f"there is no sweep over {base.sweep!r} ({format_suggestion(base.sweep, SWEEPS)})")


def _resolve_default_layer(dataset: SweepDataset, layer: int | str | None) -> Layer:
    layer_count = dataset.store.model.layer_count
    if layer is not None:
        return resolve_layer(layer, layer_count)
    if dataset.guard_layer is not None:
        return dataset.guard_layer
    depth = _DEFAULT_DEPTH_FRACTION * layer_count
    return min(dataset.store.layers, key=lambda stored: abs((-1 if stored == "embed" else stored) - depth))


def _label_correctness(dataset: SweepDataset) -> SweepDataset:
    """Replace each label by whether it equals the gold answer."""
    if "gold" not in dataset:
        raise InvalidInputError(f"a correctness sweep needs a run with gold answers, and {dataset.name} has none")
    dataset = dataset.filter_rows(dataset["gold"] >= 0)
    return replace(
        dataset,
        table=dataset.table.drop_columns(["label", "gold"]),
        classes=("wrong", "right"),
        positive_class=1,
        is_balanced=False,
        alarm_class=None,
        certifies_recall=False,
    ).append_columns(label=(dataset["label"] == dataset["gold"]).astype(np.int64))


def _find_transfer_sources(dataset: SweepDataset, datasets: Sequence[SweepDataset]) -> tuple[SweepDataset, ...]:
    sources = tuple(
        source
        for source in datasets
        if source is not dataset
        and (source.store.settings.weights_hash, source.classes)
        == (dataset.store.settings.weights_hash, dataset.classes)
    )
    if not sources:
        raise InvalidInputError(
            f"a transfer sweep needs another store with the model and the classes of {dataset.name}"
        )
    return sources
