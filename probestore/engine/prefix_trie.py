"""A token-level trie of prompts, laid out flat so that each distinct token appears once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from probestore.models.tokenizer import TokenIds

NO_PREFIX: TokenIds = np.empty(0, dtype=np.int32)


def common_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differ = first[:length] != second[:length]
    return int(differ.argmax()) if differ.any() else length


class TrieSequence(NamedTuple):
    """One row. Its suffix, the tokens that no earlier row holds, starts at `suffix_offset` in the trie's tokens."""

    row: int
    ids: TokenIds
    shared_spans: list[tuple[int, int]]  # (offset, length)
    shared_length: int
    suffix_offset: int

    @property
    def suffix_length(self) -> int:
        return len(self.ids) - self.shared_length


class PrefixTrie:
    """`token_ids` holds the used part of `prefix`, then each sequence's suffix, in depth-first order.

    Every row owns its last token, even a duplicate row, so the step that computes it can also start its generation.
    Rows longer than `max_shared_length` share nothing and come last.
    """

    def __init__(
        self, rows: Sequence[TokenIds], prefix: TokenIds = NO_PREFIX, max_shared_length: float = np.inf
    ) -> None:
        matched = [common_length(ids[:-1], prefix) if len(ids) <= max_shared_length else -1 for ids in rows]
        self.prefix_length = max([0, *matched])
        self.sequences: list[TrieSequence] = []
        previous, size = prefix[: self.prefix_length], self.prefix_length
        spans, pieces = [(0, size)], [previous]
        for row in sorted(range(len(rows)), key=lambda row: (-matched[row], rows[row].tobytes())):
            ids = rows[row]
            shared_length = common_length(ids[:-1], previous) if matched[row] >= 0 else 0
            sequence = TrieSequence(row, ids, _truncate_spans(spans, shared_length), shared_length, size)
            self.sequences.append(sequence)
            pieces.append(ids[shared_length:])
            previous, spans = ids, [*sequence.shared_spans, (size, sequence.suffix_length)]
            size += sequence.suffix_length
        self.token_ids: TokenIds = np.concatenate(pieces)

    def get_spans(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """(start, length) pairs into `token_ids`, and the offsets at which each row's pairs begin, in row order."""
        by_row = sorted(self.sequences, key=lambda sequence: sequence.row)
        paths = [[*sequence.shared_spans, (sequence.suffix_offset, sequence.suffix_length)] for sequence in by_row]
        pairs = np.array([span for path in paths for span in path], dtype=np.int64).reshape(-1, 2)
        return pairs, np.cumsum([0, *map(len, paths)])


def _truncate_spans(spans: list[tuple[int, int]], token_count: int) -> list[tuple[int, int]]:
    truncated = []
    for offset, length in spans:
        if token_count <= 0:
            break
        truncated.append((offset, min(length, token_count)))
        token_count -= length
    return truncated
