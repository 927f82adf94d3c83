"""`run`, which makes a store, a certified guard, results and a report from rows."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from probestore.advice import omit_advice
from probestore.config import (
    CalibrationRule,
    Checkpoints,
    ClusterConfig,
    ComputeDtype,
    HarvestConfig,
    InputConfig,
    KeyValuePairs,
    ModelConfig,
    RunConfig,
    SplitProtocol,
    StoreDtype,
    TokenSelection,
)
from probestore.data.chats import parse_json_object
from probestore.data.rows import DataSource, read_rows
from probestore.errors import InvalidInputError
from probestore.harvesting.recipe_harvest import plan_recipe_harvest
from probestore.layers import LayerChoice
from probestore.recipes.loader import load_recipe
from probestore.recipes.preparation import prepare_recipe
from probestore.recipes.row_order import find_sorted_column
from probestore.recipes.schema import Recipe
from probestore.store.metadata import read_rendering_version
from probestore.store.storage import open_storage
from probestore.sweeps.direct_answers import remove_reasoning
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.results import RunResults
from probestore.training.splits import Splits
from probestore.workflows.outputs import check_run_directory
from probestore.workflows.run_job import RunJob

log = logging.getLogger("probestore")


def run(
    recipe: Recipe | str | os.PathLike[str],
    data: DataSource,
    model: Any,
    out: str | os.PathLike[str],
    *,
    target: float = 0.9,
    confidence: float = 0.9,
    rule: CalibrationRule = "certified",
    recall: bool = False,
    protocol: SplitProtocol = "traffic",
    group: str | None = None,
    split_column: str | None = None,
    seed: int = 0,
    sweeps: bool = True,
    direct_baseline: bool = False,
    limit: int | None = None,
    columns: KeyValuePairs = (),
    read: KeyValuePairs = (),
    truncate: bool = False,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    continue_final_message: bool = False,
    layers: LayerChoice = "all",
    tokens: TokenSelection = "all",
    checkpoints: Checkpoints = None,
    sampling_seed: int = 0,
    store_dtype: StoreDtype = "bfloat16",
    compress: bool = False,
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    compute_dtype: ComputeDtype = "auto",
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    accelerator: str | None = None,
    gpus_per_worker: float | None = None,
) -> RunResults:
    """Harvest, label, fit, certify and report. A repeated call harvests only what the store lacks.

    Args:
        recipe: A built-in recipe's name, the path of a TOML file, or a `Recipe`.
        data: Rows: a list, a table, a path, or another source of `read_rows`.
        model: A hub name, a directory, or a loaded model.
        out: The directory for the store, the guard, the results and the report.
        target: The minimum fraction of the guard's actions that are correct.
        confidence: The probability with which `target` is met.
        rule: "empirical" is the paper's rule, which has no guarantee.
        recall: For an alarm, `target` is the minimum fraction of failures that it detects.
        protocol: "paper" filters the rows as the paper's tables do.
        group: A column. Rows with equal values stay in one split, and count once.
        split_column: A column that names each row's split.
        seed: The seed of the splits.
        sweeps: Run the report's ablations. They do not affect the guard.
        direct_baseline: Add the model's answers without reasoning to the ablations.
        checkpoints: Numbers of generated tokens after which the guard may also exit. By default the recipe's.
        sampling_seed: The seed of the completions, if the recipe sets `decoding.sampling`.
        limit, columns, read, truncate, chat_template_kwargs, continue_final_message: As for `harvest`.
        layers, tokens, store_dtype, compress: As for `harvest`. The guard never reads int8 states.
        tokenizer, revision, trust_remote_code, compute_dtype, device: As for `harvest`.
        workers, address, accelerator, gpus_per_worker: As for `harvest`.

    Returns:
        The contents of results.json.

    Raises:
        InvalidInputError: An argument, the recipe or a row is invalid, or `out` has files of another program.
        ModelMismatchError: The store in `out` was harvested with another model.
        CorruptStoreError: That store is corrupt.
        ClusterError: The workers cannot start, or fail on every attempt.

    Example:
        >>> results = ps.run("cot-sentiment", "reviews.csv", "HuggingFaceTB/SmolLM2-135M-Instruct", "out", target=0.95)
        >>> coverage = results["test"]["coverage"]
    """
    keywords = locals()
    cluster_config = ClusterConfig.from_keywords(keywords)
    job = plan_run(
        recipe,
        data,
        model,
        out,
        ModelConfig.from_keywords(keywords),
        InputConfig.from_keywords(keywords),
        HarvestConfig.from_keywords(keywords),
        RunConfig.from_keywords(keywords),
    )
    with job.harvest.open_cluster(cluster_config) as cluster:
        return job.run(cluster)


@omit_advice("--append", "--template")
def plan_run(
    recipe: Recipe | str | os.PathLike[str],
    data: DataSource,
    model: Any,
    out: str | os.PathLike[str],
    model_config: ModelConfig = ModelConfig(),
    input_config: InputConfig = InputConfig(),
    harvest_config: HarvestConfig = HarvestConfig(),
    run_config: RunConfig = RunConfig(),
) -> RunJob:
    """Validate everything that can be validated before the model runs. Nothing is written."""
    if "://" in os.fspath(out):
        raise InvalidInputError(f"out={os.fspath(out)!r} must be a local directory")
    if harvest_config.stores_completions:
        raise InvalidInputError(
            "a run's checkpoints are its guard's exit points, so they must be numbers, as in 4,8,16, not 'all': "
            "`probestore harvest` stores every generated token"
        )
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if run_config.recall:
        action = recipe.action.model_dump() | {"promise": "recall"}
        recipe = Recipe.parse(recipe.model_dump() | {"action": action}, recipe.name)
    certifies_recall = recipe.action.promise == "recall"
    spec = GuaranteeSpec(run_config.target, run_config.confidence, run_config.rule, certifies_recall)
    output_directory = Path(out).expanduser().absolute()
    store_path = output_directory / "store.zarr"
    check_run_directory(output_directory)
    if run_config.direct_baseline:
        remove_reasoning(recipe)
    recipe = _apply_rendering_options(recipe, store_path, input_config)
    inputs = read_rows(data, limit := input_config.limit, options=input_config.read)
    recipe, rows = prepare_recipe(recipe, read_rows(inputs, columns=input_config.columns))
    if len(rows) == limit and (column := find_sorted_column(recipe, rows)):
        log.warning("the first %d rows look sorted by %r, so they may not be typical: shuffle the file", limit, column)
    if harvest_config.checkpoints is None:
        harvest_config = replace(harvest_config, checkpoints=recipe.decoding.checkpoints)
    job = plan_recipe_harvest(
        recipe, rows, model, store_path, model_config, harvest_config, inputs=inputs, truncate=input_config.truncate
    )
    if certifies_recall and job.settings.decode_steps:
        raise InvalidInputError(
            f"a recall promise has one exit point, before any token: leave out checkpoints={job.settings.decode_steps}"
        )
    splits = Splits.from_rows(rows, job.prompt_hashes, run_config.seed, run_config.group, run_config.split_column)
    for name in ("train", "calibrate"):
        if not splits.get_mask(name).any():
            raise InvalidInputError(f"{len(np.unique(splits.groups))} distinct prompts or groups leave none to {name}")
    return RunJob(recipe, job, splits, spec, run_config, output_directory)


def _apply_rendering_options(recipe: Recipe, store_path: Path, config: InputConfig) -> Recipe:
    """The guard carries the recipe, so everything that decides a prompt's token ids is written into it."""
    changes = {
        "chat_template_kwargs": recipe.chat_template_kwargs
        | parse_json_object(config.chat_template_kwargs, "chat_template_kwargs"),
        "continue_final_message": recipe.continue_final_message or config.continue_final_message,
        "rendering_version": min(recipe.rendering_version, read_rendering_version(open_storage(store_path))),
    }
    updated = Recipe.parse(recipe.model_dump() | changes, recipe.name)
    if recipe.build_prompt_template().drops_reply and updated.rendering_version == 1:
        log.warning(
            "%s has format 1, so a final assistant message is continued as a prefill: "
            "if it is the logged reply, run into a new directory",
            store_path,
        )
    return updated
