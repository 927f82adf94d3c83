"""A row's values do not depend on the other rows, in any source."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probestore import ProbestoreError
from probestore.data import Template, read_rows
from probestore.data.cells import iterate_records, read_column
from probestore.data.json_cells import TYPE_KEY
from probestore.data.prompts import get_raw_prompts
from probestore.data.tables import concatenate_tables

KEYS = st.sampled_from(["a", "b", "c", "", "\0", TYPE_KEY])
SCALARS = st.one_of(
    st.sampled_from([None, True, 0, 1, 3, 1.0, 2.5, -0.0, 2**53 + 1, 2**63, 2**70, "1", "null", "\ud83d", "\\ud83d"]),
    st.sampled_from([b"\xff", datetime.date(2020, 1, 2), decimal.Decimal("1.5"), decimal.Decimal("1.25"), {1: "x"}]),
    st.floats(allow_nan=False),
)
VALUES = st.recursive(SCALARS, lambda items: st.lists(items, max_size=2) | st.dictionaries(KEYS, items), max_leaves=4)
RECORDS = st.lists(st.fixed_dictionaries({"id": st.just(0)}, optional={"value": VALUES}), min_size=1, max_size=4)
MIXED = [
    {"text": "a", "number": 3, "flag": True, "answers": ["x"], "arguments": {"b": 1, "a": None}},
    {"text": "b", "number": 2.5, "flag": 1, "answers": [1945], "arguments": {"a": 2.0, "b": 2**60 + 1}},
]


def assert_records(table, expected):
    """Representations tell 1 from 1.0 and show nested key order. The order of columns is the table's."""
    assert repr([sorted(row.items()) for row in iterate_records(table)]) == repr([sorted(r.items()) for r in expected])


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(RECORDS, RECORDS)
def test_values_survive_any_batch_and_concatenation(first, second):
    assert_records(read_rows(first + second), first + second)
    assert_records(concatenate_tables([read_rows(first), read_rows(second)]), first + second)


def test_json_files_keep_values(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, MIXED)))
    (tmp_path / "rows.json").write_text(json.dumps(MIXED))
    pq.write_table(read_rows(MIXED), tmp_path / "rows.parquet")
    for name in ("rows.jsonl", "rows.json", "rows.parquet"):
        assert_records(read_rows(tmp_path / name), MIXED)
        assert_records(read_rows(tmp_path / name, 1), MIXED[:1])
    aliased = read_rows(MIXED, columns={"value": "number"})
    assert Template("{{ value }} {{ answers[0] }}").render(aliased) == ["3 x", "2.5 1945"]


def test_data_frames_and_datasets_keep_values():
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    assert_records(read_rows(pandas.DataFrame(MIXED, dtype=object)), MIXED)
    assert_records(read_rows(datasets.IterableDataset.from_generator(lambda: iter(MIXED))), MIXED)
    rows = [{"arguments": row["arguments"], "calls": [row["arguments"], [1]]} for row in MIXED]
    features = datasets.Features(arguments=datasets.Json(), calls=datasets.List(datasets.Json()))
    assert_records(read_rows(datasets.Dataset.from_list(rows, features)), rows)


def test_padding_of_arrow_structs_is_removed(tmp_path):
    rows = [{"calls": [{"name": "f", "arguments": {"a": 1}}]}, {"calls": [{"arguments": {"b": "x"}}]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert_records(read_rows(tmp_path / "rows.parquet"), rows)


def test_homogeneous_columns_have_ordinary_types():
    rows = [{"label": np.int64(1), "score": 0, "tags": ("x",), "meta": {"a": 1}}, {"score": 0.5, "meta": {"a": 2}}]
    expected = [pa.int64(), pa.float64(), pa.list_(pa.string()), pa.struct({"a": pa.int64()})]
    assert read_rows(rows).schema.types == expected


def test_varying_keys_take_memory_proportional_to_the_input():
    rows = [{"text": "a", "meta": {f"key {index}": index}} for index in range(3000)]
    assert read_rows(rows).nbytes < len(json.dumps(rows))


def test_lone_surrogate_is_rejected_only_in_a_used_column():
    table = read_rows([{"text": "a", "title": "\\ud83d"}, {"text": "b", "title": "cut \ud83d", "\ud83d": 1}])
    assert get_raw_prompts(table) == ["a", "b"]
    assert read_column(table.slice(0, 1), "title") == ["\\ud83d"]
    with pytest.raises(ProbestoreError, match=r"row 1 .* surrogate pair in 'title'"):
        Template("{{ title }}").render(table.slice(1), first_row=1)
