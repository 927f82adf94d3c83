"""The approximate size of each row in bytes. It depends on that row alone, and is 0 for an empty cell."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probestore.data.tables import MAX_NESTING

SCALAR_BYTES = 8


def measure_value(value: object, depth: int = 0) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if value is None or depth > MAX_NESTING:  # A deeper value is rejected when it is encoded.
        return 0
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], int | float):
            return SCALAR_BYTES * len(value)
        return sum(measure_value(item, depth + 1) for item in value)
    if isinstance(value, Mapping):
        return sum(measure_value(item, depth + 1) for item in value.values())
    return getattr(value, "nbytes", SCALAR_BYTES)


def measure_arrow_rows(table: pa.Table) -> NDArray[np.int64]:
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        sizes += np.concatenate([_measure_array(array) for array in column.chunks])
    return sizes


def _measure_array(array: pa.Array) -> NDArray[np.int64]:
    data_type, types = array.type, pa.types
    if isinstance(array, pa.ExtensionArray):
        return _measure_array(array.storage)
    if types.is_dictionary(data_type):
        return _measure_array(array.dictionary_decode())
    if types.is_struct(data_type):
        return sum(map(_measure_array, array.flatten()), np.zeros(len(array), np.int64))
    if types.is_map(data_type):
        return _measure_array(array.cast(pa.list_(pa.struct([data_type.key_field, data_type.item_field]))))
    if hasattr(data_type, "value_field"):
        lengths = _fill_nulls(pc.list_value_length(array))
        if types.is_primitive(data_type.value_type):
            return SCALAR_BYTES * lengths
        cumulative_sizes = np.concatenate([[0], _measure_array(array.flatten()).cumsum()])
        return np.diff(cumulative_sizes[lengths.cumsum()], prepend=0)
    if data_type in (pa.string_view(), pa.binary_view()) or types.is_fixed_size_binary(data_type):
        return _measure_array(array.cast(pa.large_binary()))
    if data_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return _fill_nulls(pc.binary_length(array))
    return SCALAR_BYTES * _fill_nulls(array.is_valid())


def _fill_nulls(array: pa.Array) -> NDArray[np.int64]:
    return array.cast(pa.int64()).fill_null(0).to_numpy()
