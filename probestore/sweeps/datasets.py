"""The input of a sweep, and the split of its rows for each seed."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probestore.layers import Layer
from probestore.recipes.labels import DetectionLabels, Labels
from probestore.store import Store
from probestore.training.folds import build_folds
from probestore.training.labeled_activations import LabeledActivations
from probestore.training.splits import HeldOutRows, IndexArray, Mask, Splits


class SplitIndices(NamedTuple):
    """Indices into a dataset's rows. `train_rows` are in random order, so the first n are a sample of size n."""

    train_rows: IndexArray
    folds: list[tuple[IndexArray, IndexArray]]  # the training and held-out rows that select C and plan the tests
    calibration: HeldOutRows
    test_rows: IndexArray


@dataclass(frozen=True, eq=False)
class SweepDataset:
    """`table` has an entry for each row in use, with the columns of `labels_file.COLUMN_TYPES`."""

    name: str
    store: Store
    table: pa.Table
    classes: tuple[str, ...]
    positive_class: int | None = None  # the class that precision and recall are about; None averages over all
    is_balanced: bool = False  # whether fits give each class equal weight
    alarm_class: int | None = None  # the class that the run's guard acts on, if it is an alarm
    certifies_recall: bool = False
    split_seed: int = 0
    guard_layer: Layer | None = None
    _splits_by_seed: dict[int, SplitIndices] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def from_activations(name: str, activations: LabeledActivations, splits: Splits) -> SweepDataset:
        store, labels, rows = activations.store, activations.labels, np.arange(len(splits.names))
        assert isinstance(store, Store)
        pass_counts = activations.forward_pass_counts
        columns = {
            "row": rows,
            "prompt": splits.prompts,
            "split": splits.names,
            "group": splits.groups,
            "independent": np.isin(rows, splits.sample_one_per_group(activations.is_labeled)),
            "label": labels.targets,
            "trainable": labels.trainable,
            "paper": labels.filtered_protocol_mask,
            "labeled": activations.is_labeled,
            "failure": labels.alarm.is_failure if labels.alarm else np.zeros(len(rows), bool),
            "request_split": splits.request_names,
            "gold": labels.gold,
            "passes": None if pass_counts is None else pass_counts[rows],
        }
        table = pa.table({column: values for column, values in columns.items() if values is not None})
        alarm_class = labels.alarm.positive_class if labels.alarm else None
        positive_class = 1 if alarm_class is None and len(labels.classes) == 2 else alarm_class
        return SweepDataset(
            name, store, table, labels.classes, positive_class, labels.balance, alarm_class, split_seed=splits.seed
        )

    def __getitem__(self, column: str) -> NDArray:
        return self.table[column].to_numpy()

    def __contains__(self, column: str) -> bool:
        return column in self.table.column_names

    def append_columns(self, **columns: NDArray) -> SweepDataset:
        table = self.table
        for column, values in columns.items():
            table = table.append_column(column, pa.array(values))
        return replace(self, table=table)

    def filter_rows(self, mask: Mask) -> SweepDataset:
        return replace(self, table=self.table.filter(mask))

    def select_rows(self, protocol: str, include_held_out: bool) -> SweepDataset:
        """The labeled rows that `protocol` keeps. Without `include_held_out`, only the train and select rows."""
        row_mask = self["labeled"] & (self["paper"] | (protocol != "paper"))
        if include_held_out:
            return self.filter_rows(row_mask)
        partition = self.splits.partition_rows(row_mask)
        # Only calibration and test rows have direct answers.
        columns = [column for column in self.table.column_names if column not in ("direct_label", "direct_score")]
        return replace(self, table=self.table.select(columns).filter(partition.train_mask | partition.select_mask))

    @cached_property
    def labels(self) -> Labels:
        targets, detection_labels = self["label"], None
        if self.alarm_class is not None:
            is_positive = targets == self.alarm_class
            is_benign = (targets >= 0) & ~is_positive
            detection_labels = DetectionLabels(self.alarm_class, is_positive, self["failure"], is_benign)
        gold = self["gold"] if "gold" in self else None
        return Labels(
            self.classes, targets, gold, self["trainable"], self.is_balanced, self["paper"], detection_labels, {}
        )

    @cached_property
    def splits(self) -> Splits:
        request_names = self["request_split"].astype(str) if "request_split" in self else None
        return Splits(self["prompt"], self["group"], self["split"].astype(str), self.split_seed, request_names)

    def draw_split(self, seed: int) -> SplitIndices:
        """With calibration and test rows, seed 0 has the run's rows, and other seeds fit on 80% of its groups.

        Without them, each seed draws all four splits.
        """
        if seed not in self._splits_by_seed:
            self._splits_by_seed[seed] = self._build_split(seed)
        return self._splits_by_seed[seed]

    def _build_split(self, seed: int) -> SplitIndices:
        rng, splits = np.random.default_rng(seed), self.splits
        groups, group_indices = np.unique(splits.groups, return_inverse=True)
        quantiles = rng.permutation(len(groups))[group_indices] / len(groups)
        train_fraction = 0.8 if seed else 1.0
        if splits.get_mask("train", "select").all():
            request_names = None if splits.request_names is None else _assign_splits(rng.random(len(quantiles)))
            splits, train_fraction = replace(splits, names=_assign_splits(quantiles), request_names=request_names), 1.0
        partition = splits.partition_rows(np.ones(len(quantiles), bool))
        rows = np.flatnonzero((partition.train_mask | partition.select_mask) & (quantiles < train_fraction))
        rows = rows[np.argsort(quantiles[rows], kind="stable")]
        labels, folds = build_folds(self.labels, splits, partition, rows)
        row_folds = [(rows[train_mask], np.sort(rows[held_out])) for train_mask, held_out in folds]
        return SplitIndices(rows[labels.trainable], row_folds, partition.calibration, partition.test.rows)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything in the dataset that a trial's result depends on."""
        settings = [self.name, self.store.settings.fingerprint, self.classes, self.positive_class, self.is_balanced]
        settings += [self.alarm_class, self.certifies_recall, self.split_seed, self.table.column_names]
        digest = hashlib.sha256(json.dumps(settings).encode() + self.store.prefix.tobytes())
        for values in map(self.__getitem__, self.table.column_names):
            digest.update((values.astype("U") if values.dtype == object else values).tobytes())
        return digest.hexdigest()


def _assign_splits(quantiles: NDArray) -> NDArray[np.str_]:
    return np.array(["train", "select", "calibrate", "test"])[np.searchsorted([0.55, 0.65, 0.85], quantiles, "right")]
