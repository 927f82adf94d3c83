"""`probestore quantiles` and `top-tokens`. JSON escapes the control characters of stored text."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from probestore.cli import options

if TYPE_CHECKING:
    from probestore.cluster import Cluster

ProbesPath = Annotated[
    str, Argument(help="A guard's directory, or a safetensors file with weights [probes, width] and optionally bias.")
]
Layer = Annotated[str | None, Option(help="By default the guard's layer, or the store's only one.")]
HookPoint = Annotated[str, Option(help="One of the store's hook points.")]
Own = Annotated[bool, Option("--own", help="Leave out the tokens of the shared prefix.")]


def print_quantiles(
    store: options.StorePath,
    probes: ProbesPath,
    quantiles: Annotated[str, Option(help="Levels from 0 to 1, separated by commas.")] = "0.5,0.9,0.99",
    layer: Layer = None,
    hook_point: HookPoint = "residual",
    own: Own = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    address: options.Address = None,
    accelerator: options.Accelerator = None,
    gpus_per_worker: options.GpusPerWorker = None,
) -> None:
    """Compute exact quantiles of probes' scores over every token. Prints a line of JSON for each probe and level."""
    from probestore.kernels.levels import parse_levels
    from probestore.store import open as open_store
    from probestore.workflows.probe_files import load_probes

    levels = quantiles.split(",")
    ratios, _ = parse_levels("quantiles", levels)
    opened_store = open_store(store)
    weights, bias, probe_layer, class_names = load_probes(probes, opened_store, layer, hook_point)
    with _open_workers(workers, address, accelerator, gpus_per_worker, device) as cluster:
        scores = opened_store.score_quantiles(
            weights,
            bias,
            layer=probe_layer,
            hook_point=hook_point,
            quantiles=levels,
            own=own,
            cluster=cluster,
            device=device,
        )
    entries = (
        {"probe": probe, "quantile": numerator / denominator, "score": score}
        for probe, probe_scores in enumerate(scores.T.tolist())
        for (numerator, denominator), score in zip(ratios, probe_scores, strict=True)
    )
    _print_entries(entries, class_names)


def print_top_tokens(
    store: options.StorePath,
    probes: ProbesPath,
    k: Annotated[int, Option("--k", "-k", help="The number of tokens for each probe.")] = 20,
    context_tokens: Annotated[int, Option(help="The number of preceding tokens in each context.")] = 16,
    layer: Layer = None,
    hook_point: HookPoint = "residual",
    own: Own = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    address: options.Address = None,
    accelerator: options.Accelerator = None,
    gpus_per_worker: options.GpusPerWorker = None,
) -> None:
    """Find the tokens that each probe scores highest. Prints a line of JSON for each, with its context."""
    from probestore.store import open as open_store
    from probestore.workflows.probe_files import load_probes

    opened_store = open_store(store)
    weights, bias, probe_layer, class_names = load_probes(probes, opened_store, layer, hook_point)
    with _open_workers(workers, address, accelerator, gpus_per_worker, device) as cluster:
        table = opened_store.top_tokens(
            weights,
            bias,
            layer=probe_layer,
            hook_point=hook_point,
            k=k,
            context_tokens=context_tokens,
            own=own,
            cluster=cluster,
            device=device,
        )
    _print_entries(table.to_pylist(), class_names)


@contextmanager
def _open_workers(
    workers: int | None, address: str | None, accelerator: str | None, gpus_per_worker: float | None, device: str
) -> Iterator[Cluster | None]:
    """None stands for this process, in which the store scans on all threads."""
    from probestore.cluster import open_cluster
    from probestore.cluster.in_process import InProcessCluster

    with open_cluster(workers, address, accelerator, gpus_per_worker, device) as cluster:
        yield None if isinstance(cluster, InProcessCluster) else cluster


def _print_entries(entries: Iterable[dict[str, Any]], class_names: list[str | None] | None) -> None:
    for entry in entries:
        class_field = {} if class_names is None else {"class": class_names[entry["probe"]]}
        score = entry["score"] if math.isfinite(entry["score"]) else None
        print(json.dumps({"probe": entry["probe"]} | class_field | entry | {"score": score}))
