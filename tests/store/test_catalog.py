"""Opening a store through its index, which must never change an answer."""

import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest

import probestore as ps
from probestore import s3
from probestore.errors import CorruptStoreError
from probestore.store import catalog as catalog_module
from probestore.store import catalog_index, integrity
from probestore.store.catalog import Catalog
from probestore.store.leases import hold_lease
from probestore.store.storage import LocalStorage
from probestore.store.writer import StoreWriter
from testing.cloned_stores import ROWS_PER_PART, append_cloned_parts, upload_store, write_cloned_store
from testing.s3_mock import serve_bucket
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, snapshot_directory

PART_COUNT = 21
ROW_COUNT = PART_COUNT * ROWS_PER_PART


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(catalog_index, "MIN_INDEXED_PARTS", 4)
    monkeypatch.setattr(catalog_module, "SCAN_BATCH_SIZE", 6)


@pytest.fixture
def location(tmp_path):
    write_cloned_store(tmp_path / "store", PART_COUNT, 5)
    return tmp_path / "store"


def has_current_index(location):
    catalog = Catalog.find(LocalStorage(location))
    return catalog_index.find_current_index(catalog.storage, catalog.metadata.id) == catalog.index


def assert_rows_are_readable(store, row_count):
    assert (len(store), store.finished, store.get_summary()["rows_done"]) == (row_count, True, row_count)
    rows = np.random.default_rng(0).integers(row_count, size=row_count // 2)
    assert store.last(0, rows)[:, 0].tolist() == (rows % ROWS_PER_PART + 1).tolist()


def repair(location):
    storage = LocalStorage(location)
    return integrity.repair_store(storage, integrity.verify_store(storage))


def test_index_equals_a_scan_and_readers_write_nothing(location):
    files = snapshot_directory(location)
    assert has_current_index(location)
    assert_rows_are_readable(store := ps.open(location), ROW_COUNT)
    assert store.get_summary() == Catalog.find(LocalStorage(location)).get_summary()
    assert store.inputs["row"].to_pylist() == store.prompt_hashes.tolist() == list(range(ROW_COUNT))
    assert snapshot_directory(location) == files


@pytest.mark.parametrize("max_cached_rows", [3, 30, 1000])
def test_selected_plan_equals_the_whole_plan(location, monkeypatch, max_cached_rows):
    monkeypatch.setattr(catalog_module, "MAX_CACHED_PLAN_ROWS", max_cached_rows)
    expected_plan, catalog = Catalog.find(LocalStorage(location)).plan, Catalog.load(LocalStorage(location))
    for size in (0, 1, 1, 7, 60):
        rows = np.random.default_rng(size).integers(ROW_COUNT, size=size)
        assert np.array_equal(catalog.read_plan(rows), expected_plan[rows])


def test_s3_requests_do_not_grow_with_the_parts(location, tmp_path, monkeypatch):
    write_cloned_store(tmp_path / "large", 5 * PART_COUNT, 5)
    methods = []
    with serve_bucket(monkeypatch) as server:
        for directory in (location, tmp_path / "large"):
            server.requests.clear()
            assert ps.open(upload_store(directory, server, directory.name)).last(0, [-1])[0, 0] == ROWS_PER_PART
            methods.append([method for method, _ in server.requests])
    s3._create_client.cache_clear()
    assert methods == [["GET"] * 10] * 2


def test_pickle_holds_no_manifests(location):
    store = StoreWriter(location).finish()
    byte_count = len(pickle.dumps(store))
    store.last(0)
    assert len(pickle.dumps(store)) == byte_count < 2000
    assert_rows_are_readable(pickle.loads(pickle.dumps(store)), ROW_COUNT)


@pytest.mark.parametrize("damage", ["deleted", "emptied", "edited", "foreign"])
def test_damaged_index_is_ignored_and_rewritten(location, tmp_path, damage):
    path = location / catalog_index.INDEX_KEY
    if damage == "deleted":
        path.unlink()
    elif damage == "foreign":
        write_cloned_store(tmp_path / "other", PART_COUNT + 9, 5)
        shutil.copy(tmp_path / "other" / catalog_index.INDEX_KEY, path)
    else:
        path.write_text("" if damage == "emptied" else path.read_text().replace(f"{ROW_COUNT}]", "80]"))
    files = snapshot_directory(location)
    assert_rows_are_readable(ps.open(location), ROW_COUNT)
    issue_names = [issue.name for issue in integrity.verify_store(LocalStorage(location))]
    assert (issue_names, snapshot_directory(location)) == ([] if damage == "deleted" else ["catalog"], files)
    StoreWriter(location).finish() if damage == "deleted" else repair(location)
    assert has_current_index(location)


def test_unindexed_append_is_visible(location):
    append_cloned_parts(location, 3, 2)
    assert_rows_are_readable(ps.open(location), ROW_COUNT + 3 * ROWS_PER_PART)
    assert integrity.verify_store(LocalStorage(location)) == []
    shutil.rmtree(location / f"part-{PART_COUNT:06d}")
    with pytest.warns(match="lacks 1 of 24 parts"):
        assert not ps.open(location).finished


def test_unindexed_column_update_is_visible(location):
    for label in (1, 2):
        StoreWriter(location).update_columns(0, pa.table({"label": [label]}))
        assert ps.open(location).inputs["label"][0].as_py() == label
        StoreWriter(location).finish()
        assert has_current_index(location)
        assert ps.open(location).get_summary()["columns"] == ["row", "label"]


def test_index_includes_rows_appended_during_the_scan(location, monkeypatch):
    def append_and_write(*arguments):
        monkeypatch.setattr(catalog_index, "write_index", write_index)
        append_cloned_parts(location, 2, 2)
        write_index(*arguments)

    write_index = catalog_index.write_index
    catalog_index.delete_index(LocalStorage(location))
    monkeypatch.setattr(catalog_index, "write_index", append_and_write)
    assert len(StoreWriter(location).finish()) == ROW_COUNT + 2 * ROWS_PER_PART
    assert has_current_index(location)


def test_index_is_not_written_during_a_repair(location):
    catalog_index.delete_index(storage := LocalStorage(location))
    with hold_lease(storage, "repair"):
        assert StoreWriter(location).finish().finished
    assert catalog_index.read_index(storage) is None


@pytest.mark.parametrize("name", ["part-000007", "batch-000002"])
@pytest.mark.parametrize("is_deleted", [True, False])
def test_lost_manifest_is_named(location, name, is_deleted):
    path = location / name / "zarr.json"
    path.unlink() if is_deleted else path.write_text("{}")
    store = ps.open(location)
    assert store.last(0, [1])[0, 0] == 2
    with pytest.raises(ps.ProbestoreError, match=name):
        store.last(0, [7 * ROWS_PER_PART])
    repair(location)
    with pytest.warns(match="unfinished"):
        assert not ps.open(location).finished


def test_replaced_row_group_is_named(location):
    store = ps.open(location)
    for path in [location / "batch-000004", *(location / f"part-{number:06d}" for number in range(16, 21))]:
        shutil.rmtree(path)
    catalog_index.delete_index(LocalStorage(location))
    append_cloned_parts(location, 2, 2)
    with pytest.raises(CorruptStoreError, match=r"batch-000004/zarr\.json was replaced"):
        store.last(0, [-1])


def test_killed_repair_leaves_no_index(location, monkeypatch):
    def roll_back_and_exit(storage, name):
        storage.delete(name)
        raise KeyboardInterrupt

    (location / "part-000007/zarr.json").write_text("{}")
    monkeypatch.setattr(integrity, "roll_back_commit", roll_back_and_exit)
    with pytest.raises(KeyboardInterrupt):
        repair(location)
    with pytest.warns(match="lacks 1 of 21 parts"):
        ps.open(location)


def test_harvest_recomputes_a_deleted_part_of_an_indexed_store(tiny_engine, store_copy, computed_parts):
    ps.harvest(generate_reviews(60), tiny_engine, store_copy)
    assert (has_current_index(store_copy), computed_parts) == (True, [])
    shutil.rmtree(store_copy / "part-000001")
    assert_no_orphaned_files(ps.harvest(generate_reviews(60), tiny_engine, store_copy))
    assert (has_current_index(store_copy), len(computed_parts)) == (True, 1)
