"""One task of a sweep. It reads the store itself, and returns a table row for each target."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from probestore.calibration.sequences import TestSequence
from probestore.data.prompts import find_common_prefix
from probestore.kernels.arrays import as_array
from probestore.layers import Layer
from probestore.models.devices import resolve_device
from probestore.probes.array_ops import get_array_module
from probestore.sweeps import methods, text_methods
from probestore.sweeps.datasets import SplitIndices, SweepDataset
from probestore.sweeps.methods import FitInputs, LogitsByC
from probestore.sweeps.metrics import TrialEvaluator
from probestore.sweeps.scoring import score_logits
from probestore.training.folds import can_fit
from probestore.training.guarantee_spec import GuaranteeSpec, Scores
from probestore.training.splits import HeldOutRows, IndexArray, Mask

_ACTIVATION_METHODS = {
    "linear": methods.fit_linear,
    "mean difference": methods.fit_centroids,
    "mlp": methods.fit_networks,
    "shuffled labels": methods.fit_shuffled_labels,
}
_LABEL_METHODS = {"random": methods.predict_random, "majority": methods.predict_majority}
# The MLP and fine-tuned models are slow to fit and have no C to select, so they use only the first fold.
_CROSS_VALIDATED_METHODS = {"linear", "mean difference", "shuffled labels", "bag of words", "random", "majority"}


@dataclass(frozen=True)
class TrialConfig:
    """`input` is "last", "mean", "relative" (`position` from 0 to 1 of a row's suffix) or "from end" (1 is last).

    A `method` that is not built in names a text classifier to fine-tune.
    """

    sweep: str
    method: str = "linear"
    layer: Layer | None = None
    input: str | None = "last"
    position: float | None = None
    train_size: int | None = None
    targets: tuple[float, ...] = (0.9,)


@dataclass(frozen=True)
class Trial:
    """With `source_datasets`, the probe is fitted and calibrated on them, and only tested on `dataset`."""

    config: TrialConfig
    dataset: SweepDataset
    seed_count: int
    c_values: tuple[float, ...]
    source_datasets: tuple[SweepDataset, ...] = ()
    confidence: float = 0.9

    def run(self, device: str) -> list[dict[str, Any]]:
        """The first seed's folds select C and plan the tests, as in a run. No rows, if some seed cannot be fitted."""
        config, dataset = self.config, self._concatenate_datasets()
        labels, splits = dataset.labels, [self._draw_split(seed) for seed in range(self.seed_count)]
        train_sets = [split.train_rows[: config.train_size] for split in splits]
        folds = [(train_rows[: config.train_size], held_out) for train_rows, held_out in splits[0].folds]
        folds = [(train_rows, held_out) for train_rows, held_out in folds if can_fit(labels, train_rows)]
        if config.method not in _CROSS_VALIDATED_METHODS:
            folds = folds[:1]
        if not folds or not all(can_fit(labels, train_rows) for train_rows in train_sets):
            return []
        fold_train_sets, held_out_sets = zip(*folds, strict=True)
        has_unparsed_class = bool((labels.targets[np.concatenate([*train_sets, *fold_train_sets])] < 0).any())
        targets = np.where(labels.targets < 0, len(labels.classes), labels.targets)
        class_count = len(labels.classes) + has_unparsed_class
        inputs = FitInputs(targets, class_count, fold_train_sets, self.c_values, dataset.is_balanced)
        fit_method = self._prepare_method(resolve_device(device))

        specs = [GuaranteeSpec(target, self.confidence, recall=dataset.certifies_recall) for target in config.targets]
        fold_logits = fit_method(inputs)
        c_values, calibration_row_count = list(fold_logits), len(splits[0].calibration.representatives)
        scores, outcomes = _score_held_out_rows(dataset, fold_logits, held_out_sets, specs[0])
        best_indices = [spec.select_candidate(scores, outcomes, calibration_row_count)[0] for spec in specs]
        best_c_values = sorted({c_value for index in best_indices if (c_value := c_values[index])})
        logits_by_c = fit_method(replace(inputs, train_sets=train_sets, c_values=best_c_values))

        return [
            {
                "data": dataset.name,
                "model": dataset.store.model.name,
                "sweep": config.sweep,
                "method": config.method,
                "layer": config.layer,
                "input": config.input,
                "position": config.position,
                "target": spec.target,
                "C": c_values[index],
                "seeds": self.seed_count,
                "in_guarantee": not self.source_datasets,
                "train_rows": round(np.mean(list(map(len, train_sets)))),
                "judged_rows": len(splits[0].test_rows),
                **TrialEvaluator(dataset, splits, logits_by_c[c_values[index]]).compute_metrics(
                    spec, _plan_sequences(spec, as_array(scores[index]), outcomes[index], splits)
                ),
            }
            for spec, index in zip(specs, best_indices, strict=True)
        ]

    def _concatenate_datasets(self) -> SweepDataset:
        if not self.source_datasets:
            return self.dataset
        tables = [dataset.table for dataset in (self.dataset, *self.source_datasets)]
        columns = [name for name in tables[0].column_names if all(name in table.column_names for table in tables)]
        return replace(self.dataset, table=pa.concat_tables(table.select(columns) for table in tables))

    def _draw_split(self, seed: int) -> SplitIndices:
        """Indices into the concatenated datasets."""
        target_split = self.dataset.draw_split(seed)
        if not self.source_datasets:
            return target_split
        offsets = np.cumsum([len(dataset.table) for dataset in (self.dataset, *self.source_datasets)])
        source_splits = [source.draw_split(seed) for source in self.source_datasets]

        def concatenate_indices(parts: Iterable[IndexArray]) -> IndexArray:
            return np.concatenate([part + offset for part, offset in zip(parts, offsets, strict=False)])

        folds = [
            (
                concatenate_indices(rows for rows, _ in source_folds),
                concatenate_indices(rows for _, rows in source_folds),
            )
            for source_folds in zip(*(split.folds for split in source_splits), strict=False)
        ]
        calibration = HeldOutRows(
            concatenate_indices(split.calibration.rows for split in source_splits),
            np.concatenate([split.calibration.is_representative for split in source_splits]),
        )
        train_rows = concatenate_indices(split.train_rows for split in source_splits)
        return SplitIndices(train_rows, folds, calibration, target_split.test_rows)

    def _prepare_method(self, device: torch.device) -> Callable[[FitInputs], LogitsByC]:
        """Read the method's inputs once, for the folds and the final fits."""
        method, dataset = self.config.method, self.dataset
        if method in _ACTIVATION_METHODS:
            states = torch.cat([_read_states(source, self.config) for source in (dataset, *self.source_datasets)])
            return partial(_ACTIVATION_METHODS[method], states=states.to(device))
        if method in _LABEL_METHODS:
            return _LABEL_METHODS[method]
        if method == "direct answer":
            return partial(
                methods.predict_direct_answer, answers=dataset["direct_label"], logprobs=dataset["direct_score"]
            )
        texts = get_prompt_suffixes(dataset.store.records["prompt"].take(dataset["row"]).to_pylist())
        if method == "bag of words":
            return partial(text_methods.fit_bag_of_words, texts=texts)
        return partial(text_methods.fit_text_classifier, texts=texts, model_name=method, device=device)


def get_prompt_suffixes(prompts: list[str]) -> list[str]:
    """`prompts` without their common prefix and their common ending."""
    prefix_length = len(find_common_prefix(prompts))
    ending_length = len(find_common_prefix([prompt[prefix_length:][::-1] for prompt in prompts]))
    return [prompt[prefix_length : len(prompt) - ending_length] for prompt in prompts]


def _score_held_out_rows(
    dataset: SweepDataset, fold_logits: LogitsByC, held_out_sets: Sequence[IndexArray], spec: GuaranteeSpec
) -> tuple[Scores, Mask]:
    """The out-of-fold scores and outcomes, as [C values, rows]."""
    batches = [
        logits[rows]
        for logits_by_fold in fold_logits.values()
        for logits, rows in zip(logits_by_fold, held_out_sets, strict=True)
    ]
    predictions, scores = score_logits(batches, len(dataset.classes), dataset.alarm_class)
    predicted = np.concatenate(predictions).reshape(len(fold_logits), -1)
    score_matrix = get_array_module(scores[0]).concatenate(scores).reshape(predicted.shape)
    return score_matrix, spec.compute_outcomes(dataset.labels, np.concatenate(held_out_sets), predicted)


def _plan_sequences(
    spec: GuaranteeSpec, scores: np.ndarray, outcomes: Mask, splits: Sequence[SplitIndices]
) -> list[TestSequence | None]:
    """Each seed's test sequence. Seeds have equally many calibration prompts, so only repeats make theirs differ."""
    if not np.isfinite(scores).any():
        return [None] * len(splits)
    samples = {split.calibration.has_repeats: split.calibration for split in splits}
    sequences = {has_repeats: spec.plan_tests(scores, outcomes, sample) for has_repeats, sample in samples.items()}
    return [sequences[split.calibration.has_repeats] for split in splits]


def _read_states(dataset: SweepDataset, config: TrialConfig) -> torch.Tensor:
    store, rows = dataset.store, dataset["row"]
    assert config.layer is not None
    if config.position is None:
        return store.mean(config.layer, rows) if config.input == "mean" else store.last(config.layer, rows)
    last_positions = store.lengths(rows, own=True) - 1
    if config.input == "relative":
        positions = np.rint(config.position * last_positions)
    else:  # A row with too few tokens gives its first.
        positions = (last_positions + 1 - config.position).clip(min=0)
    return store.at(positions.astype(np.int64), config.layer, rows, own=True)
