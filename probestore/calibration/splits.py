"""Assigns rows to the train, select, calibrate and test splits, by a seeded hash of each row's group."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probestore.errors import InvalidInputError

SPLIT_FRACTIONS = {"train": 0.40, "select": 0.15, "calibrate": 0.30, "test": 0.15}


def assign_splits(groups: Iterable[Any], seed: int = 0) -> NDArray[np.str_]:
    """Each row's split name. It depends only on the row's item in `groups` and on `seed`, so appending moves no row.

    Raises:
        InvalidInputError: A group is None or NaN.

    Example:
        is_train = assign_splits(user_ids, seed=0) == "train"
    """
    edges = np.cumsum(list(SPLIT_FRACTIONS.values()))[:-1]
    hashes = [_hash_to_unit_interval(f"split {seed} {name}") for name in _normalize_groups(groups)]
    return np.array(list(SPLIT_FRACTIONS))[np.searchsorted(edges, hashes, side="right")]


def one_per_group(groups: Iterable[Any], seed: int = 0) -> NDArray[np.int64]:
    """The ascending indices of one row of each of `groups`, drawn by `seed`. Other groups never affect a draw.

    Raises:
        InvalidInputError: A group is None or NaN.

    Example:
        independent_scores = scores[one_per_group(user_ids)]
    """
    rows_by_group: dict[str, list[int]] = {}
    for row, name in enumerate(_normalize_groups(groups)):
        rows_by_group.setdefault(name, []).append(row)
    sampled_rows = [
        rows[int(_hash_to_unit_interval(f"row {seed} {name}") * len(rows)) if len(rows) > 1 else 0]
        for name, rows in rows_by_group.items()
    ]
    return np.sort(np.array(sampled_rows, dtype=np.int64))


def _normalize_groups(groups: Any) -> Iterable[str]:
    """Groups as text, so that 7, 7.0 and "7" are one group whichever file format they came from."""
    for method_name in ("to_pylist", "tolist"):
        if hasattr(groups, method_name):
            groups = getattr(groups, method_name)()
    for row, group in enumerate(groups):
        if group is None or (isinstance(group, float) and group != group):
            raise InvalidInputError(f"row {row} has no group: groups[{row}] is {group}")
        yield str(int(group) if isinstance(group, float) and group.is_integer() else group)


def _hash_to_unit_interval(text: str) -> float:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
