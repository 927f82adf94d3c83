"""Choosing the number of workers and each one's resources, from a request and the cluster's nodes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

from probestore.errors import InvalidInputError

NodeResources = Mapping[str, float]  # resources, under Ray's names
ACCELERATOR_PREFIX = "accelerator_type:"
GPU_UNITS = 10_000  # Ray counts fractions of a resource in these


@dataclass(frozen=True)
class ResourceRequest:
    workers: int | None = None
    accelerator: str | None = None
    gpus_per_worker: float | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.workers is not None and (not isinstance(self.workers, Integral) or self.workers < 1):
            raise InvalidInputError(f"workers must be an integer of 1 or more, not {self.workers!r}")
        count = self.gpus_per_worker
        if count is not None and not (isinstance(count, Real) and count >= 0.01 and (count < 1 or count % 1 == 0)):
            raise InvalidInputError(f"gpus_per_worker must be an integer, or a fraction from 0.01 to 1, not {count!r}")

    def count_gpus_per_worker(self, has_gpus: bool) -> float:
        needs_gpu = self.accelerator or self.device == "cuda" or (self.device == "auto" and has_gpus)
        return self.gpus_per_worker or int(bool(needs_gpu))


@dataclass(frozen=True)
class WorkerResources:
    """What one worker reserves."""

    cpu_count: int
    gpu_count: float = 0
    accelerator: str | None = None

    @property
    def workers_per_gpu(self) -> int:
        return GPU_UNITS // round(self.gpu_count * GPU_UNITS) if 0 < self.gpu_count < 1 else 1

    def count_node_capacity(self, node: NodeResources) -> int:
        """Return the number of such workers that fit on `node`."""
        if self.accelerator and ACCELERATOR_PREFIX + self.accelerator not in node:
            return 0
        # A fraction never spans two GPUs.
        required_amounts = {"CPU": self.cpu_count, "GPU": math.ceil(self.gpu_count)}
        amounts = {"CPU": node.get("CPU", 0), "GPU": node.get("GPU", 0) * self.workers_per_gpu}
        return min(int(amounts[name] // amount) for name, amount in required_amounts.items() if amount)

    def count_capacity(self, nodes: Sequence[NodeResources]) -> int:
        return sum(map(self.count_node_capacity, nodes))

    def __str__(self) -> str:
        return (
            _format_count(self.gpu_count, f"{self.accelerator or ''} GPU".strip())
            if self.gpu_count
            else _format_count(self.cpu_count, "CPU")
        )


def plan_workers(
    request: ResourceRequest, nodes: Sequence[NodeResources], available: Sequence[NodeResources]
) -> tuple[int, WorkerResources]:
    """Choose the number of workers and their resources. The caller checks capacity, since nodes may still join."""
    # A head that offers no CPU is that of a cluster which has scaled to zero, so its nodes are assumed to have GPUs.
    has_gpus = any(node.get("GPU") for node in nodes) or not any(node.get("CPU") for node in nodes)
    if gpu_count := request.count_gpus_per_worker(has_gpus):
        gpu_resources = WorkerResources(0, gpu_count, request.accelerator)
        cpu_count = min(
            (
                int(node.get("CPU", 0) // gpu_resources.count_node_capacity(node))
                for node in nodes
                if gpu_resources.count_node_capacity(node)
            ),
            default=0,
        )
        return request.workers or max(1, gpu_resources.count_capacity(nodes)), WorkerResources(
            cpu_count, gpu_count, request.accelerator
        )
    worker_count = request.workers or 1
    max_cpu_count = int(max((node.get("CPU", 0) for node in available), default=0))
    return worker_count, next(
        (
            WorkerResources(cpu_count)
            for cpu_count in range(max_cpu_count, 1, -1)
            if WorkerResources(cpu_count).count_capacity(available) >= worker_count
        ),
        WorkerResources(1),
    )


def share_gpus(request: ResourceRequest, nodes: Sequence[NodeResources]) -> ResourceRequest:
    """For `nodes` that cannot grow: if there are more workers than GPUs, give each worker a fraction of one."""
    gpu_count = WorkerResources(0, 1, request.accelerator).count_capacity(nodes)
    if request.gpus_per_worker or not request.count_gpus_per_worker(True) or not 0 < gpu_count < (request.workers or 0):
        return request
    workers_per_gpu = math.ceil((request.workers or 0) / gpu_count)
    return replace(request, gpus_per_worker=max(0.01, GPU_UNITS // workers_per_gpu / GPU_UNITS))


def format_resource_error(worker_count: int, resources: WorkerResources, nodes: Sequence[NodeResources]) -> str:
    node_type_counts = Counter(map(_describe_node, nodes))
    node_summary = "; ".join(
        f"{_format_count(count, 'node')} with {node_type}" for node_type, count in sorted(node_type_counts.items())
    )
    return (
        f"requested {_format_count(worker_count, 'worker')} with {resources} each, "
        f"but there is capacity for {resources.count_capacity(nodes)}: the cluster has {node_summary}"
    )


def _describe_node(node: NodeResources) -> str:
    accelerator_types = [name.removeprefix(ACCELERATOR_PREFIX) for name in node if name.startswith(ACCELERATOR_PREFIX)]
    gpu_description = _format_count(node["GPU"], " ".join([*accelerator_types, "GPU"])) if node.get("GPU") else "no GPU"
    return f"{_format_count(node.get('CPU', 0), 'CPU')} and {gpu_description}"


def _format_count(amount: float, noun: str) -> str:
    return f"{amount:g} {noun}{'' if 0 < amount <= 1 else 's'}"
