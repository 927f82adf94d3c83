"""`sweep`, which makes a table of ablations from stores and labels."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from probestore import store as stores
from probestore.cluster import open_cluster
from probestore.config import ClusterConfig, SplitProtocol, validate_choice
from probestore.data.cells import read_column
from probestore.data.columns import format_suggestion, has_column
from probestore.errors import InvalidInputError
from probestore.files import check_output_directory, create_output_directory
from probestore.probes.validation import validate_fractions
from probestore.recipes.labeler import build_column_labels
from probestore.recipes.labels import Labels
from probestore.store import Store
from probestore.sweeps import SweepDataset, plan_trials, run_trials
from probestore.sweeps.labels_file import read_labels_file
from probestore.training.labeled_activations import LabeledActivations
from probestore.training.selection import C_GRID
from probestore.training.splits import Splits
from probestore.workflows.outputs import LABELS_FILE, publish_sweep

Source = Store | str | os.PathLike[str]


def sweep(
    source: Source | Sequence[Source],
    labels: str | Sequence[Any] | None = None,
    over: str | Sequence[str] = "layer",
    *,
    out: str | os.PathLike[str] | None = None,
    layer: int | str | None = None,
    target: float = 0.9,
    confidence: float = 0.9,
    test: bool = False,
    protocol: SplitProtocol = "traffic",
    seeds: int = 5,
    C: Sequence[float] = C_GRID,
    group: str | None = None,
    text_models: Sequence[str] = (),
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    accelerator: str | None = None,
    gpus_per_worker: float | None = None,
) -> pa.Table:
    """Run ablations on stores or runs, and return them as one table. The model is never loaded.

    Args:
        source: A store, the path of a store or of a run's directory, or a sequence of those.
        labels: A column's name, or one label for each row. By default a run's own.
        over: The sweeps, as a sequence or separated by commas: "layer", "position", "layer-position", "train-size",
            "target", "probe", "baselines", "correctness" and "transfer".
        out: A directory for the table, the plots and the cache of finished trials, from which a sweep resumes.
        layer: The layer, where it is not swept. By default the guard's.
        target, confidence, protocol: As for `run`.
        test: Report on the test rows, so that the result must decide nothing. Otherwise only train and select rows
            are read, and the result may choose a guard's settings.
        seeds: The number of times that the training rows are drawn.
        C: The inverse regularization strengths to select from.
        group: For a store, a column. Rows with equal values stay in one split.
        text_models: Text classifiers to fine-tune as baselines, by hub name or directory.
        device, workers, address, accelerator, gpus_per_worker: As for `harvest`.

    Returns:
        One row for each trial, with its metrics aggregated over the seeds.

    Raises:
        InvalidInputError: An argument is invalid, labels are missing, or `out` has files of another program.
        CorruptStoreError: A store is corrupt.
        ClusterError: The workers cannot start, or fail on every attempt.

    Example:
        >>> table = ps.sweep("acts.zarr", "label", over="layer")
        >>> best_layer = table.sort_by([("consistency", "descending")])["layer"][0]
    """
    cluster_config = ClusterConfig.from_keywords(locals())
    validate_fractions(target=target, confidence=confidence)
    validate_choice("protocol", protocol, SplitProtocol)
    if seeds < 1:
        raise InvalidInputError(f"seeds must be at least 1, not {seeds}")
    output_directory = Path(out).expanduser() if out else None
    if output_directory:
        check_output_directory(output_directory)
    sweep_names = [name.strip().lower() for name in (over.split(",") if isinstance(over, str) else over)]
    sources = [source] if isinstance(source, Store | str | os.PathLike) else source
    datasets = [_open_dataset(source, labels, group).select_rows(protocol, include_held_out=test) for source in sources]
    trials = plan_trials(
        datasets,
        sweep_names,
        layer=layer,
        target=target,
        confidence=confidence,
        seed_count=seeds,
        c_values=C,
        text_models=text_models,
    )
    if output_directory:
        create_output_directory(output_directory)
    with open_cluster(**asdict(cluster_config), device=device) as cluster:
        table = run_trials(trials, cluster, device, output_directory / "cells" if output_directory else None)
    if not len(table):
        raise InvalidInputError("no probe could be fitted: the training rows have fewer than two classes")
    if output_directory:
        publish_sweep(output_directory, table, test)
    return table


def _open_dataset(source: Source, labels: str | Sequence[Any] | None, group: str | None) -> SweepDataset:
    directory = None if isinstance(source, Store) else Path(source).expanduser()
    if directory is None or not (directory / LABELS_FILE).exists():
        store = source if isinstance(source, Store) else stores.open(source)
        return _build_labeled_dataset(Path(store.location).stem, store, labels, group, None)
    if group is not None:
        raise InvalidInputError(f"group={group!r} does not apply to {directory}: a run keeps its own groups")
    store = stores.open(directory / "store.zarr")
    dataset = read_labels_file(directory / LABELS_FILE, directory.resolve().name, store, directory / "guard")
    if labels is None:
        return dataset
    return replace(
        _build_labeled_dataset(dataset.name, store, labels, None, dataset.splits), guard_layer=dataset.guard_layer
    )


def _build_labeled_dataset(
    name: str, store: Store, labels: str | Sequence[Any] | None, group: str | None, splits: Splits | None
) -> SweepDataset:
    if labels is None:
        raise InvalidInputError(
            f"{store.location} is not a finished run, so it needs labels: name a column with --label"
        )
    origin = f"column {labels!r}" if isinstance(labels, str) else "labels"
    if isinstance(labels, str):
        if not has_column(store.inputs.column_names, labels):
            suggestion = format_suggestion(labels, store.inputs.column_names)
            raise InvalidInputError(f"the store has no column {labels!r} ({suggestion})")
        labels = read_column(store.inputs, labels)
    values = next(
        (getattr(labels, method_name)() for method_name in ("to_pylist", "tolist") if hasattr(labels, method_name)),
        labels,
    )
    if len(values) != len(store):
        raise InvalidInputError(f"there are {len(values):,} labels for the store's {len(store):,} rows")
    group_rows = store.inputs
    if store.settings.window and group is None:  # A document's windows must not be in two splits.
        group, group_rows = "document_index", store.records
    splits = splits or Splits.from_rows(group_rows, store.prompt_hashes, 0, group)
    classes, targets = build_column_labels(values[: len(splits.names)], origin)
    return SweepDataset.from_activations(
        name, LabeledActivations(store, Labels.from_column(classes, targets), targets >= 0), splits
    )
