"""A repair deletes only values that are damaged, and never under a writer."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import zarr

import probestore as ps
from probestore.errors import TransientStorageError
from probestore.store.integrity import repair_store, verify_store
from probestore.store.leases import hold_lease
from probestore.store.storage import LocalStorage
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, is_bitwise_equal, snapshot_directory


def run_repair(location):
    return repair_store(LocalStorage(location), verify_store(LocalStorage(location)))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_added_zarr_attributes_are_not_corruption(store_copy, reference_store):
    root = zarr.open_group(store_copy, mode="r+")
    part = root["part-000001"]
    for node in (root, root["batch-000000"], part, *(array for _, array in part.arrays())):
        node.attrs["annotation"] = "mine"
    zarr.consolidate_metadata(store_copy)
    expected = snapshot_directory(store_copy)
    assert verify_store(LocalStorage(store_copy)) == []
    assert run_repair(store_copy) == (set(), set())
    assert snapshot_directory(store_copy) == expected
    assert is_bitwise_equal(ps.open(store_copy).last(0), reference_store.last(0))


def test_metadata_and_extended_shards_are_restored(store_copy):
    expected = snapshot_directory(store_copy)
    zarr.open_array(next(store_copy.glob("part-000001/*-last")), mode="r+").attrs.put({"other": 1})
    zarr.open_group(store_copy, mode="r+").attrs["id"] = "other"
    with next(store_copy.glob("part-000002/*-last/c.*")).open("ab") as shard:
        shard.write(b"more")
    assert run_repair(store_copy) == ({"zarr.json", "part-000001", "part-000002"}, set())
    assert snapshot_directory(store_copy) == expected


def test_short_reads_are_continued(store_copy, reference_store, monkeypatch):
    expected, preadv = reference_store.last(0), os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda descriptor, buffers, offset: preadv(descriptor, [buffers[0][:700]], offset)
    )
    assert verify_store(LocalStorage(store_copy)) == []
    assert is_bitwise_equal(ps.open(store_copy).last(0), expected)


def test_early_end_of_an_intact_file_is_a_read_error(store_copy, monkeypatch):
    monkeypatch.setattr(os, "preadv", lambda *arguments: 0)
    with pytest.raises(TransientStorageError, match=r"cannot read .* before the end of the file"):
        verify_store(LocalStorage(store_copy))


def test_unconfirmed_corruption_is_not_repaired(store_copy):
    expected, shard = snapshot_directory(store_copy), next(store_copy.glob("part-000001/*-last/c.*"))
    data = shard.read_bytes()
    shard.write_bytes(bytes(len(data)))
    issues = verify_store(LocalStorage(store_copy))
    shard.write_bytes(data)
    assert len(issues) == 1
    assert repair_store(LocalStorage(store_copy), issues) == (set(), set())
    assert snapshot_directory(store_copy) == expected


def test_repair_and_harvest_exclude_each_other(tiny_engine, store_copy, monkeypatch):
    with hold_lease(LocalStorage(store_copy), "repair"):
        assert len(ps.harvest(generate_reviews(60), tiny_engine, store_copy)) == 60  # writes nothing
        with pytest.raises(ps.ProbestoreError, match="in use by a repair"):
            ps.harvest(generate_reviews(62), tiny_engine, store_copy)
    harvest, errors = tiny_engine.harvest, []

    def repair_then_harvest(*arguments):
        with pytest.raises(ps.ProbestoreError, match="in use by a harvest") as error:
            run_repair(store_copy)
        errors.append(error)
        return harvest(*arguments)

    monkeypatch.setattr(tiny_engine, "harvest", repair_then_harvest)
    assert_no_orphaned_files(ps.harvest(generate_reviews(62), tiny_engine, store_copy))
    assert errors


def test_killed_writer_does_not_block_repair(tiny_engine, store_copy):
    script = (
        "import sys; from probestore.store.leases import hold_lease\n"
        "from probestore.store.storage import LocalStorage\n"
        "with hold_lease(LocalStorage(sys.argv[1]), 'writer'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, store_copy], cwd=Path(__file__).parents[2], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(ps.ProbestoreError, match=f"process {writer.pid} "):
            run_repair(store_copy)
        writer.kill()
    assert run_repair(store_copy) == (set(), set())
    assert_no_orphaned_files(ps.harvest(generate_reviews(60), tiny_engine, store_copy))


def test_lease_from_another_machine_expires(store_copy):
    lease_path = store_copy / "0123456789abcdef-writer"
    lease_path.write_text(json.dumps({"host": "node7", "pid": 1, "expires": time.time() + 300}))
    with pytest.raises(ps.ProbestoreError, match=r"on node7.*expires in"):
        run_repair(store_copy)
    lease_path.write_text(json.dumps({"host": "node7", "pid": 1, "expires": time.time() - 1}))
    assert run_repair(store_copy) == (set(), set())
