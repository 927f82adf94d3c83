"""Choosing between this process and Ray."""

from contextlib import AbstractContextManager, closing

from probestore.cluster.in_process import InProcessCluster
from probestore.cluster.interface import Cluster
from probestore.cluster.placement import ResourceRequest, WorkerResources
from probestore.errors import InvalidInputError


def open_cluster(
    workers: int | None = None,
    address: str | None = None,
    accelerator: str | None = None,
    gpus_per_worker: float | None = None,
    device: str | None = "auto",
) -> AbstractContextManager[Cluster]:
    """Open workers for the duration of a `with` block.

    One worker with no address or accelerator runs in this process. Otherwise they run on the Ray at `address`, on the
    one that this process is already connected to, or on a local one that is stopped afterwards.

    Args:
        workers: The number of workers. By default one for each GPU, else one. On a Ray that is started for this
            cluster, more workers than GPUs share them. On any other, those that do not fit start when nodes join.
        address: HOST:PORT of a running Ray, or "auto".
        accelerator: A Ray accelerator type, such as "A40".
        gpus_per_worker: The number of GPUs that each worker reserves, or a fraction of one.
        device: Decides only whether GPUs are reserved: pass it to the worker too.

    Returns:
        A context manager for a `Cluster`. Nothing starts before its first call that has work.

    Raises:
        InvalidInputError: A count is below 1, or `device` names one GPU for several workers.
        ClusterError: From the first call, if Ray is unreachable or lacks the resources.

    Example:
        with open_cluster(workers=2) as cluster:
            scores = store.score(weights, bias, layer=1, cluster=cluster)
    """
    request = ResourceRequest(workers, accelerator, gpus_per_worker, str(device or "auto"))
    if not address and not accelerator and (workers or _count_local_workers(request)) == 1:
        return closing(InProcessCluster())
    if request.device not in ("auto", "cpu", "cuda"):
        raise InvalidInputError(
            f"on Ray, device must be auto, cpu or cuda, not {request.device!r}: choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    from probestore.cluster.ray_cluster import RayCluster

    return closing(RayCluster(request, address or None))


def _count_local_workers(request: ResourceRequest) -> int:
    if request.device not in ("auto", "cuda"):
        return 1
    import torch

    resources = WorkerResources(0, request.count_gpus_per_worker(has_gpus=True))
    return max(1, resources.count_node_capacity({"GPU": torch.cuda.device_count()}))
