import random
import shutil

import pytest

import probestore as ps
from probestore.errors import CorruptStoreError
from probestore.store.integrity import repair_store, verify_store
from probestore.store.storage import LocalStorage
from testing.store_helpers import (
    assert_no_orphaned_files,
    generate_reviews,
    is_bitwise_equal,
    read_shards,
    snapshot_directory,
)


def flip_bit(path, byte_index=None):
    data = bytearray(path.read_bytes())
    bit = random.Random(path.name).randrange(8 * len(data)) if byte_index is None else 8 * byte_index
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": flip_bit,
    "flipped at the end": lambda path: flip_bit(path, -6),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"x"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_verify_detects_corruption_of_any_file(tiny_engine, tmp_path, corruption):
    ps.harvest(generate_reviews(4), tiny_engine, tmp_path)
    ps.harvest({"text": generate_reviews(4), "label": [0, 1, 0, 1]}, tiny_engine, tmp_path)
    files = snapshot_directory(tmp_path)
    assert len(files) == 20
    for key, data in files.items():
        CORRUPTIONS[corruption](tmp_path / key)
        (issue,) = verify_store(LocalStorage(tmp_path))
        assert issue.message.startswith(key)
        (tmp_path / key).write_bytes(data)
    assert verify_store(LocalStorage(tmp_path)) == []


@pytest.mark.parametrize("corruption", ["deleted", "emptied", "truncated", "zeroed"])
def test_corrupt_shard_never_reads_as_zeros(store_copy, corruption):
    for shard in store_copy.glob("part-000002/*/c.0.0.0"):
        CORRUPTIONS[corruption](shard)
    store = ps.open(store_copy)
    for read in (store.last, store.mean, lambda layer: list(store.token_batches(layer))):
        with pytest.raises(CorruptStoreError, match="damaged: part-000002"):
            read(0)


def test_flipped_bit_affects_only_its_layer(store_copy, reference_store):
    flip_bit(next(store_copy.glob("part-000001/*-last/c.0.0.0")), 10)
    store = ps.open(store_copy)
    with pytest.raises(ps.ProbestoreError, match=r"part-000001.* fails its checksum"):
        store.score([[1.0] * 32], [0.0], layer=0)
    assert is_bitwise_equal(store.last(1), reference_store.last(1))


@pytest.mark.parametrize(
    ("pattern", "recomputed_part_count"),
    [
        ("part-000001/*-activations/c.*", 1),
        ("part-000001/*-index/zarr.json", 0),
        ("part-000001/*-last/zarr.json", 0),
        ("part-000001/zarr.json", None),
        ("batch-000000/*-plan/c.*", 0),
        ("batch-000000/zarr.json", 0),
        ("zarr.json", 0),
    ],
)
@pytest.mark.parametrize("corruption", ["deleted", "flipped"])
def test_repair_recomputes_only_corrupt_parts(
    tiny_engine, reference_store, store_copy, computed_parts, pattern, recomputed_part_count, corruption
):
    CORRUPTIONS[corruption](next(store_copy.glob(pattern)))
    repair_store(LocalStorage(store_copy), verify_store(LocalStorage(store_copy)))
    store = ps.harvest(generate_reviews(60), tiny_engine, store_copy)
    # A part without a manifest is not committed, but a corrupt manifest is rebuilt.
    assert len(computed_parts) == (corruption == "deleted" if recomputed_part_count is None else recomputed_part_count)
    assert read_shards(store) == read_shards(reference_store)
    assert verify_store(LocalStorage(store_copy)) == []
    assert_no_orphaned_files(store)


def test_repair_deletes_uncommitted_row_group(store_copy):
    (store_copy / "batch-000001" / "0123456789abcdef-plan").mkdir(parents=True)
    assert ps.open(store_copy).finished
    repair_store(LocalStorage(store_copy), verify_store(LocalStorage(store_copy)))
    assert verify_store(LocalStorage(store_copy)) == []


def test_later_row_groups_survive_repair_of_an_earlier_one(tiny_engine, store_copy, computed_parts):
    expected_activations = ps.harvest(generate_reviews(9, seed=1), tiny_engine, store_copy, append=True).last(0)
    flip_bit(next(store_copy.glob("batch-000000/*-inputs/c.*")))
    repair_store(LocalStorage(store_copy), verify_store(LocalStorage(store_copy)))
    computed_parts.clear()
    assert is_bitwise_equal(ps.harvest(generate_reviews(60), tiny_engine, store_copy).last(0), expected_activations)
    assert computed_parts == []


def test_unplanned_parts_are_not_reused_for_other_rows(tiny_engine, store_copy):
    shutil.rmtree(store_copy / "batch-000000")
    with pytest.warns(match="lacks the plan of some rows"):
        assert len(ps.open(store_copy)) == 0
    with pytest.raises(ps.ProbestoreError, match="was written for other rows"):
        ps.harvest(generate_reviews(60, seed=1), tiny_engine, store_copy)


def test_unfinished_store_warns_and_reads_finished_rows(store_copy, reference_store):
    (store_copy / "part-000003" / "zarr.json").unlink()
    with pytest.warns(match=r"unfinished: it lacks 1 of \d+ parts"):
        store = ps.open(store_copy)
    assert "unfinished" in repr(store)
    assert 0 < len(store.finished_rows) < 60
    assert is_bitwise_equal(store.last(0, store.finished_rows), reference_store.last(0, store.finished_rows))
    with pytest.raises(ps.ProbestoreError, match="part-000003 has not been harvested"):
        store.last(0)
