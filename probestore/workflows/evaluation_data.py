"""Harvests and labels the rows on which an existing guard is evaluated or recalibrated."""

import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from probestore.config import (
    ClusterConfig,
    ComputeDtype,
    EvaluationConfig,
    HarvestConfig,
    InputConfig,
    ModelConfig,
    StoreDtype,
)
from probestore.data.rows import DataSource, read_rows
from probestore.engine import Engine
from probestore.errors import InvalidInputError, ModelMismatchError
from probestore.guard import GuardArtifact
from probestore.guard.core import create_model_source
from probestore.guard.fingerprint import ModelFingerprint
from probestore.harvesting.job import HarvestJob
from probestore.harvesting.recipe_harvest import plan_recipe_harvest
from probestore.models.source import ModelSource
from probestore.prompt_types import RENDERING_VERSION
from probestore.recipes.labeler import label_rows
from probestore.recipes.preparation import prepare_recipe
from probestore.store import HarvestSettings, Store
from probestore.store.catalog import Catalog
from probestore.store.storage import open_storage
from probestore.training.labeled_activations import LabeledActivations
from probestore.training.recalibration import EvaluationDataset
from probestore.training.splits import IndexArray, Splits
from probestore.training.stored_rows import StoredRows, find_stored_rows


@contextmanager
def load_evaluation_dataset(
    guard: GuardArtifact,
    used_hashes: np.ndarray,
    data: DataSource,
    model: Any,
    model_config: ModelConfig,
    input_config: InputConfig,
    evaluation_config: EvaluationConfig,
    cluster_config: ClusterConfig,
) -> Iterator[EvaluationDataset]:
    """Harvest and label `data` as calibration did. The rows with `used_hashes`, and their groups, are not unseen.

    An existing store is only read: rows that it lacks go to a temporary store. A new one gets all rows.
    """
    trust_remote_code, store = model_config.trust_remote_code, evaluation_config.store
    if (function_name := guard.recipe.behavior.get_code_reference()) and not trust_remote_code:
        raise InvalidInputError(
            f"this guard labels rows by running the Python function {function_name!r}: "
            "if you trust that code, pass --trust-remote-code (trust_remote_code=True)"
        )
    inputs = read_rows(data, input_config.limit, options=input_config.read)
    recipe, rows = prepare_recipe(guard.recipe, read_rows(inputs, columns=input_config.columns))
    is_labeled, group_column = (
        recipe.behavior.find_labeled_rows(rows),
        evaluation_config.group or guard.provenance.group_column,
    )
    source = create_model_source(guard, model, trust_remote_code=trust_remote_code)
    catalog = None if store is None else Catalog.find(open_storage(store))
    with tempfile.TemporaryDirectory() as temporary_directory:
        job = plan_recipe_harvest(
            recipe,
            rows,
            source,
            store if store is not None and catalog is None else f"{temporary_directory}/store.zarr",
            replace(model_config, compute_dtype=cast(ComputeDtype, guard.model.compute_dtype)),
            _build_harvest_config(guard, evaluation_config.sampling_seed, catalog),
            inputs=inputs,
            truncate=guard.truncate,
            # Stored rows are found by prompt hash, which does not cover the rendering version.
            rendering_version=catalog.metadata.rendering_version if catalog else RENDERING_VERSION,
        )
        splits = Splits.from_rows(rows, job.prompt_hashes, guard.provenance.seed, group_column)
        if not (is_unseen := ~splits.find_overlapping_rows(used_hashes)).any():
            raise InvalidInputError("all of these rows went into making the guard: give it rows that it has not seen")
        stored_rows = _read_or_harvest_rows(job, source, catalog, guard.model, cluster_config)
        labels = label_rows(recipe, rows, stored_rows.records, state=guard.label_state)
        yield EvaluationDataset(LabeledActivations(stored_rows, labels, is_labeled), splits, is_unseen, group_column)


def _build_harvest_config(guard: GuardArtifact, sampling_seed: int, catalog: Catalog | None) -> HarvestConfig:
    if catalog and (sampling := catalog.metadata.settings.sampling) and sampling.seed == sampling_seed:
        sampling_seed += 1  # The temporary store's row indices restart at 0, and must not repeat a stored stream.
    return HarvestConfig(
        layers={exit_head.layer for exit_head in guard.exit_heads},
        tokens="last",
        checkpoints={exit_head.decode_step for exit_head in guard.exit_heads} - {0},
        sampling_seed=sampling_seed,
        store_dtype=cast(StoreDtype, guard.exit_heads[0].store_dtype),
    )


def _read_or_harvest_rows(
    job: HarvestJob,
    source: ModelSource,
    catalog: Catalog | None,
    fingerprint: ModelFingerprint,
    cluster_config: ClusterConfig,
) -> StoredRows:
    """Find the job's rows in `catalog`, and run the job on the others. The model must match `fingerprint`."""
    catalogs, row_indices = [], np.full(len(job.table), -1)
    if catalog is not None:
        _validate_store_settings(catalog, job.settings)
        is_sampled = job.settings.sampling is not None and job.settings.sampling.temperature > 0
        find_rows = _find_distinct_samples if is_sampled else find_stored_rows
        catalogs, row_indices = [catalog], find_rows(Store(catalog), job.prompt_hashes)
    missing_rows, store_indices = np.flatnonzero(row_indices < 0), (row_indices < 0) * len(catalogs)
    if 0 < len(missing_rows) < len(job.table):
        job = job.select_rows(missing_rows)
    job.validate_engine = fingerprint.check
    with job.open_cluster(cluster_config) as cluster:
        if len(missing_rows):
            catalogs.append(Catalog.load(open_storage(job.run(cluster).location)))
            row_indices[missing_rows] = np.arange(len(missing_rows))
        elif not fingerprint.has_same_hashes(source.identity):
            cluster.map(partial(_check_model, source, job.device), [fingerprint])
    return StoredRows(tuple(catalogs), store_indices, row_indices)


def _find_distinct_samples(store: Store, prompt_hashes: IndexArray) -> IndexArray:
    """For a prompt's k-th occurrence, the k-th finished row with that prompt, or -1."""
    finished_rows, rows_by_hash = store.finished_rows, defaultdict[int, deque[int]](deque)
    for row, prompt_hash in zip(finished_rows.tolist(), store.prompt_hashes[finished_rows].tolist(), strict=True):
        rows_by_hash[prompt_hash].append(row)
    queues = map(rows_by_hash.get, prompt_hashes.tolist())
    return np.array([queue.popleft() if queue else -1 for queue in queues], np.int64)


def _check_model(source: ModelSource, device: str, fingerprint: ModelFingerprint) -> None:
    fingerprint.check(Engine(source, fingerprint.compute_dtype, device))


def _validate_store_settings(catalog: Catalog, required: HarvestSettings) -> None:
    """The store may have more hook points, layers, tokens and checkpoints than the guard reads, and any sampling seed.

    It may be int8, since last tokens and numbered checkpoints, which are all that a guard reads, never are.
    """
    stored = catalog.metadata.settings
    required = replace(required, tokens=stored.tokens)
    if required.store_dtype == stored.float_dtype:
        required = replace(required, store_dtype=stored.store_dtype)
    if {*required.hook_points} <= {*stored.hook_points}:
        required = replace(required, hook_points=stored.hook_points)
    if {*required.layers} <= {*stored.layers}:
        required = replace(required, layers=stored.layers)
    if {*required.decode_steps} <= {*stored.decode_steps}:
        required = replace(required, decode_steps=stored.decode_steps, stores_completions=stored.stores_completions)
    if required.sampling and stored.sampling:
        required = replace(required, sampling=replace(required.sampling, seed=stored.sampling.seed))
    if differences := required.find_differences(stored):
        is_same_model = (required.weights_hash, required.tokenizer_hash) == (stored.weights_hash, stored.tokenizer_hash)
        raise (InvalidInputError if is_same_model else ModelMismatchError)(
            f"store {catalog.storage.location} was harvested with other settings than the guard needs, and is left "
            f"as it is; what differs: {', '.join(differences)}"
        )
