"""Python values to an Arrow table from which `cells.py` decodes the same values.

A column has an ordinary Arrow type if that holds every cell exactly, and Arrow's JSON type otherwise.
"""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from probestore.data.cells import ABSENT, NULL_IS_ABSENT, WHOLE_IS_INTEGER, decode_column
from probestore.data.json_cells import TAGGED_TYPES, encode_json
from probestore.errors import InvalidInputError

MAX_COLUMNS = 2_000
MAX_NESTING = 32
NESTING_ERROR = f"is nested more than {MAX_NESTING} levels deep"
MAX_STRUCT_FIELDS = 64  # each field is an array, with a fixed cost in memory

_NONE_TYPE, _ABSENT_TYPE = type(None), type(ABSENT)
_JSON_TYPES = {str, int, float, bool, list, dict, _NONE_TYPE}


def convert_to_record(item: object, location: str) -> Mapping[str, Any]:
    """A string is a row's `text`, and a chat is its `messages`."""
    if isinstance(item, Mapping):
        return item
    if isinstance(item, str):
        return {"text": item}
    if (
        isinstance(item, list | tuple)
        and item
        and all(isinstance(message, Mapping) and "role" in message for message in item)
    ):
        return {"messages": list(item)}
    raise InvalidInputError(
        f"{location} is {repr(item)[:40]}, but a row is a string, a chat or an object with named fields"
    )


def build_table_from_items(items: Iterable[object]) -> pa.Table:
    return build_table_from_records(
        convert_to_record(item, f"row {row} (counting from 0)") for row, item in enumerate(items)
    )


def build_table_from_records(records: Iterable[Mapping[str, Any]]) -> pa.Table:
    """Every key of any record becomes a column, null in the rows that lack it."""
    rows = list(records)
    names = {name: None for row in rows for name in row}
    check_column_count(len(names))
    return build_table_from_columns({name: [row.get(name, ABSENT) for row in rows] for name in names})


def build_table_from_columns(columns: Mapping[Any, Sequence[Any]]) -> pa.Table:
    check_column_count(len(columns))
    if len({len(cells) for cells in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(cells)}" for name, cells in columns.items())
        raise InvalidInputError(f"the columns differ in length: {lengths}")
    names = (str(name).encode(errors="backslashreplace").decode() for name in columns)
    return join_columns(map(_encode_column, names, columns.values(), strict=True))


def join_columns(tables: Iterable[pa.Table]) -> pa.Table:
    """Tables of one column each, side by side, with their field metadata."""
    by_name = {table.field(0).name: table for table in tables}
    schema = pa.schema([table.field(0) for table in by_name.values()])
    return pa.table([table.column(0) for table in by_name.values()], schema=schema)


def concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """The rows of each table in turn. Every cell keeps its value, whatever the other tables' columns and types."""
    if tables and all(table.schema.equals(tables[0].schema, check_metadata=True) for table in tables):
        return pa.concat_tables(tables)
    names = {name: None for table in tables for name in table.column_names}
    return join_columns(concatenate_column(tables, name) for name in names)


def concatenate_column(tables: Sequence[pa.Table], name: str) -> pa.Table:
    """One column of `concatenate_tables`, as a table."""
    tables = [table for table in tables if len(table)] or tables
    if all(name in table.column_names for table in tables):
        field = tables[0].field(name)
        if all(table.field(name).equals(field, check_metadata=True) for table in tables):
            return pa.concat_tables(table.select([name]) for table in tables)
    cells: list[Any] = []
    for table in tables:
        cells += decode_column(table, name) if name in table.column_names else [ABSENT] * len(table)
    return _encode_column(name, cells)


def replace_class_indices(table: pa.Table, class_names: Mapping[str, Sequence[str]]) -> pa.Table:
    """Give names to the class labels that a Hugging Face dataset stores as indices. -1 means no label."""
    for column_index, name in enumerate(table.column_names):
        if classes := class_names.get(name):
            labels = [None if index in (None, -1) else classes[index] for index in table[name].to_pylist()]
            table = table.set_column(column_index, name, pa.array(labels, pa.string()))
    return table


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InvalidInputError(f"the rows have {column_count:,} columns, and the limit is {MAX_COLUMNS:,}")


def _encode_column(name: str, cells: Sequence[Any]) -> pa.Table:
    types = set(map(type, cells))
    if not _collect_nested_types(name, cells, types) <= _JSON_TYPES | {_ABSENT_TYPE}:
        cells = [_to_builtin(cell) for cell in cells]
        types = set(map(type, cells))
    if float in types:
        # NaN is how data frames mark an empty cell.
        cells = [None if type(cell) is float and cell != cell else cell for cell in cells]
        types = set(map(type, cells))
    metadata = {NULL_IS_ABSENT: b"true"} if _ABSENT_TYPE in types else {}
    array = None
    if not {_ABSENT_TYPE, _NONE_TYPE} <= types:
        values = [None if cell is ABSENT else cell for cell in cells] if metadata else cells
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
            if types - {_ABSENT_TYPE, _NONE_TYPE} == {int, float} and all(map(_is_unambiguous_number, values)):
                array = pa.array(values, pa.float64())
                metadata[WHOLE_IS_INTEGER] = b"true"
            elif _has_exact_arrow_type(values):
                array = pa.array(values)
    if array is None:
        null = ABSENT if metadata else None
        texts = [None if cell is null else encode_json(cell) for cell in cells]
        array = pa.json_().wrap_array(pa.array(texts, pa.string()))
    return pa.table([array], schema=pa.schema([pa.field(name, array.type, metadata=metadata or None)]))


def _collect_nested_types(name: str, cells: Sequence[Any], types: set[type]) -> set[type]:
    """`types`, those of the cells, with the types of all that the cells contain."""
    all_types = set(types)
    for depth in itertools.count():
        container_types = {value_type for value_type in types if issubclass(value_type, list | tuple | Mapping)}
        if not container_types:
            break
        if depth == MAX_NESTING:
            raise InvalidInputError(f"column {name!r} {NESTING_ERROR}")
        containers = (cell for cell in cells if type(cell) in container_types)
        cells = [item for cell in containers for item in (cell if isinstance(cell, list | tuple) else cell.values())]
        all_types |= (types := set(map(type, cells)))
    return all_types


def _to_builtin(value: Any) -> Any:
    """NumPy values, tuples, mappings and subclasses of the scalar types, as the corresponding built-in types."""
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.ndarray | np.generic):
        return _to_builtin(value.tolist()) if value.dtype == object else value.tolist()
    if hasattr(value, "__dlpack__") and hasattr(value, "tolist"):  # a tensor
        return value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return [_to_builtin(item) for item in value]
    if isinstance(value, Mapping):
        return {key.item() if isinstance(key, np.generic) else key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if isinstance(value, int) else float(value)
    return value


def _is_unambiguous_number(number: float | None) -> bool:
    """True if a float64 holds `number`, and its being whole tells whether it was an integer."""
    return number is None or (abs(number) <= 2**53 if isinstance(number, int) else not number.is_integer())


def _has_exact_arrow_type(values: Sequence[Any]) -> bool:
    types = set(map(type, values)) - {_NONE_TYPE}
    if len(types) > 1:
        return False
    if types <= {str, int, float, bool, bytes}:
        return True
    values = [value for value in values if value is not None]
    if types == {list}:
        return _has_exact_arrow_type([item for value in values for item in value])
    if types == {dict}:
        keys = list(values[0])
        if not 0 < len(keys) <= MAX_STRUCT_FIELDS or not all(type(key) is str and key.isprintable() for key in keys):
            return False
        if any(list(value) != keys for value in values):
            return False
        # A null field would be decoded as an absent key.
        fields = ([value[key] for value in values] for key in keys)
        return all(_NONE_TYPE not in map(type, field) and _has_exact_arrow_type(field) for field in fields)
    # Arrow gives a whole column one time zone, and one number of decimal places.
    return isinstance(values[0], TAGGED_TYPES) and [*map(str, pa.array(values).to_pylist())] == [*map(str, values)]
