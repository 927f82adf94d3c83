"""Any row alone equals that row in any batch: prompts, token ids, stored columns and labels."""

import tempfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import probestore as ps
from probestore.data import Template, read_rows
from probestore.data.cells import iterate_records
from probestore.recipes.labeler import label_rows
from probestore.recipes.preparation import prepare_requests
from probestore.recipes.schema import Recipe
from testing.store_helpers import describe_row, snapshot_directory

TEMPLATE = "{{ number }} {% for key, value in fields.items() %}{{ key }}={{ value | tojson }} {% endfor %}"
SCALARS = st.sampled_from([True, 1, 3, 1.0, 2.5, 2**70, "3", "x"])
VALUES = st.none() | SCALARS | st.lists(SCALARS, max_size=2)
ROWS = st.fixed_dictionaries(
    {"number": SCALARS, "fields": st.dictionaries(st.sampled_from("ab"), VALUES)}, optional={"answers": VALUES}
)


def compute_labels(table, row_dicts):
    classes = sorted({describe_row("", row) for row in row_dicts} | {"other"})
    behavior = {"kind": "python", "function": "testing.store_helpers:describe_row", "classes": classes}
    recipe = Recipe.parse({"template": TEMPLATE, "behavior": behavior}, "test")
    labels = label_rows(recipe, table, pa.table({"completion": ["x"] * len(table)}), np.ones(len(table), bool))
    return [labels.classes[index] if index >= 0 else None for index in labels.targets]


@settings(derandomize=True, database=None, deadline=None, max_examples=6, phases=[Phase.generate])
@given(st.lists(ROWS, min_size=3, max_size=6))
def test_row_alone_equals_row_in_a_grown_store(tiny_engine, rows):
    with tempfile.TemporaryDirectory() as directory:
        for limit in (2, None):
            store = ps.harvest(rows, tiny_engine, directory, template=TEMPLATE, limit=limit, layers="0")
        prompts = [Template(TEMPLATE).render(read_rows([row]))[0] for row in rows]
        assert store.records["prompt"].to_pylist() == prompts == Template(TEMPLATE).render(rows)
        for index, prompt in enumerate(prompts):
            assert store.token_ids(index).tolist() == tiny_engine.prompt_tokenizer.tokenize([prompt], False)[0].tolist()
        labels = [compute_labels(read_rows([row]), rows)[0] for row in rows]
        assert compute_labels(store.inputs, rows) == labels == [describe_row("", row) for row in rows]


def test_row_stored_under_an_inferred_type_is_refused(tiny_engine, tmp_path):
    rows = [{"value": 2.5}, {"value": 3}, {"value": 0.5}]
    ps.harvest(pa.Table.from_pylist(rows), tiny_engine, tmp_path, template="{{ value }}!")  # renders 3.0
    expected = snapshot_directory(tmp_path)
    with pytest.raises(ps.ProbestoreError, match="the prompt of row 1 "):
        ps.harvest(rows, tiny_engine, tmp_path, template="{{ value }}!")
    with pytest.raises(ps.ProbestoreError, match="row 1 "):
        ps.harvest([*rows, {"value": 4}], tiny_engine, tmp_path, template="{{ value }}!", append=True)
    assert snapshot_directory(tmp_path) == expected


def test_two_choices_leaves_a_row_of_two_unchanged():
    behavior = {"kind": "choice", "choices": "choices", "gold": "label", "two_choices": True, "pattern": "(.)"}
    recipe = Recipe.parse({"template": "{{ choices | join }}", "behavior": behavior}, "test")
    rows = [{"choices": [1, 2.5], "label": "B"}, {"choices": ["x", "y", "z"], "label": 2}]
    first, second = iterate_records(prepare_requests(recipe, read_rows(rows)))
    assert repr(first) == repr(rows[0])
    assert (len(second["choices"]), second["choices"][second["label"]]) == (2, "z")
