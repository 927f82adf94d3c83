"""Finds the classes among labels, and encodes labels as class indices."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from probestore.data.classes import find_distinct_classes, normalize_label
from probestore.data.prompts import is_empty
from probestore.errors import InvalidInputError
from probestore.recipes.label_validation import validate_class_labels
from probestore.recipes.labels import Indices

MAX_CLASSES = 1_000


def convert_to_strings(labels: Iterable[object]) -> list[str]:
    """Unlike the values, the strings are hashable and distinguish True from 1. An empty label is ""."""
    return ["" if is_empty(label) else str(label) for label in labels]


def find_classes(labels: Iterable[object], aliases: Mapping[str, str], origin: str) -> tuple[str, ...]:
    """The sorted classes among `labels`. `origin` names them in an error."""
    validate_class_labels(labels := list(labels), origin)
    alias_targets = {normalize_label(alias): name for alias, name in aliases.items()}
    texts = set(convert_to_strings(labels))
    classes = find_distinct_classes(alias_targets.get(normalize_label(text), text) for text in texts)
    if not 2 <= len(classes) <= MAX_CLASSES:
        preview = f" ({', '.join(repr(name[:40]) for name in classes[:3])})" if classes else ""
        raise InvalidInputError(
            f"a probe needs 2 to {MAX_CLASSES:,} classes, and there are {len(classes):,} in {origin}{preview}"
        )
    return classes


def encode_labels(labels: Iterable[object], classes: Sequence[str], aliases: Mapping[str, str]) -> Indices:
    """Each label's index in `classes`, or -1."""
    indices = {normalize_label(name): index for index, name in enumerate(classes)}
    indices |= {normalize_label(alias): indices.get(normalize_label(name), -1) for alias, name in aliases.items()}
    find_index = functools.cache(lambda text: indices.get(normalize_label(text), -1))
    return np.array([find_index(text) for text in convert_to_strings(labels)], np.int64)
