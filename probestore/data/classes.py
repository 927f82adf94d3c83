"""Normalizes labels, so that different spellings of a class are equal."""

import re
import unicodedata
from collections.abc import Iterable

from probestore.data.prompts import is_empty


def format_class_name(label: object) -> str | None:
    """One spelling for 1, "1" and 1.0, and for "Positive" and "positive ". An empty label has none."""
    if is_empty(label):
        return None
    name = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    return integer_match[1] if (integer_match := re.fullmatch(r"(-?\d+)\.0+", name)) else name


def normalize_label(label: object) -> str | None:
    """The comparison key of a label: "small_talk", "small-talk" and "small talk." are equal too."""
    name = format_class_name(label)
    return name and re.sub(r"(?<=\w)[ _-]+(?=[^\W\d])", " ", re.sub(r"(?<=\w)\.$", "", name))


def find_distinct_classes(labels: Iterable[object]) -> tuple[str, ...]:
    """The classes among `labels`, sorted."""
    names = sorted({name for label in labels if (name := format_class_name(label))}, reverse=True)
    return tuple(sorted({normalize_label(name): name for name in names}.values()))
