"""Refuses labels that are not classes."""

import json
from collections.abc import Sequence

import numpy as np

from probestore.data.prompts import is_empty
from probestore.errors import InvalidInputError
from probestore.recipes.labels import Mask

# Up to this many distinct numbers are classes, such as ratings in half steps.
_MAX_NUMERIC_CLASSES = 10


def validate_class_labels(labels: Sequence[object], origin: str) -> None:
    """Refuse per-token and continuous labels, of which each distinct value would become a class."""
    for row_index, label in enumerate(labels):
        if _is_collection(label):
            raise InvalidInputError(
                f"row {row_index} (counting from 0) has {repr(label)[:40]} in {origin}, but a label is one class for "
                "each row: per-token labels and other lists are not supported"
            )
    try:
        numbers = np.array([float(str(label)) for label in labels if not is_empty(label)])
    except ValueError:
        return
    distinct = np.unique(numbers)
    is_mostly_unique, is_fractional = 2 * len(distinct) > len(numbers), (distinct != distinct.round()).any()
    if len(distinct) > _MAX_NUMERIC_CLASSES and (is_fractional or is_mostly_unique):
        raise InvalidInputError(
            f"the values in {origin} are continuous ({len(distinct):,} distinct numbers from {distinct[0]:g} to "
            f"{distinct[-1]:g} in {len(numbers):,} rows), but a probe predicts classes: threshold or bin them"
        )


def find_nonempty_labels(labels: Sequence[object], column_name: str) -> Mask:
    is_labeled = np.array([not is_empty(label) for label in labels], bool)
    if not is_labeled.any():
        raise InvalidInputError(f"none of the {len(labels):,} rows has a label in column {column_name!r}")
    return is_labeled


def _is_collection(label: object) -> bool:
    """A CSV file holds a list as JSON text."""
    if isinstance(label, str) and label.startswith("["):
        try:
            label = json.loads(label)
        except ValueError:
            return False
    return bool(getattr(label, "ndim", 0)) or (isinstance(label, list | tuple | set | dict) and len(label) > 0)
