"""A real Ray of several nodes, all on loopback. Nodes declare GPUs that they do not have."""

import os
import shlex
from contextlib import contextmanager
from unittest.mock import patch

import ray
from ray._private import services
from ray.cluster_utils import Cluster

from probestore.cluster.connection import start_local_ray
from testing.cluster_helpers import UNSHARE, require_command, wait_until


class LoopbackCluster:
    def __init__(self):
        # The head must come from ray.init: one that cluster_utils starts reports to Ray's statistics server.
        self._cluster = Cluster(shutdown_at_exit=False)
        self._cluster.head_node = ray._private.worker._global_node
        self.address = self._cluster.address

    @contextmanager
    def add_node(self, gpu_count=1, accelerator="A40", cpu_count=2, environment=None):
        with patch.dict(os.environ, environment or {}):
            node = self._cluster.add_node(
                num_cpus=cpu_count, num_gpus=gpu_count, resources={f"accelerator_type:{accelerator}": 1}
            )
        try:
            yield node
        finally:
            self.kill_node(node)

    @contextmanager
    def add_node_without_directory(self, directory, temporary_directory):
        """A node on which `directory` is empty, as a local disk is on a real cluster."""
        require_command(*UNSHARE, "--mount", "mount", "-t", "tmpfs", "none", str(directory))
        script = f'mount -t tmpfs none {shlex.quote(str(directory))} && exec "$0" "$@"'
        command = shlex.join([*UNSHARE, "--mount", "sh", "-c", script, services.RAYLET_EXECUTABLE])
        raylet_path = temporary_directory / "raylet"
        raylet_path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        raylet_path.chmod(0o755)
        with patch.object(services, "RAYLET_EXECUTABLE", str(raylet_path)), self.add_node() as node:
            yield node

    def kill_node(self, node):
        """Kill the node ungracefully, and wait until Ray has marked it dead."""
        if node in self._cluster.worker_nodes:
            self._cluster.remove_node(node, allow_graceful=False)
            wait_until(
                lambda: not any(node_info["Alive"] for node_info in ray.nodes() if node_info["NodeID"] == node.node_id)
            )


@contextmanager
def start_loopback_nodes(**options):
    health_check_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    with start_local_ray(_system_config=health_check_config, **options):
        yield LoopbackCluster()
