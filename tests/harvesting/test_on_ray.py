import os
import random
import signal
import threading
import time

import psutil
import pytest
import torch

import probestore as ps
from probestore.cluster import open_cluster
from probestore.harvesting import partitioner
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, read_shards


@pytest.fixture(scope="module")
def cluster():
    with open_cluster(workers=2, device="cpu") as ray_cluster:
        yield ray_cluster


def test_two_workers_write_the_same_parts_as_one(cluster, tiny_model_directory, reference_store, tmp_path, small_parts):
    store = ps.harvest(generate_reviews(60), tiny_model_directory, tmp_path, cluster=cluster, device="cpu")
    assert read_shards(store).keys() == read_shards(reference_store).keys()
    assert store.records.equals(reference_store.records)
    torch.testing.assert_close(store.mean([0, 2]), reference_store.mean([0, 2]), rtol=1e-2, atol=1e-2)
    assert_no_orphaned_files(store)


def test_workers_plan_row_groups_as_one_process_does(cluster, tiny_model_directory, tiny_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("probestore.data.row_groups.MAX_GROUP_ROWS", 7)
    texts, options = generate_reviews(50), {"template": "Rate: {{ text }}", "window": 32, "device": "cpu"}
    with pytest.raises(ps.InvalidInputError, match="row 44"):
        ps.harvest(
            [*texts[:44], {"label": 1}, *texts[45:]], tiny_model_directory, tmp_path / "two", cluster=cluster, **options
        )
    assert len(list(tmp_path.glob("two/batch-*"))) == 6
    store = ps.harvest(texts, tiny_model_directory, tmp_path / "two", cluster=cluster, **options)
    expected = ps.harvest(texts, tiny_engine, tmp_path / "one", **options)
    assert read_shards(store).keys() == read_shards(expected).keys()
    assert store.records.equals(expected.records)
    torch.testing.assert_close(store.last(2), expected.last(2), rtol=1e-2, atol=1e-2)


def test_two_workers_sample_as_one_does(cluster, tiny_model_directory, tiny_engine, tmp_path, small_parts):
    prompts, options = ["Same prompt"] * 60, {"max_new_tokens": 6, "temperature": 1.5, "layers": 0, "device": "cpu"}
    store = ps.harvest(prompts, tiny_model_directory, tmp_path / "two", cluster=cluster, **options)
    expected = ps.harvest(prompts, tiny_engine, tmp_path / "one", **options)
    assert store.records["completion_ids"].equals(expected.records["completion_ids"])


def test_workers_score_a_store(cluster, reference_store):
    probe = (torch.randn(2, 32, generator=torch.manual_seed(0)), torch.ones(2), 1)
    assert torch.equal(reference_store.score(*probe, cluster=cluster), reference_store.score(*probe))
    assert torch.equal(
        reference_store.score(*probe, "all", cluster=cluster).distinct, reference_store.score(*probe, "all").distinct
    )


def test_worker_error_names_the_corrupt_part(cluster, store_copy):
    next(store_copy.glob("part-000001/*-last/c.*")).unlink()
    with pytest.raises(ps.ProbestoreError, match="damaged: part-000001"):
        ps.open(store_copy).score(torch.ones(1, 32), torch.ones(1), 0, cluster=cluster)


@pytest.mark.slow
def test_killed_workers_are_replaced(cluster, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(partitioner, "COMPUTED_TOKENS", 100)
    expected_store = ps.harvest(
        generate_reviews(400), tiny_model_directory, tmp_path / "undisturbed", cluster=cluster, device="cpu"
    )
    part_count = expected_store.get_summary()["parts"]

    def kill_after_part_starts(pid, part, delay, killed):
        deadline = time.monotonic() + 120
        while not part.exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
        killed.append(not (part.parent / f"part-{part_count - 1:06d}" / "zarr.json").exists())

    for seed in range(2):
        rng, store_path, killed = random.Random(seed), tmp_path / str(seed), []
        pids = cluster.broadcast(os.getpid)
        assert set(pids) <= {child.pid for child in psutil.Process().children(recursive=True)}
        kill_arguments = [
            (pid, store_path / f"part-{rng.randrange(part_count // 2):06d}", rng.random() / 50, killed) for pid in pids
        ]
        threads = [threading.Thread(target=kill_after_part_starts, args=arguments) for arguments in kill_arguments]
        for thread in threads:
            thread.start()
        store = ps.harvest(generate_reviews(400), tiny_model_directory, store_path, cluster=cluster, device="cpu")
        for thread in threads:
            thread.join()
        assert killed == [True, True]
        assert read_shards(store) == read_shards(expected_store)
        assert_no_orphaned_files(store)
