"""Run ordinary functions in this process or on Ray. No other package imports Ray.

    with open_cluster(workers=2) as cluster:
        devices = cluster.broadcast(describe_device)       # one result for each worker
        for result in cluster.run(create_worker, items):   # as they finish
            ...
        fits = cluster.map(fit, layers, title="Fitting")   # in order

Nothing starts before the first call that has work to do. Functions, items and results are pickled, so keep them
small and make paths absolute. A worker sees only its own GPUs, so "auto" and "cuda" refer to those.
"""

from probestore.cluster.factory import open_cluster
from probestore.cluster.interface import Cluster, Worker

__all__ = ["Cluster", "Worker", "open_cluster"]
