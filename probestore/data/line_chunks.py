"""Formats with one row on each line, split into rows without decoding or parsing them."""

import codecs
import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probestore.data.chunks import CHUNK_BYTES, Chunk, batch_by_size
from probestore.data.lines import (
    MAX_ROW_CHARACTERS,
    Line,
    build_encoding_error,
    build_length_error,
    read_numbered_lines,
)
from probestore.data.options import ReadOptions
from probestore.data.tables import NESTING_ERROR, build_table_from_records, convert_to_record
from probestore.errors import InvalidInputError

_LF, _CR = b"\n\r"
_MAX_CHARACTER_BYTES = 4


@dataclass(eq=False)
class LineChunk(Chunk):
    """Row `i` is the UTF-8 text `data[starts[i]:stops[i]]`, which has no line ending and is not blank."""

    data: bytes
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    def _slice_fields(self, start: int, stop: int) -> dict[str, Any]:
        starts, stops = self.starts[start:stop], self.stops[start:stop]
        return {"data": self.data[starts[0] : stops[-1]], "starts": starts - starts[0], "stops": stops - starts[0]}

    def measure_rows(self) -> NDArray[np.int64]:
        return self.stops - self.starts

    def update_hash(self, digest: Any) -> None:
        digest.update(memoryview(self.data)[self.starts[0] : self.stops[-1]])
        digest.update(b"\n")

    def iterate_lines(self, max_length: int) -> Iterator[Line]:
        data = self.data
        for line_number, start, stop in zip(
            self.positions.tolist(), self.starts.tolist(), self.stops.tolist(), strict=True
        ):
            try:
                text = data[start:stop].decode().removeprefix("\ufeff")
            except UnicodeDecodeError:
                raise build_encoding_error(f"line {line_number}", "utf-8") from None
            if len(text) > max_length:
                raise build_length_error(line_number, max_length)
            yield line_number, text

    @staticmethod
    @abstractmethod
    def parse_line(line_number: int, text: str) -> Mapping[str, Any]: ...

    @classmethod
    def parse(cls, chunks: Sequence[Self]) -> pa.Table:
        records = [record for chunk in chunks for record in chunk._parse_records()]
        try:
            return build_table_from_records(records)
        except InvalidInputError as error:
            locations = ((chunk.path, line_number) for chunk in chunks for line_number in chunk.positions)
            for record, (path, line_number) in zip(records, locations, strict=True):
                try:
                    build_table_from_records([record])
                except InvalidInputError as row_error:
                    raise InvalidInputError(f"{path}: line {line_number}: {row_error}") from None
            raise InvalidInputError(f"{chunks[0].path}: {error}") from None

    def _parse_records(self) -> list[Mapping[str, Any]]:
        try:
            return [self.parse_line(*line) for line in self.iterate_lines(MAX_ROW_CHARACTERS)]
        except InvalidInputError as error:
            raise InvalidInputError(f"{self.path}: {error}") from None


class TextChunk(LineChunk):
    encoding_name = "text"

    @staticmethod
    def parse_line(line_number: int, text: str) -> Mapping[str, Any]:
        return {"text": text}


class JsonLinesChunk(LineChunk):
    encoding_name = "jsonl"

    @staticmethod
    def parse_line(line_number: int, text: str) -> Mapping[str, Any]:
        hint = ": each line holds one row; for one document over many lines, set --read format=json"
        value = parse_json(text, line_number, hint)
        return value if type(value) is dict else convert_to_record(value, f"line {line_number}")


def parse_json(text: str, first_line_number: int, hint: str = "") -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line_number + min(error.lineno - 1, text.rstrip().count("\n"))
        raise InvalidInputError(f"line {line} is not valid JSON ({error.msg}, column {error.colno}){hint}") from None
    except RecursionError:
        raise InvalidInputError(f"line {first_line_number} {NESTING_ERROR}") from None
    except ValueError as error:  # an integer of too many digits
        raise InvalidInputError(f"line {first_line_number}: {str(error).partition(';')[0]}") from None


def iterate_line_chunks[T: LineChunk](
    chunk_type: type[T], file: IO[bytes], options: ReadOptions, max_length: int = MAX_ROW_CHARACTERS
) -> Iterator[T]:
    """The lines after `options.skip` that are not blank. `max_length` bounds the memory that one line takes."""
    line_count = 0
    for data in _iterate_blocks(file, options.encoding, max_length):
        if data is None:
            raise build_length_error(line_count + 1, max_length)
        starts, stops = _find_lines(data)
        if line_count == 0 and data.find(0, 0, stops[0]) >= 0:
            raise build_encoding_error("line 1", options.encoding)
        line_numbers = np.arange(len(starts)) + line_count + 1
        line_count += len(starts)
        is_row = _find_nonblank_lines(data, starts, stops) & (line_numbers > (options.skip or 0))
        if is_row.any():
            yield chunk_type(line_numbers[is_row], data, starts[is_row], stops[is_row], position_unit="line")


def _iterate_blocks(file: IO[bytes], encoding: str, max_length: int) -> Iterator[bytes | None]:
    """Whole lines in UTF-8, each with its ending. None stands for a line that exceeds `max_length`."""
    if codecs.lookup(encoding).name != "utf-8":
        texts = (text.rstrip("\r\n") + "\n" for _, text in read_numbered_lines(file, encoding, max_length))
        yield from ("".join(batch).encode() for batch, _ in batch_by_size(texts, len))
        return
    pending: list[bytes | memoryview] = []
    while block := file.read(CHUNK_BYTES):
        # A CR at the end of the block may be half of a CRLF.
        end = block.rfind(_LF) + 1 or block.rfind(_CR, 0, -1) + 1
        if end:
            yield b"".join([*pending, memoryview(block)[:end]])
            pending.clear()
        pending.append(block[end:])
        if not end and sum(map(len, pending)) > _MAX_CHARACTER_BYTES * max_length:
            yield None
    if any(pending):
        yield b"".join([*pending, b"\n"])


def _find_lines(data: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The start of each line, and the start of its LF, CRLF or CR."""
    codes = np.frombuffer(data, np.uint8)
    ends = stops = np.flatnonzero(codes == _LF)
    if _CR in data:
        returns = np.flatnonzero(codes == _CR)
        stops = np.sort(np.concatenate([returns, ends[~np.isin(ends - 1, returns)]]))
        ends = stops + ((codes[stops] == _CR) & np.isin(stops + 1, ends))
    return np.concatenate([[0], ends[:-1] + 1]), stops


def _find_nonblank_lines(data: bytes, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Only a line that neither starts nor ends with a visible ASCII character is decoded."""
    edge_codes = np.frombuffer(data, np.int8)[np.stack([starts, stops - 1])]
    is_nonblank = (edge_codes.max(axis=0) > ord(" ")) & (stops > starts)
    for index in np.flatnonzero(~is_nonblank & (stops > starts)).tolist():
        text = data[starts[index] : stops[index]].decode(errors="replace")
        is_nonblank[index] = bool(text.removeprefix("\ufeff").strip())
    return is_nonblank
