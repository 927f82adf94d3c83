import math

import pytest
import torch

import probestore as ps
from probestore.data.cells import iterate_records
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, is_bitwise_equal, snapshot_directory


def test_more_rows_add_parts_and_change_no_file(tiny_engine, reference_store, store_copy, computed_parts, tmp_path):
    original_files = snapshot_directory(store_copy)
    store = ps.harvest(generate_reviews(100), tiny_engine, store_copy, limit=90)
    assert sorted(row for part in computed_parts for row in part) == list(range(60, 90))
    assert original_files.items() <= snapshot_directory(store_copy).items()
    assert store.records["prompt"].to_pylist() == store.inputs["text"].to_pylist() == generate_reviews(90)
    assert is_bitwise_equal(store.last(1, slice(60)), reference_store.last(1))
    torch.testing.assert_close(
        store.last(1), ps.harvest(generate_reviews(90), tiny_engine, tmp_path / "at once").last(1)
    )


def test_fewer_rows_compute_nothing(tiny_engine, store_copy, computed_parts):
    assert len(ps.harvest(generate_reviews(20), tiny_engine, store_copy)) == 60
    assert computed_parts == []


def test_fewer_rows_cannot_finish_parts_that_were_planned_for_more(tiny_engine, store_copy):
    (store_copy / "part-000001" / "zarr.json").unlink()
    with pytest.raises(ps.ProbestoreError, match="planned for more than these 30 rows"):
        ps.harvest(generate_reviews(30), tiny_engine, store_copy)


def test_append_is_idempotent(tiny_engine, store_copy):
    first_file, second_file = generate_reviews(65), generate_reviews(12, seed=1)
    for rows in (second_file[:8], second_file[:8], first_file, second_file, second_file, first_file):
        store = ps.harvest(rows, tiny_engine, store_copy, append=True)
    expected = first_file[:60] + second_file[:8] + first_file[60:] + second_file[8:]
    assert store.records["prompt"].to_pylist() == store.inputs["text"].to_pylist() == expected
    assert_no_orphaned_files(store)


def test_interrupted_append_resumes(tiny_engine, store_copy, computed_parts):
    part_count = ps.harvest(generate_reviews(40, seed=1), tiny_engine, store_copy, append=True).get_summary()["parts"]
    (store_copy / f"part-{part_count - 1:06d}" / "zarr.json").unlink()
    computed_parts.clear()
    store = ps.harvest(generate_reviews(40, seed=1), tiny_engine, store_copy, append=True)
    assert len(computed_parts) == 1
    assert store.records["prompt"].to_pylist() == generate_reviews(60) + generate_reviews(40, seed=1)


def test_new_and_corrected_labels_need_no_harvest(tiny_engine, store_copy, computed_parts):
    text = generate_reviews(60)
    ps.harvest({"text": text, "label": [0] * 60, "note": ["kept"] * 60}, tiny_engine, store_copy)
    store = ps.harvest({"text": text[:10], "label": [1] * 10}, tiny_engine, store_copy)
    assert computed_parts == []
    assert store.inputs.to_pydict() == {"text": text, "label": [1] * 10 + [0] * 50, "note": ["kept"] * 60}
    assert store.get_summary()["columns"] == ["text", "label", "note"]


def test_column_updates_cover_every_row_group_and_are_written_once(tiny_engine, store_copy):
    ps.harvest(generate_reviews(70), tiny_engine, store_copy)
    rows = {"text": generate_reviews(75), "weight": [math.nan, *map(float, range(1, 75))]}
    assert ps.harvest(rows, tiny_engine, store_copy).inputs["weight"].to_pylist()[1:] == rows["weight"][1:]
    original_files = snapshot_directory(store_copy)
    ps.harvest(rows, tiny_engine, store_copy)
    assert snapshot_directory(store_copy) == original_files


def test_appended_files_may_have_other_columns_and_types(tiny_engine, tmp_path):
    ps.harvest([{"text": "a", "label": 1, "score": 1}], tiny_engine, tmp_path)
    store = ps.harvest([{"text": "b", "label": "no", "score": 0.5, "tags": ["x"]}], tiny_engine, tmp_path, append=True)
    expected = [{"text": "a", "label": 1, "score": 1}, {"text": "b", "label": "no", "score": 0.5, "tags": ["x"]}]
    assert repr(list(iterate_records(store.inputs))) == repr(expected)
    assert store.inputs["score"].to_numpy().tolist() == [1, 0.5]
