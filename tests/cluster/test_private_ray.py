"""The Ray that probestore starts for itself, seen from outside the driver's process."""

import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial

import psutil
import pytest
import ray

from probestore.cluster import open_cluster, ray_cluster
from probestore.errors import ClusterError, InvalidInputError
from testing.cluster_helpers import UNSHARE, ScriptedWorker, require_command, wait_until

LIFECYCLE_SCRIPT = """
import os, pathlib, signal, time, joblib, psutil, ray
from probestore.cluster import open_cluster

def get_state():
    return dict(os.environ), ray._private.ray_constants.ENABLE_RAY_CLUSTER

before = get_state()
with open_cluster(2, device="cpu") as cluster:
    worker_homes = cluster.map(os.path.expanduser, ["~"]) + cluster.broadcast(lambda: os.environ["HOME"])
    assert set(worker_homes) == {os.environ["HOME"]}
    assert get_state() == before
    assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN
    # Ray logs this just after the point where it would ask the metadata services.
    log = pathlib.Path(ray._private.worker._global_node.get_logs_dir_path(), "dashboard.log")
    while "Usage reporting is disabled" not in log.read_text():
        time.sleep(0.1)
    started = psutil.Process().children(recursive=True)
assert get_state() == before and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not ray.is_initialized()
print(len(started))
"""

BUSY_WORKER_SCRIPT = """
import pathlib, sys, time
from probestore.cluster import open_cluster

def spin(marker=pathlib.Path(sys.argv[1])):
    marker.touch()
    end = time.monotonic() + 90
    while time.monotonic() < end:
        pass

with open_cluster(2, device="cpu") as cluster:
    cluster.broadcast(spin)
"""


def test_local_ray_uses_only_loopback_and_restores_caller_state(tmp_path):
    trace_path = tmp_path / "trace"
    unshare_command = [*UNSHARE, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    strace_command = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-o",
        str(trace_path),
    ]
    require_command(*unshare_command, *strace_command, "true")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # strace returns only when every process that it follows has ended.
    command = [*unshare_command, *strace_command, sys.executable, "-c", LIFECYCLE_SCRIPT]
    assert int(subprocess.check_output(command, env=environment, timeout=300)) >= 4
    calls = trace_path.read_text()
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', calls)
    assert len(addresses) > 10
    assert {address for address in addresses if not ipaddress.ip_address(address).is_loopback} == set()
    assert "htons(53)" not in calls


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("signal_number", "is_computing"),
    [
        (signal.SIGKILL, True),
        pytest.param(signal.SIGINT, True, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, False, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, False, marks=pytest.mark.slow),
    ],
)
def test_no_process_outlives_the_driver(tmp_path, signal_number, is_computing):
    command = [sys.executable, "-c", BUSY_WORKER_SCRIPT, tmp_path / "working"]
    driver = psutil.Popen(command, start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    child_processes = []
    try:
        wait_until((tmp_path / "working").exists if is_computing else lambda: len(driver.children(recursive=True)) >= 8)
        child_processes = driver.children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(driver.pid, signal_number)
        assert driver.wait(60) != 0
        wait_until(lambda: not any(map(is_running, child_processes)), timeout_seconds=30)
    finally:
        for process in filter(is_running, [driver, *child_processes]):
            process.kill()


def test_empty_input_does_not_start_ray():
    with open_cluster(2) as cluster:
        assert list(cluster.run(ScriptedWorker, [])) == cluster.map(abs, []) == []
        assert not ray.is_initialized()


@pytest.mark.slow
def test_missing_accelerator_is_reported_immediately(caplog):
    with pytest.raises(ClusterError, match="1 A400 GPU each"), open_cluster(accelerator="A400") as cluster:
        cluster.broadcast(os.getpid)
    assert "Waiting" not in caplog.text
    assert not ray.is_initialized()


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "http://127.0.0.1:8265", "127.0.0.1:port"])
def test_malformed_address_is_rejected(address):
    with pytest.raises(InvalidInputError, match="HOST:PORT"), open_cluster(address=address) as cluster:
        cluster.broadcast(os.getpid)


def test_unreachable_address_is_rejected():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        with pytest.raises(ClusterError, match="no Ray answers"), open_cluster(address=address) as cluster:
            cluster.broadcast(os.getpid)


@pytest.mark.slow
def test_more_workers_than_local_gpus_share_them(monkeypatch):
    monkeypatch.setattr(ray_cluster, "start_local_ray", partial(ray_cluster.start_local_ray, num_gpus=1))
    with open_cluster(2) as cluster:
        assert cluster.broadcast(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) == ["0", "0"]
