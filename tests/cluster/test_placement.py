import os
import subprocess
import sys

import pytest
import threadpoolctl
import torch

from probestore.cluster import in_process, open_cluster
from probestore.cluster.placement import (
    ResourceRequest,
    WorkerResources,
    format_resource_error,
    plan_workers,
    share_gpus,
)
from probestore.errors import InvalidInputError

HEAD_NODE = {"CPU": 8}
A40_NODE = {"CPU": 32, "GPU": 4, "accelerator_type:A40": 1}
T4_NODE = {"CPU": 4, "GPU": 1, "accelerator_type:T4": 1}


@pytest.mark.parametrize(
    ("resource_request", "nodes", "expected"),
    [
        (ResourceRequest(), [HEAD_NODE], (1, WorkerResources(8))),
        (ResourceRequest(3), [HEAD_NODE], (3, WorkerResources(2))),
        (ResourceRequest(3), [HEAD_NODE, {"CPU": 4}], (3, WorkerResources(4))),
        (ResourceRequest(), [HEAD_NODE, A40_NODE, A40_NODE], (8, WorkerResources(8, 1))),
        (ResourceRequest(), [A40_NODE, T4_NODE], (5, WorkerResources(4, 1))),
        (ResourceRequest(accelerator="A40"), [A40_NODE, T4_NODE], (4, WorkerResources(8, 1, "A40"))),
        (ResourceRequest(gpus_per_worker=3), [A40_NODE, A40_NODE, T4_NODE], (2, WorkerResources(32, 3))),
        (ResourceRequest(2, device="cpu"), [A40_NODE], (2, WorkerResources(16))),
        (ResourceRequest(), [{"CPU": 1, "GPU": 2}], (2, WorkerResources(0, 1))),
        (ResourceRequest(device="cuda"), [HEAD_NODE], (1, WorkerResources(0, 1))),
        (ResourceRequest(16), [{"memory": 1}], (16, WorkerResources(0, 1))),
        (ResourceRequest(16), [A40_NODE], (16, WorkerResources(8, 1))),
        (ResourceRequest(gpus_per_worker=0.4), [A40_NODE], (8, WorkerResources(4, 0.4))),
        (ResourceRequest(gpus_per_worker=0.1), [T4_NODE], (10, WorkerResources(0, 0.1))),
    ],
)
def test_plan_workers_returns_count_and_resources(resource_request, nodes, expected):
    assert plan_workers(resource_request, nodes, available=nodes) == expected


@pytest.mark.parametrize(
    ("resource_request", "expected_resources"),
    [
        (ResourceRequest(4), WorkerResources(8, 1)),
        (ResourceRequest(5), WorkerResources(4, 0.5)),
        (ResourceRequest(12, "A40"), WorkerResources(2, 0.3333, "A40")),
        (ResourceRequest(28), WorkerResources(1, 0.1428)),
        (ResourceRequest(8, device="cpu"), WorkerResources(4)),
    ],
)
def test_more_workers_than_gpus_share_them(resource_request, expected_resources):
    worker_count, resources = plan_workers(share_gpus(resource_request, [A40_NODE]), [A40_NODE], [A40_NODE])
    assert (worker_count, resources) == (resource_request.workers, expected_resources)
    assert resources.count_capacity([A40_NODE]) >= worker_count


def test_reserved_cpus_are_not_requested():
    assert plan_workers(ResourceRequest(2), [HEAD_NODE], available=[{"CPU": 5}]) == (2, WorkerResources(2))


def test_resource_error_lists_request_and_nodes():
    assert format_resource_error(5, WorkerResources(8, 2, "A40"), [HEAD_NODE, A40_NODE, A40_NODE]) == (
        "requested 5 workers with 2 A40 GPUs each, but there is capacity for 4: "
        "the cluster has 2 nodes with 32 CPUs and 4 A40 GPUs; 1 node with 8 CPUs and no GPU"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers must be"),
        ({"workers": 1.5}, "workers must be"),
        ({"gpus_per_worker": -1}, "gpus_per_worker must be"),
        ({"gpus_per_worker": 1.5}, "gpus_per_worker must be"),
        ({"gpus_per_worker": float("nan")}, "gpus_per_worker must be"),
        ({"workers": 2, "device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InvalidInputError, match=message):
        open_cluster(**options)


@pytest.mark.parametrize(
    ("gpu_count", "options", "cluster_type"),
    [
        (0, {}, "InProcessCluster"),
        (1, {}, "InProcessCluster"),
        (4, {}, "RayCluster"),
        (4, {"device": "cpu"}, "InProcessCluster"),
        (4, {"device": "cuda:2"}, "InProcessCluster"),
        (4, {"gpus_per_worker": 4}, "InProcessCluster"),
        (1, {"gpus_per_worker": 0.5}, "RayCluster"),
        (1, {"accelerator": "A40"}, "RayCluster"),
    ],
)
def test_default_is_one_worker_per_gpu(monkeypatch, gpu_count, options, cluster_type):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    with open_cluster(**options) as cluster:
        assert type(cluster).__name__ == cluster_type


def test_thread_limit_is_restored_after_call(monkeypatch):
    def get_thread_counts(_=None):
        return {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}

    monkeypatch.setattr(in_process, "count_usable_cores", lambda: 1)
    with threadpoolctl.threadpool_limits(2), open_cluster(1) as cluster:
        original_counts = get_thread_counts()
        assert cluster.map(get_thread_counts, [0]) == [{1}]
        assert get_thread_counts() == original_counts != {1}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity_limits_cores_and_one_worker_does_not_import_ray():
    script = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from probestore.cluster import open_cluster
from probestore.cluster.threads import count_usable_cores
with open_cluster(1) as cluster:
    print(cluster.map(abs, [-3]), count_usable_cores(), "ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3] 1 False\n"
