"""`evaluate` and `recalibrate`: an existing guard on other rows. Its probes are never refitted."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from probestore.advice import omit_advice
from probestore.config import CalibrationRule, ClusterConfig, EvaluationConfig, InputConfig, KeyValuePairs, ModelConfig
from probestore.data.rows import DataSource
from probestore.guard import GuardArtifact
from probestore.guard.artifact import check_guard_directory
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.recalibration import evaluate_guard, recalibrate_guard
from probestore.training.results import EvaluationResults
from probestore.workflows.evaluation_data import load_evaluation_dataset

_OPTIONS_SET_BY_GUARD = ("--append", "--layers", "--template", "--tokens", "--truncate")


@omit_advice(*_OPTIONS_SET_BY_GUARD)
def evaluate(
    guard: str | os.PathLike[str],
    data: DataSource,
    *,
    model: Any = None,
    store: str | os.PathLike[str] | None = None,
    group: str | None = None,
    sampling_seed: int = 0,
    limit: int | None = None,
    columns: KeyValuePairs = (),
    read: KeyValuePairs = (),
    trust_remote_code: bool = False,
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    accelerator: str | None = None,
    gpus_per_worker: float | None = None,
) -> EvaluationResults:
    """Measure a guard on rows, excluding any that were used to fit or calibrate it.

    Args:
        guard: The guard's directory.
        data: Rows: a list, a table, a path, or another source of `read_rows`.
        model: The guard's model, if it has moved or is already loaded.
        store: Rows that this store has are read from it, and it is not changed. If it does not exist, it is created.
        group: A column. Rows with equal values count once. By default the guard's.
        sampling_seed: The seed of new completions, if the guard's recipe sets `decoding.sampling`.
        trust_remote_code: Run the code that comes with the model, or the function that the guard names.
        limit, columns, read, device, workers, address, accelerator, gpus_per_worker: As for `harvest`.

    Returns:
        The metrics under "test". `["verdict"]["status"]` is "refuted", "supported", "inconclusive" or "no_promise".

    Raises:
        InvalidInputError: An argument or a row is invalid, no row is unseen, or `store` has other settings.
        ModelMismatchError: The model is not the one that the guard or `store` records.
        CorruptStoreError: `store` is corrupt.
        ClusterError: The workers cannot start, or fail on every attempt.

    Example:
        >>> results = ps.evaluate("out/guard", "today.jsonl")
        >>> is_refuted = results["verdict"]["status"] == "refuted"
    """
    keywords = locals()
    artifact = GuardArtifact.load(guard)
    with load_evaluation_dataset(
        artifact,
        np.union1d(artifact.provenance.fitted_hashes, artifact.provenance.calibrated_hashes),
        data,
        model,
        ModelConfig.from_keywords(keywords),
        InputConfig.from_keywords(keywords),
        EvaluationConfig.from_keywords(keywords),
        ClusterConfig.from_keywords(keywords),
    ) as dataset:
        return evaluate_guard(artifact, dataset)


@omit_advice(*_OPTIONS_SET_BY_GUARD)
def recalibrate(
    guard: str | os.PathLike[str],
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    target: float | None = None,
    confidence: float | None = None,
    rule: CalibrationRule = "certified",
    model: Any = None,
    store: str | os.PathLike[str] | None = None,
    group: str | None = None,
    sampling_seed: int = 0,
    limit: int | None = None,
    columns: KeyValuePairs = (),
    read: KeyValuePairs = (),
    trust_remote_code: bool = False,
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    accelerator: str | None = None,
    gpus_per_worker: float | None = None,
) -> EvaluationResults:
    """Certify a guard again on the rows that did not fit it, except their test split, and save it.

    Args:
        guard: The guard's directory.
        data: Rows: a list, a table, a path, or another source of `read_rows`.
        out: The new guard's directory, which may be `guard`.
        target, confidence: As for `run`. By default the guard's.
        rule: "empirical" is the paper's rule, which has no guarantee.
        model, store, group, sampling_seed, trust_remote_code: As for `evaluate`.
        limit, columns, read, device, workers, address, accelerator, gpus_per_worker: As for `harvest`.

    Returns:
        What `evaluate` returns, for the new guard on the test split.

    Raises:
        ProbestoreError: The subclasses that `evaluate` raises. InvalidInputError also if `out` has files of another
            program.

    Example:
        >>> ps.recalibrate("out/guard", "today.jsonl", "strict-guard", target=0.97)["certificate"]["target"]
        0.97
    """
    keywords = locals()
    artifact = GuardArtifact.load(guard)
    previous = artifact.certificate
    spec = GuaranteeSpec(
        previous.target if target is None else target,
        previous.confidence if confidence is None else confidence,
        rule,
        previous.metric == "recall",
    )
    check_guard_directory(output_directory := Path(out).expanduser())
    is_in_place = output_directory.exists() and output_directory.samefile(Path(guard).expanduser())
    with load_evaluation_dataset(
        artifact,
        artifact.provenance.fitted_hashes,
        data,
        model,
        ModelConfig.from_keywords(keywords),
        InputConfig.from_keywords(keywords),
        EvaluationConfig.from_keywords(keywords),
        ClusterConfig.from_keywords(keywords),
    ) as dataset:
        recalibrated = recalibrate_guard(artifact, dataset, spec)
        recalibrated.save(output_directory, replaces=artifact if is_in_place else None)
        return evaluate_guard(recalibrated, dataset, test_only=True)
