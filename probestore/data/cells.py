"""Decoding an Arrow table's cells to the values that the user wrote. `tables.py` is the encoder."""

import enum
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from probestore.data.columns import find_column, find_spellings, require_column
from probestore.data.json_cells import decode_json, encode_json
from probestore.errors import InvalidInputError

# Field metadata. With the first, a null is a key that the row lacks. With the second, a whole float64 is an integer.
NULL_IS_ABSENT = b"probestore.null_is_absent"
WHOLE_IS_INTEGER = b"probestore.whole_is_integer"
BATCH_ROW_COUNT = 8192

_SURROGATE_ESCAPE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT  # the cell of a row that lacks the column's key


def cells_of(table: pa.Table, names: Sequence[str], first_row: int = 0) -> Iterator[tuple[Any, ...]]:
    """Iterate over rows' values exactly as they were written.

    Args:
        table: A result of `read_rows`, or a store's `inputs`.
        names: The columns to read, in any case and spacing.
        first_row: The index that errors give to the table's first row.

    Yields:
        A tuple for each row, with None for a key that the row lacks.

    Raises:
        InvalidInputError: A column is missing or ambiguous, or a value has a lone surrogate.

    Example:
        >>> from probestore.data import read_rows
        >>> list(cells_of(read_rows([{"value": 3}, {"value": "x"}]), ["value"]))
        [(3,), ('x',)]
    """
    for start in range(0, table.num_rows, BATCH_ROW_COUNT):
        batch = table.slice(start, BATCH_ROW_COUNT)
        columns = [read_column(batch, name, None, first_row + start) for name in names]
        yield from zip(*columns, strict=True) if names else [()] * batch.num_rows


def read_column(table: pa.Table, name: str, absent: object = None, first_row: int = 0) -> list[Any]:
    """Each row's value exactly as written, under that row's own spelling of `name`, or `absent` if it has none.

    A lone surrogate is an error. `first_row` is the index that errors give to the table's first row.
    """
    is_in_every_row = name in table.column_names and not has_absent_cells(table, name)
    spellings = [name] if is_in_every_row else find_spellings(table.column_names, name)
    if len(spellings) <= 1:
        spelling = require_column(spellings or table.column_names, name)
        cells = decode_column(table, spelling, absent, first_row)
        _check_unicode(table[spelling], cells, spelling, first_row)
        return cells
    columns = {spelling: decode_column(table, spelling, ABSENT, first_row) for spelling in spellings}
    cells = []
    for index in range(table.num_rows):
        key = find_column([spelling for spelling in spellings if columns[spelling][index] is not ABSENT], name)
        cells.append(absent if key is None else columns[key][index])
    for spelling in spellings:
        _check_unicode(table[spelling], cells, spelling, first_row)
    return cells


def has_absent_cells(table: pa.Table, name: str) -> bool:
    """Whether some rows may lack the key `name`."""
    return NULL_IS_ABSENT in (table.field(name).metadata or {})


def iterate_records(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Each row as a dict of the keys that it was written with."""
    names = table.column_names
    for start in range(0, table.num_rows, BATCH_ROW_COUNT):
        batch = table.slice(start, BATCH_ROW_COUNT)
        for cells in zip(*(decode_column(batch, name, ABSENT, start) for name in names), strict=True):
            yield {name: cell for name, cell in zip(names, cells, strict=True) if cell is not ABSENT}


def decode_column(table: pa.Table, name: str, absent: object = ABSENT, first_row: int = 0) -> list[Any]:
    """The column's values, with `absent` in the rows that lack its key."""
    field = table.field(name)
    metadata, decode = field.metadata or {}, _build_decoder(field.type)
    if WHOLE_IS_INTEGER in metadata:
        decode = _restore_integer
    null = absent if NULL_IS_ABSENT in metadata else None
    cells = table[name].to_pylist()
    if decode is None and null is None:
        return cells
    for index, cell in enumerate(cells):
        try:
            cells[index] = null if cell is None else decode(cell) if decode else cell
        except (ValueError, LookupError, RecursionError) as error:
            row_index = first_row + index
            raise InvalidInputError(
                f"row {row_index} (counting from 0) has invalid JSON in {name!r}: {error}"
            ) from None
    return cells


def _restore_integer(number: float) -> int | float:
    return int(number) if number % 1 == 0 else number


def _build_decoder(data_type: pa.DataType) -> Callable[[Any], Any] | None:
    """The function from a non-null `to_pylist` value to the user's value, or None if they are equal."""
    if isinstance(data_type, pa.JsonType):
        return decode_json
    if pa.types.is_dictionary(data_type):
        return _build_decoder(data_type.value_type)
    if pa.types.is_struct(data_type):
        # Arrow pads each object with the keys of the others, so a null field is an absent key.
        decoders = {field.name: _build_decoder(field.type) for field in data_type}
        return lambda fields: {key: _apply(decoders[key], item) for key, item in fields.items() if item is not None}
    if pa.types.is_map(data_type):
        decode_item = _build_decoder(data_type.item_type)
        return lambda pairs: {key: _apply(decode_item, item) for key, item in pairs}
    if hasattr(data_type, "value_field") and (decode_element := _build_decoder(data_type.value_type)):
        return lambda items: [_apply(decode_element, item) for item in items]
    return None


def _apply(decode: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if decode is None or value is None else decode(value)


def _check_unicode(column: pa.ChunkedArray, cells: list[Any], name: str, first_row: int) -> None:
    """Arrow's strings are UTF-8, so only a JSON escape can hold a lone surrogate."""
    if not isinstance(column.type, pa.JsonType):
        return
    for index, text in enumerate(column.to_pylist()):
        if text and _SURROGATE_ESCAPE.search(text):
            canonical = encode_json(cells[index]).replace("\\\\", "")
            if match := _SURROGATE_ESCAPE.search(canonical):
                raise InvalidInputError(
                    f"row {first_row + index} (counting from 0) has half of a Unicode surrogate pair in {name!r}: "
                    f"{canonical[max(match.start() - 20, 0) : match.start() + 6]}"
                )
