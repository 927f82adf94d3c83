"""A cluster of several nodes: a head without GPUs, and nodes that declare them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, islice

import pytest
import ray
import torch
from ray.autoscaler.v2.sdk import get_cluster_resource_state

import probestore as ps
from probestore import ProbestoreError
from probestore.cluster import dispatcher, open_cluster, ray_cluster
from probestore.harvesting import partitioner
from testing.cluster_helpers import ScriptedWorker, wait_until
from testing.hub_mock import serve_model
from testing.ray_nodes import start_loopback_nodes

PROMPTS = [f"{number} is the row that this prompt is about" for number in range(300)]


@pytest.fixture(scope="module")
def nodes():
    with start_loopback_nodes(num_cpus=1, num_gpus=0) as nodes:
        yield nodes


def get_node_id():
    return ray.get_runtime_context().get_node_id()


def get_placement():
    return get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]


def test_workers_are_placed_on_requested_gpus(nodes):
    with nodes.add_node(gpu_count=2, cpu_count=4) as a40_node, nodes.add_node(accelerator="T4"):
        with open_cluster(address=nodes.address, accelerator="A40") as cluster:
            placements = cluster.broadcast(get_placement)
            assert sorted(placements) == [(a40_node.node_id, "0", "2"), (a40_node.node_id, "1", "2")]
            assert set(cluster.map(lambda _: get_placement(), range(4))) == set(placements)
        with open_cluster(address=nodes.address, gpus_per_worker=2) as cluster:
            assert cluster.broadcast(get_placement) == [(a40_node.node_id, "0,1", "4")]


def count_demanded_gpus():
    """Read the demand that an autoscaler would read."""
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    assert not any(constraint.resource_requests for constraint in state.cluster_resource_constraints)
    return sum(entry.count * entry.request.resources_bundle["GPU"] for entry in state.pending_resource_requests)


def collect_process_ids(results, process_count):
    process_ids = set()
    wait_until(lambda: process_ids.add(next(results)[1]) or len(process_ids) == process_count)
    return process_ids


@pytest.mark.slow
def test_demand_grows_a_cluster_from_zero_gpu_nodes_and_is_withdrawn(nodes, caplog):
    with ThreadPoolExecutor(1) as pool, open_cluster(3, nodes.address, "A40") as cluster:
        first_call = pool.submit(cluster.broadcast, get_placement)
        wait_until(lambda: count_demanded_gpus() == 3)
        with nodes.add_node(cpu_count=2) as first_node:
            assert first_call.result() == [(first_node.node_id, "0", "2")]
            next(results := cluster.run(ScriptedWorker, count()))
            wait_until(lambda: count_demanded_gpus() == 2)
            with nodes.add_node():
                collect_process_ids(results, 2)
                wait_until(lambda: count_demanded_gpus() == 1)
                results.close()
                wait_until(lambda: count_demanded_gpus() == 0)
    assert "Waiting up to 600 s for a node to join: requested 3 workers with 1 A40 GPU each" in caplog.text


@pytest.mark.slow
def test_later_node_joins_without_a_worker_count(nodes, monkeypatch):
    monkeypatch.setattr(dispatcher, "GROWTH_CHECK_INTERVAL_SECONDS", 0.1)
    with nodes.add_node(), open_cluster(address=nodes.address) as cluster:
        next(results := cluster.run(ScriptedWorker, count()))
        with nodes.add_node():
            process_ids = collect_process_ids(results, 2)
            results.close()
    assert len(process_ids) == 2


@pytest.mark.slow
def test_workers_share_a_gpu(nodes):
    def get_shares():
        from probestore.memory_limits import colocated_workers

        return *get_placement(), colocated_workers.per_node, colocated_workers.per_gpu

    with nodes.add_node() as node, open_cluster(address=nodes.address, gpus_per_worker=0.5) as cluster:
        assert cluster.broadcast(get_shares) == [(node.node_id, "0", "1", 2, 2)] * 2


def test_items_of_lost_node_are_reassigned(nodes, tmp_path):
    with nodes.add_node(), nodes.add_node() as failing_node, open_cluster(address=nodes.address) as cluster:
        failing_node_id = failing_node.node_id

        def block_on_failing_node(item):
            if get_node_id() == failing_node_id:
                (tmp_path / "stalled").touch()
                wait_until(lambda: False)

        results = cluster.run(partial(ScriptedWorker, block_on_failing_node), range(10))
        completed = [next(results)]
        wait_until((tmp_path / "stalled").exists)
        nodes.kill_node(failing_node)
        assert sorted(item for item, _ in [*completed, *results]) == list(range(10))
        assert cluster.map(abs, [-1, -2, -3]) == [1, 2, 3]


def test_error_names_node_without_store_access(nodes, tiny_model_directory, tmp_path):
    (tmp_path / "disk").mkdir()
    with (
        nodes.add_node_without_directory(tmp_path / "disk", tmp_path) as isolated_node,
        pytest.raises(ProbestoreError, match=rf"cannot see the store.*\(node .+, id {isolated_node.node_id[:8]}\)$"),
    ):
        ps.harvest(PROMPTS, tiny_model_directory, tmp_path / "disk" / "store", address=nodes.address, accelerator="A40")


@pytest.mark.slow
def test_error_names_node_without_probestore(nodes, tmp_path):
    with (
        nodes.add_node_without_directory(os.path.dirname(ray_cluster.__file__), tmp_path) as isolated_node,
        pytest.raises(
            ProbestoreError, match=rf"failed to start.*id {isolated_node.node_id[:8]}.*No (module|such).*probestore"
        ),
        open_cluster(address=nodes.address) as cluster,
    ):
        cluster.broadcast(os.getpid)


@pytest.mark.slow
def test_losing_every_node_ends_the_run(nodes, monkeypatch):
    with nodes.add_node() as only_node, open_cluster(address=nodes.address) as cluster:
        results = cluster.run(ScriptedWorker, range(1000))
        next(results)
        monkeypatch.setattr(ray_cluster, "RESOURCE_TIMEOUT_SECONDS", 0.1)
        nodes.kill_node(only_node)
        with pytest.raises(
            ProbestoreError, match=r"no node could run a worker.*1 GPU each.*1 node with 1 CPU and no GPU$"
        ):
            list(results)


@pytest.mark.slow
def test_replacement_node_resumes_run(nodes):
    with nodes.add_node() as first_node, open_cluster(address=nodes.address) as cluster:
        results = cluster.run(ScriptedWorker, range(20))
        completed = [next(results)]
        nodes.kill_node(first_node)
        with nodes.add_node():
            completed += results
    assert sorted(item for item, _ in completed) == list(range(20))
    assert len({process_id for _, process_id in completed}) == 2


@pytest.mark.slow
def test_run_continues_while_another_job_reserves_gpus(nodes, monkeypatch, caplog):
    with (
        nodes.add_node(gpu_count=2),
        open_cluster(1, nodes.address) as other_cluster,
        open_cluster(2, nodes.address) as cluster,
    ):
        other_cluster.broadcast(get_placement)
        monkeypatch.setattr(ray_cluster, "LAUNCH_TIMEOUT_SECONDS", 5)
        assert cluster.map(abs, [-1, -2, -3]) == [1, 2, 3]
        assert "workers are waiting for resources that are in use" in caplog.text
        other_cluster.close()
        wait_until(lambda: len(cluster.broadcast(get_placement)) == 2)


@pytest.mark.slow
def test_harvest_with_node_loss_equals_reference(nodes, tiny_model_directory, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(partitioner, "COMPUTED_TOKENS", 200)
    with (
        nodes.add_node(cpu_count=1),
        nodes.add_node(cpu_count=1) as failing_node,
        open_cluster(address=nodes.address) as cluster,
    ):
        reference_store = ps.harvest(PROMPTS, tiny_model_directory, tmp_path / "calm", cluster=cluster)

        def run_and_lose_a_node(*arguments, run=cluster.run):
            results = run(*arguments)
            yield from islice(results, 10)
            nodes.kill_node(failing_node)
            yield from results

        monkeypatch.setattr(cluster, "run", run_and_lose_a_node)
        recovered_store = ps.harvest(PROMPTS, tiny_model_directory, tmp_path / "disturbed", cluster=cluster)
    assert f"id {failing_node.node_id[:8]}" in caplog.text
    for row in range(len(PROMPTS)):
        assert torch.equal(recovered_store.activations(row, -1), reference_store.activations(row, -1))
    assert len(list((tmp_path / "disturbed").rglob("*"))) == len(list((tmp_path / "calm").rglob("*")))


@pytest.mark.slow
def test_cli_connects_by_address_and_downloads_model_once_per_node(nodes, tiny_model_directory, tmp_path):
    (tmp_path / "rows.txt").write_text("\n".join(PROMPTS))
    with ExitStack() as stack:
        hubs = [
            stack.enter_context(serve_model(tiny_model_directory, tmp_path / name)) for name in ("head", "one", "two")
        ]
        for environment, _ in hubs[1:]:
            stack.enter_context(nodes.add_node(gpu_count=2, environment=environment))
        command = ["harvest", "rows.txt", "--model", "local/tiny", "--out", "store", "--address", nodes.address]
        program = os.path.join(os.path.dirname(sys.executable), "probestore")
        subprocess.run([program, *command], cwd=tmp_path, env=os.environ | hubs[0][0], check=True)
    assert [downloads["model.safetensors"] for _, downloads in hubs] == [1, 1, 1]
    assert len(ps.open(tmp_path / "store")) == len(PROMPTS)
    assert ray.cluster_resources()["CPU"] == 1
