"""`append` compares whole rows."""

import pytest

import probestore as ps
from probestore.data.cells import iterate_records
from testing.store_helpers import snapshot_directory

STORED_ROWS = [{"text": text, "label": 0} for text in "abcd"]
RELABELED_ROWS = [*STORED_ROWS[:2], {"text": "c", "label": 1}, STORED_ROWS[3], {"text": "e", "label": 1}]
REWORDED_ROWS = [STORED_ROWS[0], {"text": "x", "label": 0}, *STORED_ROWS[2:]]


@pytest.fixture
def append_rows(tiny_engine, tmp_path):
    """Appends to a store that holds STORED_ROWS, and returns the store's rows."""
    ps.harvest(STORED_ROWS, tiny_engine, tmp_path)
    return lambda rows, **options: list(
        iterate_records(ps.harvest(rows, tiny_engine, tmp_path, append=True, **options).inputs)
    )


def test_matching_rows_are_not_added_again(append_rows):
    assert append_rows(STORED_ROWS[:2]) == STORED_ROWS
    assert append_rows([*STORED_ROWS, RELABELED_ROWS[4]]) == [*STORED_ROWS, RELABELED_ROWS[4]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (RELABELED_ROWS, "row 2 .* column 'label'"),
        (REWORDED_ROWS, "row 1 .* its prompt"),
        ([{"text": "a", "label": False}], "row 0 .* column 'label'"),
        ([{"text": "a"}], "row 0 .* column 'label'"),
        ([STORED_ROWS[0], STORED_ROWS[1] | {"annotator": "b"}], "row 1 .* column 'annotator'"),
    ],
)
def test_conflicting_rows_are_rejected(append_rows, tmp_path, rows, message):
    expected = snapshot_directory(tmp_path)
    with pytest.raises(ps.ProbestoreError, match=f"{message}.*--on-conflict new-rows.*--on-conflict update-columns"):
        append_rows(rows)
    assert snapshot_directory(tmp_path) == expected


@pytest.mark.parametrize("rows", [RELABELED_ROWS, REWORDED_ROWS])
def test_new_rows_are_added_once(append_rows, tmp_path, rows):
    assert append_rows(rows, on_conflict="new-rows") == STORED_ROWS + rows
    max(tmp_path.glob("part-*/zarr.json")).unlink()  # as after an interruption
    assert (
        append_rows(rows, on_conflict="new-rows") == append_rows(rows) == append_rows(STORED_ROWS) == STORED_ROWS + rows
    )
    assert ps.open(tmp_path).finished


def test_update_columns_corrects_the_matching_file(append_rows):
    other_rows = [{"text": "z", "label": 2}]
    append_rows(other_rows)
    assert (
        append_rows(RELABELED_ROWS, on_conflict="update-columns")
        == append_rows(RELABELED_ROWS)
        == RELABELED_ROWS[:4] + other_rows + RELABELED_ROWS[4:]
    )
    with pytest.raises(ps.ProbestoreError, match="its prompt"):
        append_rows(REWORDED_ROWS, on_conflict="update-columns")


def test_ambiguous_update_is_refused(append_rows):
    append_rows([row | {"label": 1} for row in STORED_ROWS], on_conflict="new-rows")
    with pytest.raises(ps.ProbestoreError, match="ambiguous"):
        append_rows([row | {"label": 2} for row in STORED_ROWS], on_conflict="update-columns")


def test_rows_with_few_equal_prompts_are_all_added(append_rows):
    rows = STORED_ROWS[:2] + [{"text": text, "label": 1} for text in "xy"]
    assert append_rows(rows) == append_rows(rows) == STORED_ROWS + rows


def test_columns_added_later_do_not_make_a_file_new(append_rows, tiny_engine, tmp_path):
    annotated_rows = [row | {"note": "n"} for row in STORED_ROWS]
    ps.harvest(annotated_rows, tiny_engine, tmp_path)
    assert append_rows(STORED_ROWS) == annotated_rows


def test_invalid_on_conflict(append_rows, tiny_engine, tmp_path):
    with pytest.raises(ps.ProbestoreError, match="not 'new'"):
        append_rows(STORED_ROWS, on_conflict="new")
    with pytest.raises(ps.ProbestoreError, match="only with --append"):
        ps.harvest(STORED_ROWS, tiny_engine, tmp_path, on_conflict="new-rows")
