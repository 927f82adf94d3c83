"""The contract of both cluster types, and failures that occur only on Ray. All tests share one Ray."""

import os
import signal
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import ray
import threadpoolctl
from ray._private.runtime_env import uv_runtime_env_hook

import probestore
from probestore import ProbestoreError
from probestore.cluster import open_cluster, ray_cluster
from probestore.cluster.connection import start_local_ray
from probestore.cluster.dispatcher import MAX_ATTEMPTS
from probestore.errors import ClusterError, CorruptStoreError, InvalidInputError, TransientStorageError
from probestore.store.arrays import CorruptDataError
from probestore.store.storage import LocalStorage
from testing.cluster_helpers import ScriptedWorker, is_first_call, wait_until


@pytest.fixture(scope="module")
def address():
    with ExitStack() as stack:
        with (
            patch.dict(os.environ, OMP_NUM_THREADS="64", OPENBLAS_NUM_THREADS="64"),
            patch.object(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "probestore"]),
        ):
            stack.enter_context(start_local_ray(num_cpus=4))
        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def two_worker_cluster(address):
    """Two workers, each with half of the four CPUs."""
    wait_until(lambda: ray.available_resources().get("CPU") == 4)
    with open_cluster(2, address, device="cpu") as cluster:
        yield cluster


@pytest.fixture(params=["in process", "on Ray"])
def one_worker_cluster(request):
    address = request.getfixturevalue("address") if request.param == "on Ray" else None
    with open_cluster(1, address, device="cpu") as cluster:
        yield cluster


def test_finish_overlaps_next_compute_with_at_most_two_items(one_worker_cluster):
    class Worker:
        def __init__(self):
            self.start_events = [threading.Event() for _ in range(6)]
            self.held_items = set()

        def compute(self, item):
            self.held_items.add(item)
            self.start_events[item].set()
            return item

        def finish(self, item):
            has_overlapped = item == 5 or self.start_events[item + 1].wait(60)
            has_third_started = item < 4 and self.start_events[item + 2].wait(0.05)
            held_count = len(self.held_items)
            self.held_items.remove(item)
            return item, has_overlapped, has_third_started, held_count

    assert list(one_worker_cluster.run(Worker, range(6))) == [
        (item, True, False, 2 if item < 5 else 1) for item in range(6)
    ]


def test_items_are_consumed_lazily_and_cluster_survives_closed_run(one_worker_cluster):
    items = iter(range(1000))
    results = one_worker_cluster.run(ScriptedWorker, items)
    assert next(results)[0] == 0
    results.close()
    assert next(items) <= 4
    assert one_worker_cluster.map(abs, [-1, -2]) == [1, 2]


@pytest.mark.parametrize("error_type", [OSError, TransientStorageError])
def test_transient_errors_are_retried(one_worker_cluster, tmp_path, error_type):
    def fail_once(stage, item=1):
        if item == 1 and is_first_call(tmp_path / stage):
            raise error_type("a transient failure")

    def create_worker():
        fail_once("start")
        return ScriptedWorker(partial(fail_once, "compute"), partial(fail_once, "finish"))

    assert sorted(item for item, _ in one_worker_cluster.run(create_worker, range(4))) == [0, 1, 2, 3]
    assert {path.name for path in tmp_path.iterdir()} == {"start", "compute", "finish"}


@pytest.mark.parametrize(
    ("error", "expected_type", "attempt_count", "message"),
    [
        (ProbestoreError("the disk is full"), ProbestoreError, 1, "^the disk is full"),
        (InvalidInputError("row 3 is empty"), InvalidInputError, 1, "^row 3 is empty"),
        (CorruptDataError(LocalStorage("store"), "part-000000", "is missing"), CorruptStoreError, 1, "is missing"),
        (TransientStorageError("timed out"), TransientStorageError, MAX_ATTEMPTS, f"{MAX_ATTEMPTS} times: timed out"),
        (
            MemoryError("out of\nmemory"),
            ClusterError,
            MAX_ATTEMPTS,
            f"{MAX_ATTEMPTS} times: MemoryError: out of memory",
        ),
    ],
)
def test_persistent_error_is_raised_with_its_type_in_one_line(
    one_worker_cluster, tmp_path, error, expected_type, attempt_count, message
):
    def raise_error(item):
        with open(tmp_path / "attempts", "a") as file:
            file.write("x")
        raise error

    with pytest.raises(expected_type, match=message) as raised:
        one_worker_cluster.map(raise_error, [0])
    assert "\n" not in str(raised.value)
    assert len((tmp_path / "attempts").read_text()) == attempt_count


def test_transient_storage_error_does_not_restart_worker(one_worker_cluster, tmp_path):
    def fail_once(item):
        if is_first_call(tmp_path / "failed"):
            raise TransientStorageError("timed out")

    (process_id,) = one_worker_cluster.broadcast(os.getpid)
    assert list(one_worker_cluster.run(partial(ScriptedWorker, id, fail_once), [0])) == [(0, process_id)]


def test_slow_worker_does_not_block_other_items(two_worker_cluster, tmp_path):
    def block_first_item(item):
        if item == 0:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 19)

    results = dict(
        two_worker_cluster.run(
            partial(ScriptedWorker, block_first_item, lambda item: (tmp_path / str(item)).touch()), range(20)
        )
    )
    assert sorted(results) == list(range(20))
    assert [item for item, process_id in results.items() if process_id == results[0]] == [0]


def test_no_item_is_dispatched_before_all_workers_are_validated(two_worker_cluster, tmp_path):
    def create_worker():
        if not is_first_call(tmp_path / "passed"):
            threading.Event().wait(0.3)
            raise ProbestoreError("cannot see the store")
        return ScriptedWorker(lambda item: (tmp_path / "worked").touch())

    node = ray.nodes()[0]["NodeID"][:8]
    with pytest.raises(ProbestoreError, match=rf"^cannot see the store \(node .+, id {node}\)$"):
        list(two_worker_cluster.run(create_worker, range(9)))
    assert not (tmp_path / "worked").exists()


def test_version_mismatch_is_rejected(two_worker_cluster, monkeypatch):
    installed_version = probestore.__version__
    monkeypatch.setitem(vars(probestore), "__version__", "0.0.0")
    with pytest.raises(
        ProbestoreError, match=rf"driver has probestore 0.0.0 but a worker has {installed_version} \(node "
    ):
        two_worker_cluster.broadcast(os.getpid)


@pytest.mark.parametrize("on_actors", [False, True])
def test_killed_workers_are_replaced(two_worker_cluster, tmp_path, on_actors):
    def kill_process_once(stage, item):
        if item == {"compute": 2, "finish": 7}[stage] and is_first_call(tmp_path / stage):
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    if on_actors:
        results = two_worker_cluster.run(
            partial(ScriptedWorker, partial(kill_process_once, "compute"), partial(kill_process_once, "finish")),
            range(10),
        )
        assert sorted(item for item, _ in results) == list(range(10))
    else:
        assert two_worker_cluster.map(partial(kill_process_once, "compute"), range(10)) == list(range(10))
    assert (tmp_path / "compute").exists()


@pytest.mark.slow
def test_item_that_kills_every_worker_exhausts_retries(two_worker_cluster):
    with pytest.raises(ProbestoreError, match=rf"failed {MAX_ATTEMPTS} times: a worker was lost \(node "):
        list(two_worker_cluster.run(partial(ScriptedWorker, lambda item: os.kill(os.getpid(), signal.SIGKILL)), [0]))


def test_calls_reuse_processes_with_thread_limits_and_user_home(two_worker_cluster):
    def describe_process():
        import torch

        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return os.getpid(), {torch.get_num_threads(), *pools}, Path.home()

    descriptions = two_worker_cluster.broadcast(describe_process)
    assert [description[1:] for description in descriptions] == [({2}, Path.home())] * 2
    process_ids = {description[0] for description in descriptions}
    assert {process_id for _, process_id in two_worker_cluster.run(ScriptedWorker, range(4))} == process_ids
    assert set(two_worker_cluster.map(lambda _: os.getpid(), range(4))) == process_ids
    two_worker_cluster.close()
    wait_until(lambda: not any(map(psutil.pid_exists, process_ids)))
    assert ray.is_initialized()


def test_tasks_return_in_order_and_own_their_arrays(two_worker_cluster, tmp_path):
    def create_array(item):
        (tmp_path / str(item)).touch()
        wait_until((tmp_path / "3").exists if item == 0 else lambda: True)
        return np.full(100_000, item), Path.home(), ray.get_runtime_context().get_actor_id()

    arrays, homes, actors = zip(*two_worker_cluster.map(create_array, range(4)), strict=True)
    assert [array[0] for array in arrays] == [0, 1, 2, 3]
    assert all(array.flags.writeable for array in arrays)
    assert (set(homes), set(actors)) == ({Path.home()}, {None})


def test_unpicklable_function_is_rejected(two_worker_cluster):
    with pytest.raises(ProbestoreError, match=r"cannot be sent.*lock"):
        two_worker_cluster.map(partial(print, threading.Lock()), [0])


def test_missing_resources_are_reported_after_timeout(address, monkeypatch):
    monkeypatch.setattr(ray_cluster, "RESOURCE_TIMEOUT_SECONDS", 0.3)
    message = "2 workers with 1 A400 GPU each, but there is capacity for 0: the cluster has 1 node with 4 CPUs"
    with pytest.raises(ClusterError, match=message), open_cluster(2, address, "A400") as cluster:
        cluster.broadcast(os.getpid)


def test_uv_run_uploads_no_directory(address):
    assert not {"working_dir", "py_executable"} & ray.get_runtime_context().runtime_env.keys()


@pytest.mark.parametrize(("device", "has_warning"), [("auto", True), ("cpu", False)])
def test_cpus_are_never_chosen_silently(address, caplog, device, has_warning):
    with open_cluster(1, address, device=device) as cluster:
        assert cluster.map(abs, [-1]) == [1]
    assert ("the workers run on CPUs" in caplog.text) == has_warning


def test_second_address_is_rejected(address):
    with pytest.raises(ProbestoreError, match="already connected"), open_cluster(address="127.0.0.1:1") as cluster:
        cluster.broadcast(os.getpid)
