from contextlib import closing

import pytest
import torch

import probestore as ps
from probestore.cluster.placement import ResourceRequest
from probestore.cluster.ray_cluster import RayCluster
from testing.store_helpers import assert_no_orphaned_files, generate_reviews

pytestmark = pytest.mark.gpu


def test_actors_pinned_to_gpus_write_what_a_cpu_does(tiny_model_directory, reference_store, tmp_path, small_parts):
    with closing(RayCluster(ResourceRequest(device="cuda"), None)) as cluster:
        store = ps.harvest(generate_reviews(60), tiny_model_directory, tmp_path, cluster=cluster)
        assert cluster.broadcast(torch.cuda.device_count) == [1] * torch.cuda.device_count()
        assert all(cluster.broadcast(torch.cuda.max_memory_allocated))
    assert store.records.equals(reference_store.records)
    torch.testing.assert_close(store.mean([0, 2]), reference_store.mean([0, 2]), rtol=1e-2, atol=1e-2)
    assert_no_orphaned_files(store)
