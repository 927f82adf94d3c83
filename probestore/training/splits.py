"""Assigns rows to the train, select, calibrate and test splits."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probestore.calibration.splits import SPLIT_FRACTIONS, assign_splits, one_per_group
from probestore.data.cells import read_column
from probestore.data.classes import normalize_label
from probestore.data.columns import require_column
from probestore.data.prompts import is_empty
from probestore.errors import InvalidInputError

Mask = NDArray[np.bool_]
IndexArray = NDArray[np.int64]
_SPLIT_ALIASES = {name: name for name in SPLIT_FRACTIONS} | {"training": "train", "calibration": "calibrate"}
_SPLIT_ALIASES |= dict.fromkeys(["validation", "valid", "val", "dev"], "validation")


@dataclass(frozen=True)
class HeldOutRows:
    """A uniform sample of requests, in which `is_representative` marks one random row of each held-out prompt.

    With a group column, it has only the representatives: one row of each group.
    """

    rows: IndexArray
    is_representative: Mask

    @staticmethod
    def from_masks(row_mask: Mask, is_representative: Mask) -> HeldOutRows:
        return HeldOutRows(np.flatnonzero(row_mask), is_representative[row_mask])

    @property
    def representatives(self) -> IndexArray:
        return self.rows[self.is_representative]

    @property
    def has_repeats(self) -> bool:
        return not self.is_representative.all()


@dataclass(frozen=True)
class Partition:
    """Disjoint sets of rows for each purpose."""

    train_mask: Mask
    select_mask: Mask
    calibration: HeldOutRows
    test: HeldOutRows


@dataclass(frozen=True)
class Splits:
    """`prompts` and `groups` are hashes, one for each row, and `names` is the split of each row's group.

    `request_names` is a second split, by prompt and occurrence, which equals `names` at a prompt's first occurrence.
    It is None with a group column, because requests are then not independent.
    """

    prompts: IndexArray
    groups: IndexArray
    names: NDArray[np.str_]
    seed: int
    request_names: NDArray[np.str_] | None = None

    @staticmethod
    def from_rows(
        rows: pa.Table, prompts: IndexArray, seed: int, group: str | None = None, column: str | None = None
    ) -> Splits:
        groups = (
            prompts
            if group is None
            else _merge_linked_groups(_hash_texts(_read_normalized_column(rows, group)), prompts)
        )
        names = assign_splits(groups, seed)
        request_names, request_hashes = names.copy(), hash_requests(prompts)
        is_repeat = request_hashes != prompts
        request_names[is_repeat] = assign_splits(request_hashes[is_repeat], seed)
        if column is not None:
            values = _read_normalized_column(rows, column)
            names, request_names = (
                _resolve_split_names(values, names, column),
                _resolve_split_names(values, request_names, column),
            )
            _validate_group_splits(groups, names)
        return Splits(prompts, groups, names, seed, request_names if group is None else None)

    def partition_rows(self, row_mask: Mask) -> Partition:
        """Divide the masked rows for a run. A row is fitted only if both of its splits are train or select."""
        is_representative, names, _ = self._assign_requests(row_mask)
        is_fitted = row_mask & np.isin(names, ["train", "select"])
        is_sampled = is_representative if self.request_names is None else row_mask
        calibration, test = (
            HeldOutRows.from_masks(is_sampled & (names == name), is_representative) for name in ("calibrate", "test")
        )
        return Partition(is_fitted & self.get_mask("train"), is_fitted & self.get_mask("select"), calibration, test)

    def sample_unused_rows(self, row_mask: Mask, is_unseen: Mask, *split_names: str) -> HeldOutRows:
        """Sample the named splits for an existing guard. `is_unseen` is false for the groups that it was made from.

        A used prompt loses its representative, but its repeats are traffic that the guarantee covers. In each split,
        repeats are kept at the rate at which representatives are, so that frequent prompts keep their weight. On the
        rows of the guard's own run that rate is 0 or 1, and the sample is the run's.
        """
        is_representative, names, hashes = self._assign_requests(row_mask)
        is_sampled = is_representative & is_unseen
        if self.request_names is not None and is_representative.any():
            for name in split_names:
                in_split = names == name
                reference_mask = (
                    is_representative & in_split if (is_representative & in_split).any() else is_representative
                )
                is_kept = hashes % 2**20 < is_unseen[reference_mask].mean() * 2**20
                is_sampled |= row_mask & ~is_representative & in_split & is_kept
        return HeldOutRows.from_masks(is_sampled & np.isin(names, split_names), is_representative)

    def _assign_requests(self, row_mask: Mask) -> tuple[Mask, NDArray[np.str_], IndexArray]:
        """The representatives among the masked rows, and each row's request split and request hash.

        A representative is in its prompt's split. In exchange, the prompt's first masked row takes its request hash.
        """
        representatives, order = self.sample_one_per_group(row_mask), np.arange(len(self.names))
        is_representative = np.isin(order, representatives)
        if self.request_names is None:
            return is_representative, self.names, self.groups
        rows = np.flatnonzero(row_mask)
        prompts, first_indices = np.unique(self.prompts[rows], return_index=True)
        first_rows = rows[first_indices][np.searchsorted(prompts, self.prompts[representatives])]
        order[first_rows] = representatives
        names = np.where(is_representative, self.names, self.request_names[order])
        return is_representative, names, hash_requests(self.prompts)[order]

    @cached_property
    def _has_repeated_groups(self) -> bool:
        return len(np.unique(self.groups)) < len(self.groups)

    def get_mask(self, *names: str) -> Mask:
        return np.isin(self.names, names)

    def sample_one_per_group(self, mask: Mask) -> IndexArray:
        """One random row of each group among the masked rows."""
        rows = np.flatnonzero(mask)
        if not self._has_repeated_groups:
            return rows
        return rows[one_per_group(self.groups[rows], self.seed)]

    def get_row_hashes(self, mask: Mask) -> IndexArray:
        return np.union1d(self.prompts[mask], self.groups[mask])

    def find_overlapping_rows(self, row_hashes: IndexArray) -> Mask:
        """The rows of every group that has a prompt hash or a group hash among `row_hashes`."""
        return np.isin(self.groups, self.groups[np.isin(self.prompts, row_hashes) | np.isin(self.groups, row_hashes)])


def hash_requests(prompts: IndexArray) -> IndexArray:
    """A hash of each row's prompt and occurrence number. A first occurrence has its prompt's hash."""
    order = np.argsort(prompts, kind="stable")
    occurrences = np.arange(len(order)) - np.searchsorted(prompts[order], prompts[order])
    repeat_rows, hashes = order[occurrences > 0], prompts.astype(np.int64)
    pairs = zip(prompts[repeat_rows].tolist(), occurrences[occurrences > 0].tolist(), strict=True)
    hashes[repeat_rows] = _hash_texts(f"request {prompt} {occurrence}" for prompt, occurrence in pairs)
    return hashes


def _read_normalized_column(rows: pa.Table, name: str) -> list[str]:
    values = read_column(rows, require_column(rows.column_names, name))
    for row, value in enumerate(values):
        if is_empty(value):
            raise InvalidInputError(f"row {row} (counting from 0) has nothing in {name!r}")
    return [str(normalize_label(value)) for value in values]


def _hash_texts(texts: Iterable[str]) -> IndexArray:
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<i8")


def _merge_linked_groups(groups: IndexArray, prompts: IndexArray) -> IndexArray:
    """Groups with a common prompt take the hash of the first, so that no prompt is in two splits."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nodes = np.unique(np.concatenate([groups, prompts]), return_inverse=True)[1].reshape(2, -1)
    adjacency = coo_array((np.ones(len(groups), bool), tuple(nodes)), shape=(nodes.max() + 1,) * 2)
    component = connected_components(adjacency, directed=False)[1][nodes[0]]
    _, first_indices, inverse_indices = np.unique(component, return_index=True, return_inverse=True)
    return groups[first_indices][inverse_indices]


def _resolve_split_names(values: list[str], hashed_names: NDArray[np.str_], column: str) -> NDArray[np.str_]:
    """Validation rows are divided between select and calibrate. A split that the column lacks is taken from train."""
    if unknown_names := set(values) - _SPLIT_ALIASES.keys():
        raise InvalidInputError(
            f"column {column!r} has the value {min(unknown_names)!r}: use train, select, calibrate, validation or test"
        )
    provided_names = np.array([_SPLIT_ALIASES[value] for value in values])
    provided_names = np.where(
        provided_names == "validation",
        np.where(np.isin(hashed_names, ["select", "test"]), "select", "calibrate"),
        provided_names,
    )
    return np.where((provided_names == "train") & ~np.isin(hashed_names, provided_names), hashed_names, provided_names)


def _validate_group_splits(groups: IndexArray, names: NDArray[np.str_]) -> None:
    _, first_indices, inverse_indices = np.unique(groups, return_index=True, return_inverse=True)
    if len(conflicting_rows := np.flatnonzero(names != names[first_indices][inverse_indices])):
        row = conflicting_rows[0]
        raise InvalidInputError(
            f"rows {first_indices[inverse_indices[row]]} and {row} (counting from 0) have the same prompt or group, "
            "but different values in the split column, so one would leak into the other's split"
        )
