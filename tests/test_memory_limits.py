from types import SimpleNamespace

import pytest
import torch

from probestore import memory_limits
from probestore.engine import cpu_layers
from probestore.engine.scheduler_config import SchedulerConfig

MACHINE_BYTES = 1 << 20


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory_limits, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory_limits.psutil, "virtual_memory", lambda: SimpleNamespace(total=MACHINE_BYTES))

    def write_files(contents_by_path):
        for path, content in contents_by_path.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected_bytes"),
    [
        ({}, MACHINE_BYTES),
        ({"membership": "0::/", "memory.max": "max"}, MACHINE_BYTES),
        ({"membership": "0::/", "memory.max": 500}, 500),
        ({"membership": "0::/job/step", "job/memory.max": 700, "job/step/memory.max": "max"}, 700),
        ({"membership": "4:memory:/docker/id\n1:cpu:/", "memory/memory.limit_in_bytes": 900}, 900),
        ({"membership": "4:memory:/job", "memory/job/memory.limit_in_bytes": 1 << 62}, MACHINE_BYTES),
    ],
)
def test_limit_is_the_lowest_of_the_cgroups_and_the_machine(write_cgroups, files, expected_bytes):
    write_cgroups(files)
    assert memory_limits.read_memory_limit_bytes() == expected_bytes


@pytest.mark.parametrize(("worker_count", "expected_slot_count"), [(1, 100), (4, 100), (16, 25)])
def test_cpu_caches_take_at_most_half_of_the_limit(write_cgroups, monkeypatch, worker_count, expected_slot_count):
    write_cgroups({"membership": "0::/", "memory.max": 8000})
    monkeypatch.setattr(memory_limits.colocated_workers, "per_node", worker_count)
    assert SchedulerConfig.for_device(torch.device("cpu"), 10).kv_cache_slot_count == expected_slot_count


@pytest.mark.parametrize(("worker_count", "expected_slot_count"), [(1, 350), (4, 50)])
def test_gpu_cache_takes_half_of_the_free_share(monkeypatch, worker_count, expected_slot_count):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7000, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 1000)
    monkeypatch.setattr(memory_limits.colocated_workers, "per_gpu", worker_count)
    assert SchedulerConfig.for_device(torch.device("cuda"), 10).kv_cache_slot_count == expected_slot_count


def test_weights_are_not_copied_if_the_workers_would_exceed_the_limit(write_cgroups, monkeypatch):
    monkeypatch.setattr(memory_limits.colocated_workers, "per_node", 32)
    cpu_layers.replace_cpu_layers(layer := torch.nn.Linear(64, 64))
    assert "forward" not in vars(layer)
