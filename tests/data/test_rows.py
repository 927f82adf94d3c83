import itertools

import numpy as np
import pyarrow as pa
import pytest

from probestore import ProbestoreError
from probestore.data import read_rows
from probestore.data.cells import cells_of
from probestore.data.columns import find_column
from probestore.data.prompts import get_raw_prompts

ROWS = [{"text": "a", "label": 1}, {"text": "b", "label": 0}]
CHAT = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("source", [ROWS, pa.Table.from_pylist(ROWS), {"text": ["a", "b"], "label": np.array([1, 0])}])
def test_python_sources(source):
    assert read_rows(source).to_pylist() == ROWS
    assert read_rows(source, 1).to_pylist() == ROWS[:1]


def test_limit_stops_infinite_iterator():
    assert get_raw_prompts(read_rows(map(str, itertools.count()), 2)) == ["0", "1"]


def test_data_frame_keeps_nulls_and_mixed_types():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": ["a", None, "c"], "label": [1, "1", np.nan]}, index=[7, 3, 5])
    assert list(cells_of(read_rows(frame), ["text", "label"])) == [("a", 1), (None, "1"), ("c", None)]
    assert get_raw_prompts(read_rows(frame["text"], 1)) == ["a"]
    assert get_raw_prompts(read_rows(pandas.DataFrame({"messages": [np.array(CHAT)]}))) == [CHAT]


def test_dataset_keeps_order_and_class_names():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, -1, 1]}, features).select([2, 1, 0])
    expected = {"text": ["c", "b", "a"], "label": ["good", None, "bad"]}
    assert read_rows(dataset).to_pydict() == read_rows(dataset.to_iterable_dataset()).to_pydict() == expected
    assert read_rows(dataset, 1).to_pylist() == [{"text": "c", "label": "good"}]
    with pytest.raises(ProbestoreError, match=r"one split .*train"):
        read_rows(datasets.DatasetDict(train=dataset))


def test_mixed_types_keep_exact_values():
    rows = read_rows([{"a": 1, "b": True, "c": 2**70}, {"a": "x", "b": 0.5, "late": "y"}])
    assert repr(list(cells_of(rows, rows.column_names))) == repr([(1, True, 2**70, None), ("x", 0.5, None, "y")])


def test_strings_and_chats_mix():
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert get_raw_prompts(read_rows(["a", CHAT, parts])) == ["a", CHAT, parts]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no rows"),
        (7, "not int"),
        (["a", None], "row 1 .* is None"),
        (ROWS[0], "put a single row in a list"),
        ({"text": ["a"], "label": [1, 2]}, "differ in length"),
        (["a", " "], "row 1 .* nothing in 'text'"),
        ([{"txet": "a"}], "the nearest is 'txet'"),
        ([{"text": "", "prompt": "a"}], "nothing in 'text'"),
        ([{"messages": "hi"}], "row 0 .* not a chat"),
        ([[{"role": "user", "contnet": "hi"}]], "no content"),
    ],
)
def test_invalid_input_is_rejected(source, message):
    with pytest.raises(ProbestoreError, match=message):
        get_raw_prompts(read_rows(source))


def test_column_alias_keeps_original_column():
    rows = read_rows([{"Sentence ": "a", "text": "b"}], columns=["text=sentence", "other=text"])
    assert rows.to_pylist() == [{"Sentence ": "a", "text.original": "b", "text": "a", "other": "b"}]
    with pytest.raises(ProbestoreError, match="the nearest is 'label'"):
        read_rows(ROWS, columns={"gold": "lable"})
    with pytest.raises(ProbestoreError, match="KEY=VALUE"):
        read_rows(ROWS, columns=["text"])


def test_column_names_ignore_case_and_spacing():
    assert find_column(["id", " Should Refuse"], "should_refuse") == " Should Refuse"
    assert find_column(["Text", "text"], "text") == "text"
    with pytest.raises(ProbestoreError, match="could each be 'text'"):
        find_column(["Text", "TEXT"], "text")
