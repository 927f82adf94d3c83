"""Cross-validation folds over the train and select rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from probestore.recipes.labels import DetectionLabels, Labels
from probestore.training.splits import IndexArray, Mask, Partition, Splits

# With fewer select rows, selection is dominated by noise, so each third of the training rows is held out in turn too.
_MIN_SELECT_ROW_COUNT = 2000
_MIN_UNPARSED_COUNT = 10


def build_folds(
    labels: Labels, splits: Splits, partition: Partition, rows: IndexArray
) -> tuple[Labels, list[tuple[Mask, IndexArray]]]:
    """The labels of `rows`, which are train and select rows, and among them each fold's training and held-out rows."""
    held_out_masks = [partition.select_mask]
    if len(splits.sample_one_per_group(partition.select_mask)) < _MIN_SELECT_ROW_COUNT:
        held_out_masks += [partition.train_mask & (splits.groups % 3 == remainder) for remainder in range(3)]
    labels = _include_unparsed_rows(_take_rows(labels, rows))
    folds = [
        (labels.trainable & ~mask[rows], np.flatnonzero(np.isin(rows, splits.sample_one_per_group(mask))))
        for mask in held_out_masks
    ]
    return labels, [
        (train_mask, held_out) for train_mask, held_out in folds if len(held_out) and can_fit(labels, train_mask)
    ]


def can_fit(labels: Labels, rows: Mask | IndexArray) -> bool:
    """Whether `rows` have two classes or more, including an alarm's positive class."""
    targets = labels.targets[rows]
    class_indices = np.unique(targets[targets >= 0])
    return len(class_indices) >= 2 and (labels.alarm is None or labels.alarm.positive_class in class_indices)


def _include_unparsed_rows(labels: Labels) -> Labels:
    """An early exit is wrong on an unparsed completion, so where those are common the probe learns them as a class."""
    is_unparsed = labels.targets < 0
    if labels.alarm is None and is_unparsed.sum() >= max(_MIN_UNPARSED_COUNT, 0.02 * len(is_unparsed)):
        return replace(labels, trainable=labels.trainable | is_unparsed)
    return labels


def _take_rows[RowLabels: (Labels, DetectionLabels)](labels: RowLabels, rows: IndexArray) -> RowLabels:
    fields = vars(labels).items()
    changes: dict[str, Any] = {name: value[rows] for name, value in fields if isinstance(value, np.ndarray)}
    changes |= {name: _take_rows(value, rows) for name, value in fields if isinstance(value, DetectionLabels)}
    return replace(labels, **changes)
