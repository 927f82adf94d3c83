import contextlib
import errno
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import probestore as ps
from probestore.cluster import open_cluster
from probestore.errors import ClusterError, ModelMismatchError
from probestore.harvesting.api import plan_harvest
from probestore.harvesting.worker import HarvestWorker
from probestore.store.manifests import ArrayPayload, commit_manifest, delete_uncommitted_attempts
from probestore.store.storage import LocalStorage
from probestore.store.writer import PartWriter, StoreWriter
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, read_shards, snapshot_directory


def run_trials(model, directory, **counts):
    command = [sys.executable, "-m", "testing.interrupted_harvests", model, directory, json.dumps(counts)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    process = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    print(process.stdout)
    return json.loads(process.stdout)


def test_kills_interrupts_and_concurrent_runs_keep_each_row_once(tiny_model_directory, tmp_path):
    outcomes = run_trials(tiny_model_directory, tmp_path, SIGKILL=8, SIGINT=3, twice=2)
    # Each trial verifies its resumed store. These check that the signals left work to resume.
    part_count = outcomes["twice"]["part_count"]
    assert min(outcomes["SIGKILL"]["committed_part_counts"]) < part_count
    assert outcomes["twice"]["committed_part_counts"] == [part_count] * 2


@pytest.mark.slow
def test_100_kills_keep_each_row_once(tiny_model_directory, tmp_path):
    outcomes = run_trials(tiny_model_directory, tmp_path, SIGKILL=100, SIGINT=20, twice=20)
    assert len(set(outcomes["SIGKILL"]["committed_part_counts"])) >= 4  # the kills covered several stages


def test_resume_after_disk_full_on_third_part(
    tiny_engine, reference_store, tmp_path, small_parts, computed_parts, monkeypatch
):
    write = LocalStorage.write

    def write_until_disk_full(storage, key, buffers):
        write(storage, key, buffers)
        if key.startswith("part-") and key >= "part-000002" and "activations/c" in key:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(ps.ProbestoreError, match=r"part-000002 .* No space left"):
        patch.setattr(LocalStorage, "write", write_until_disk_full)
        ps.harvest(generate_reviews(60), tiny_engine, tmp_path)
    assert snapshot_directory(tmp_path / "part-000002") == {}
    computed_parts.clear()
    store = ps.harvest(generate_reviews(60), tiny_engine, tmp_path)
    assert len(computed_parts) == store.get_summary()["parts"] - 2
    assert read_shards(store) == read_shards(reference_store)
    assert_no_orphaned_files(store)


def commit_attempt(storage, value):
    return commit_manifest(storage, "part-000000", {}, {"last": ArrayPayload(np.full(3, value))})


def test_files_and_directories_are_flushed_before_commit(tmp_path, monkeypatch):
    flushed, link, before_link = set(), os.link, set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "link", lambda *paths: (before_link.update(flushed), flushed.clear(), link(*paths)))
    commit_attempt(LocalStorage(tmp_path), 1)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= before_link
    assert (tmp_path / "part-000000").stat().st_ino in flushed


def test_second_commit_changes_no_file(tmp_path):
    assert commit_attempt(LocalStorage(tmp_path), 1).is_committed_attempt
    expected_files, second = snapshot_directory(tmp_path), commit_attempt(LocalStorage(tmp_path), 2)
    assert (second.is_committed_attempt, second.open_layer("last").read_all().tolist()) == (False, [1, 1, 1])
    assert snapshot_directory(tmp_path) == expected_files


@pytest.mark.parametrize("error", [OSError("the reply was lost"), KeyboardInterrupt()])
def test_error_between_commit_and_response_keeps_the_data(tmp_path, monkeypatch, error):
    create = LocalStorage.set_if_not_exists

    def create_then_fail(*args):
        create(*args)
        raise error

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(LocalStorage, "set_if_not_exists", create_then_fail)
        assert commit_attempt(LocalStorage(tmp_path), 1).is_committed_attempt
    assert commit_attempt(LocalStorage(tmp_path), 2).open_layer("last").read_all().tolist() == [1, 1, 1]


def test_writer_whose_files_were_deleted_returns_the_concurrent_commit(tmp_path, monkeypatch):
    def commit_concurrently(storage, keys):
        monkeypatch.undo()
        delete_uncommitted_attempts(storage, [commit_attempt(storage, 1)])
        storage.flush(keys)

    monkeypatch.setattr(LocalStorage, "flush", commit_concurrently)
    assert commit_attempt(LocalStorage(tmp_path), 2).open_layer("last").read_all().tolist() == [1, 1, 1]
    assert len(snapshot_directory(tmp_path)) == 3


def test_rows_of_a_concurrent_writer_are_matched(tiny_engine, store_copy):
    second = plan_harvest(generate_reviews(80), tiny_engine, store_copy)
    ps.harvest(generate_reviews(70), tiny_engine, store_copy)
    with open_cluster(1) as cluster:
        assert second.run(cluster).records["prompt"].to_pylist() == generate_reviews(80)


def test_conflicting_concurrent_run_leaves_the_store_unchanged(tiny_engine, tmp_path, monkeypatch):
    first, second = (plan_harvest(generate_reviews(5, seed), tiny_engine, tmp_path) for seed in (0, 1))
    with open_cluster(1) as cluster:
        with monkeypatch.context() as patch, pytest.warns(match="unfinished"):
            patch.setattr(PartWriter, "is_committed", lambda writer, part: True)  # planned, with no part begun
            first.run(cluster)
        expected_files = snapshot_directory(tmp_path)
        with pytest.raises(ps.ProbestoreError, match="is not the one stored"):
            second.run(cluster)
    assert snapshot_directory(tmp_path) == expected_files


def test_worker_validates_its_store_and_model(tiny_engine, reference_store, tmp_path):
    writer = StoreWriter(reference_store.location).create_part_writer()
    other_store = ps.harvest(generate_reviews(2), tiny_engine, tmp_path / "other").location
    for location in (tmp_path / "absent", other_store):
        with pytest.raises(ClusterError, match="cannot see the store"):
            HarvestWorker(replace(writer, storage=LocalStorage(location)), tiny_engine, "cpu", None)
    metadata = replace(writer.metadata, model=replace(writer.metadata.model, weights_hash="other"))
    with pytest.raises(ModelMismatchError, match="is not the model that the driver has"):
        HarvestWorker(replace(writer, metadata=metadata), tiny_engine, "cpu", None)
