"""Reads a stream of row groups at other boundaries, with push-back and one replay."""

import itertools
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import IO

from probestore.data.row_groups import RowGroup
from probestore.errors import InvalidInputError

MAX_SPOOL_MEMORY_BYTES = 64 << 20


class RowCursor:
    """An error of the stream is raised only when its rows are requested, so that all earlier rows can be used."""

    def __init__(self, groups: Iterable[RowGroup]) -> None:
        self._groups = iter(groups)
        self._buffered_groups: deque[RowGroup] = deque()
        self._error: InvalidInputError | None = None
        self._spool: IO[bytes] | None = None

    def peek_group(self) -> RowGroup | None:
        """The next group, or None at the end of the stream or at its error."""
        if not self._buffered_groups and not self._error:
            try:
                self._buffered_groups.extend(itertools.islice(self._groups, 1))
            except InvalidInputError as error:
                self._error = error
        return self._buffered_groups[0] if self._buffered_groups else None

    @property
    def is_exhausted(self) -> bool:
        return self.peek_group() is None and self._error is None

    def take_rows(self, row_count: int | None = None) -> RowGroup | None:
        """The next `row_count` rows, or fewer at the end of the stream. By default, the rest of the next group."""
        pieces, remaining_count = [], row_count
        while remaining_count != 0 and (group := self.peek_group()):
            self._buffered_groups.popleft()
            remaining_count = remaining_count or group.row_count
            if remaining_count < group.row_count:
                self._buffered_groups.appendleft(_slice_group(group, remaining_count, group.row_count))
                group = _slice_group(group, 0, remaining_count)
            pieces.append(group)
            remaining_count -= group.row_count
        if remaining_count != 0 and self._error:
            raise self._error
        if not pieces:
            return None
        group = _concatenate_groups(pieces)
        if self._spool:
            pickle.dump(group, self._spool)
        return group

    def push_back(self, group: RowGroup) -> None:
        self._buffered_groups.appendleft(group)

    def start_recording(self) -> None:
        """Spool the rows that are taken from now on, for `rewind`. The source may be readable only once."""
        self._spool = SpooledTemporaryFile(MAX_SPOOL_MEMORY_BYTES)  # noqa: SIM115

    def rewind(self) -> None:
        assert self._spool
        groups = itertools.chain(_replay_spool(self._spool), list(self._buffered_groups), self._groups)
        self._groups, self._spool = _raise_at_end(groups, self._error), None
        self._buffered_groups.clear()
        self._error = None


def _replay_spool(spool: IO[bytes]) -> Iterator[RowGroup]:
    with spool:
        byte_count = spool.tell()
        spool.seek(0)
        while spool.tell() < byte_count:
            yield pickle.load(spool)


def _raise_at_end(groups: Iterator[RowGroup], error: InvalidInputError | None) -> Iterator[RowGroup]:
    yield from groups
    if error:
        raise error


def _slice_group(group: RowGroup, start: int, stop: int) -> RowGroup:
    chunks, chunk_start = [], 0
    for chunk in group.chunks:
        if chunk_start < stop and start < chunk_start + len(chunk):
            chunks.append(chunk.slice(max(start - chunk_start, 0), min(stop - chunk_start, len(chunk))))
        chunk_start += len(chunk)
    return replace(
        group,
        index=group.index + (start > 0),  # only the first rows of an input must have every aliased column
        first_row=group.first_row + start,
        row_count=stop - start,
        byte_count=sum(int(chunk.measure_rows().sum()) for chunk in chunks),
        chunks=tuple(chunks),
    )


def _concatenate_groups(groups: Sequence[RowGroup]) -> RowGroup:
    if len(groups) == 1:
        return groups[0]
    return replace(
        groups[-1],
        index=groups[0].index,
        first_row=groups[0].first_row,
        row_count=sum(group.row_count for group in groups),
        byte_count=sum(group.byte_count for group in groups),
        chunks=tuple(chunk for group in groups for chunk in group.chunks),
    )
