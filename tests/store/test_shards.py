"""Arrays of several shards, and the threads that write them."""

import shutil
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr

import probestore as ps
from probestore.config import HarvestConfig
from probestore.errors import CorruptStoreError
from probestore.harvesting.api import plan_harvest
from probestore.store import arrays, manifests
from probestore.store.integrity import repair_store, verify_store
from probestore.store.manifests import ArrayPayload, commit_manifest
from probestore.store.storage import LocalStorage
from probestore.store.writer import StoreWriter
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, read_shards, snapshot_directory

OPTIONS = {"hook_points": "residual,mlp_hidden", "store_dtype": "int8", "max_new_tokens": 2, "checkpoints": "all"}


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(arrays, "SHARD_BYTES", 1024)
    monkeypatch.setattr(manifests, "MIN_THREADED_WRITE_BYTES", 0)
    monkeypatch.setattr(manifests, "get_thread_count", lambda: 4)


@pytest.mark.parametrize(
    ("layer_count", "layer_mebibytes", "expected"), [(32, 32, 32), (30, 4.5, 3), (7, 20, 1), (1, 999, 1)]
)
def test_shards_divide_the_layers(layer_count, layer_mebibytes, expected):
    assert arrays.count_shards(layer_count, int(layer_mebibytes * 2**20)) == expected


@pytest.mark.parametrize("is_compressed", [False, True])
def test_files_do_not_depend_on_the_thread_count(tmp_path, monkeypatch, small_shards, is_compressed):
    values = np.random.default_rng(0).integers(0, 9, (6, 50, 8), np.int16)[:, :41]
    payloads = dict.fromkeys(["activations", "last"], ArrayPayload(values, is_compressed, can_split=True))
    monkeypatch.setattr(manifests.secrets, "token_hex", lambda _: "0" * 16)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 200)
    for thread_count in (1, 2, 5):
        monkeypatch.setattr(manifests, "get_thread_count", lambda count=thread_count: count)
        manifest = commit_manifest(LocalStorage(tmp_path / str(thread_count)), "part-000000", {}, payloads)
        assert snapshot_directory(tmp_path / str(thread_count)) == snapshot_directory(tmp_path / "1")
    assert len(manifest.arrays["last"].shards) == 3
    assert np.array_equal([manifest.open_layer("last", index).read_all() for index in range(6)], values)
    assert np.array_equal(zarr.open_array(tmp_path / "5" / manifest.arrays["last"].path)[:], values)


def test_shards_are_written_concurrently(tmp_path, monkeypatch, small_shards):
    barrier, write = threading.Barrier(4, timeout=30), LocalStorage.write

    def write_together(self, key, buffers):
        if "/c." in key:
            barrier.wait()
        write(self, key, buffers)

    monkeypatch.setattr(LocalStorage, "write", write_together)
    payloads = dict.fromkeys(["activations", "last"], ArrayPayload(np.ones((2, 16, 16)), can_split=True))
    assert commit_manifest(LocalStorage(tmp_path), "part-000000", {}, payloads).is_committed_attempt


def test_failed_shard_leaves_no_files(tmp_path, monkeypatch, small_shards):
    write = LocalStorage.write

    def fail_second_shard(self, key, buffers):
        if key.endswith("c.1.0.0"):
            raise OSError(28, "No space left on device")
        write(self, key, buffers)

    monkeypatch.setattr(LocalStorage, "write", fail_second_shard)
    payloads = dict.fromkeys(["activations", "last"], ArrayPayload(np.ones((8, 16, 16)), can_split=True))
    with pytest.raises(ps.ProbestoreError, match=r"cannot write part-000000.*No space"):
        commit_manifest(LocalStorage(tmp_path), "part-000000", {}, payloads)
    assert not snapshot_directory(tmp_path)


def test_view_of_leading_tokens_is_not_copied(tmp_path):
    values = np.ones((4, 1100, 1024), np.float32)[:, :1024]
    tracemalloc.start()
    try:
        arrays.write_array(LocalStorage(tmp_path), "activations", values, False, {})
        assert tracemalloc.get_traced_memory()[1] < values[0].nbytes / 2
    finally:
        tracemalloc.stop()


def test_every_file_of_a_part_is_verified_and_counted(tiny_engine, tmp_path, small_shards):
    prompts, storage = generate_reviews(3), LocalStorage(tmp_path)
    estimate = plan_harvest(prompts, tiny_engine, tmp_path, harvest_config=HarvestConfig(**OPTIONS)).estimate()
    store = ps.harvest(prompts, tiny_engine, tmp_path, **OPTIONS)
    assert_no_orphaned_files(store)
    assert estimate.file_count == store.get_summary()["files"]
    files = snapshot_directory(tmp_path / "part-000000")
    assert any(key.endswith("mlp_hidden-activations/c.1.0.0") for key in files)
    for key, data in files.items():
        path = tmp_path / "part-000000" / key
        for corrupt_data in (data[:-1], bytes([data[0] ^ 1]) + data[1:], data + b"x"):
            path.write_bytes(corrupt_data)
            (issue,) = verify_store(storage)
            assert issue.message.startswith(f"part-000000/{key}")
        assert repair_store(storage, [issue]) == ({"part-000000"}, set())
        assert path.read_bytes() == data


@pytest.mark.parametrize("array_name", ["activations", "token_scales", "channel_statistics"])
def test_missing_int8_data_is_an_error_until_it_is_harvested_again(tiny_engine, tmp_path, small_shards, array_name):
    options = OPTIONS | {"hook_points": "mlp_hidden"}
    store = ps.harvest(generate_reviews(3), tiny_engine, tmp_path, **options)
    expected, weights = read_shards(store), np.ones((1, store.widths["mlp_hidden"]))
    max(tmp_path.glob(f"part-000000/*-{array_name}/c.*")).unlink()
    for read_states in (
        lambda: store.activations(0, -1, hook_point="mlp_hidden"),
        lambda: store.mean(-1, hook_point="mlp_hidden"),
        lambda: store.score(weights, None, -1, "all", hook_point="mlp_hidden"),
        lambda: list(store.token_batches(-1, hook_point="mlp_hidden")),
    ):
        with pytest.raises(CorruptStoreError, match=f"part-000000/.*{array_name}/c.* is missing"):
            read_states()
    repair_store(LocalStorage(tmp_path), verify_store(LocalStorage(tmp_path)))
    assert read_shards(ps.harvest(generate_reviews(3), tiny_engine, tmp_path, **options)) == expected


def test_dimension_names_agree_on_sizes(tiny_engine, tmp_path):
    ps.harvest(generate_reviews(3), tiny_engine, tmp_path, **OPTIONS | {"checkpoints": [1]})
    sizes, part = {}, zarr.open_group(tmp_path / "part-000000", mode="r")
    names = {path.partition("-")[2]: array.metadata.dimension_names for path, array in part.arrays()}
    assert names["activations"] == ("layer", "token", "channel")
    assert names["mlp_hidden-last"] == ("layer", "row", "mlp_hidden_channel")
    for _, array in part.arrays():
        for name, size in zip(array.metadata.dimension_names, array.shape, strict=True):
            assert sizes.setdefault(name, size) == size


def test_metadata_of_format_1_is_restored_without_dimension_names(tmp_path):
    location = shutil.copytree(Path(__file__).parent / "fixtures" / "v1.zarr", tmp_path / "store")
    expected = snapshot_directory(location)
    for path in location.glob("part-000000/*/zarr.json"):
        path.unlink()
    repair_store(LocalStorage(location), verify_store(LocalStorage(location)))
    assert snapshot_directory(location) == expected


def test_format_1_store_grows_without_splitting_arrays(tiny_engine, tmp_path, small_shards):
    settings = plan_harvest(generate_reviews(3), tiny_engine, tmp_path).settings
    StoreWriter(tmp_path).create(settings, tiny_engine.source.identity, [], rendering_version=1)
    store = ps.harvest(generate_reviews(3), tiny_engine, tmp_path)
    assert store.get_summary()["version"] == 1
    assert {path.name for path in tmp_path.glob("part-*/*-activations/c.*")} == {"c.0.0.0"}
