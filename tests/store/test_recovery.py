"""Repairing manifests whose attributes were overwritten through Zarr."""

import shutil

import pytest
import zarr

import probestore as ps
from probestore.errors import CorruptStoreError
from probestore.store import arrays
from probestore.store.integrity import repair_store, verify_store
from probestore.store.storage import LocalStorage
from testing.store_helpers import generate_reviews, read_shards, snapshot_directory


def overwrite_attributes(location, *names):
    for name in names:
        zarr.open_group(location / name, mode="r+").attrs.put({"annotation": "mine"})


def run_repair(location):
    return repair_store(LocalStorage(location), verify_store(LocalStorage(location)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": "last", "store_dtype": "float16"},
        {"max_new_tokens": 3, "checkpoints": [1, 2], "compress": True},
        {
            "hook_points": "mlp_hidden,model.layers.*.mlp",
            "store_dtype": "int8",
            "max_new_tokens": 3,
            "checkpoints": "all",
        },
    ],
)
def test_part_manifest_is_rebuilt_byte_for_byte(tiny_engine, tmp_path, small_parts, monkeypatch, options):
    monkeypatch.setattr(arrays, "SHARD_BYTES", 4096)
    ps.harvest(generate_reviews(20), tiny_engine, tmp_path, **options)
    expected = snapshot_directory(tmp_path)
    part_names = {path.name for path in tmp_path.glob("part-*")}
    overwrite_attributes(tmp_path, "", *part_names)
    assert run_repair(tmp_path) == ({"zarr.json", *part_names}, set())
    assert snapshot_directory(tmp_path) == expected


@pytest.mark.parametrize("fault", ["truncated shard", "missing array", "other rows"])
def test_part_with_invalid_arrays_is_not_rebuilt(tiny_engine, tmp_path, fault):
    for seed in (0, 1):
        ps.harvest(generate_reviews(4, seed), tiny_engine, tmp_path / str(seed))
    location = tmp_path / "0"
    shard = next(location.glob("part-000000/*-activations/c.*"))
    if fault == "truncated shard":
        shard.write_bytes(shard.read_bytes()[:-9])
    elif fault == "missing array":
        shutil.rmtree(shard.parent)
    else:
        shutil.rmtree(location / "part-000000")
        shutil.move(tmp_path / "1" / "part-000000", location)
    overwrite_attributes(location, "part-000000")
    (issue,) = verify_store(LocalStorage(location))
    assert "a repair deletes part-000000 with all of its arrays, which loses its rows' activations" in issue.message
    assert run_repair(location) == (set(), {"part-000000"})


def test_parts_survive_the_loss_of_their_row_group(tiny_engine, store_copy, reference_store, computed_parts):
    overwrite_attributes(store_copy, "batch-000000", "part-000001")
    row_group_issue, part_issue = verify_store(LocalStorage(store_copy))
    assert "loses its rows' plan, input columns" in row_group_issue.message
    assert "a repair keeps its arrays" in part_issue.message
    assert run_repair(store_copy) == (set(), {"batch-000000"})
    with pytest.raises(CorruptStoreError, match="verify --repair"):
        ps.harvest(generate_reviews(60), tiny_engine, store_copy)
    assert run_repair(store_copy) == ({"part-000001"}, set())
    assert read_shards(ps.harvest(generate_reviews(60), tiny_engine, store_copy)) == read_shards(reference_store)
    assert computed_parts == []


def test_repair_deletes_nothing_if_both_copies_of_the_settings_are_lost(store_copy):
    overwrite_attributes(store_copy, "", "batch-000000")
    expected = snapshot_directory(store_copy)
    with pytest.raises(CorruptStoreError, match="both copies of its settings"):
        run_repair(store_copy)
    assert snapshot_directory(store_copy) == expected
