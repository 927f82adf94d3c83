"""The baseline for chain of thought: the model's answer when it is not asked to reason."""

from pathlib import Path
from typing import Any, cast

import numpy as np

from probestore.cluster import Cluster
from probestore.config import ComputeDtype, HarvestConfig, InputConfig, ModelConfig
from probestore.errors import InvalidInputError
from probestore.harvesting.api import plan_harvest
from probestore.harvesting.job import HarvestJob
from probestore.recipes.labeler import label_completion
from probestore.recipes.schema import Recipe
from probestore.store.catalog import Catalog
from probestore.store.storage import open_storage
from probestore.sweeps.datasets import SweepDataset
from probestore.training.splits import IndexArray
from probestore.training.stored_rows import StoredRows, find_stored_rows

_REASONING_MARKER, _ANSWER_MARKER, _MAX_ANSWER_TOKENS = "Reasoning:", "Answer:", 8
_NO_ANSWER = (-1, -np.inf)


def remove_reasoning(recipe: Recipe) -> Recipe:
    completions = [str(example["completion"]) for example in recipe.examples]
    if (
        not isinstance(recipe.template, str)
        or _REASONING_MARKER not in recipe.template
        or not all(_ANSWER_MARKER in completion for completion in completions)
    ):
        raise InvalidInputError(
            f"a direct answer needs a template with {_REASONING_MARKER!r}, and examples that end in {_ANSWER_MARKER!r}"
        )
    examples = [
        example | {"completion": completion.rpartition(_ANSWER_MARKER)[2]}
        for example, completion in zip(recipe.examples, completions, strict=True)
    ]
    return recipe.model_copy(
        update={"template": recipe.template.rpartition(_REASONING_MARKER)[0] + _ANSWER_MARKER, "examples": examples}
    )


def add_direct_answers(
    dataset: SweepDataset, recipe: Recipe, run_harvest: HarvestJob, cluster: Cluster, store_path: Path
) -> SweepDataset:
    """Add the columns `direct_label` and `direct_score`. `store_path` keeps the completions for later runs.

    Nothing is fitted on them, so only prompts with a calibration or test request are run, and each only once.
    """
    splits, prompts = dataset.splits, dataset["prompt"]
    is_held_out = splits.get_mask("calibrate", "test")
    if splits.request_names is not None:
        is_held_out |= np.isin(splits.request_names, ["calibrate", "test"])
    held_out_rows = np.flatnonzero(is_held_out)
    rows = np.sort(held_out_rows[np.unique(prompts[held_out_rows], return_index=True)[1]])
    answers = {
        prompt: _parse_answer(recipe, dataset.classes, record)
        for prompt, record in zip(
            prompts[rows].tolist(),
            _generate_answers(dataset, recipe, run_harvest, rows, cluster, store_path),
            strict=True,
        )
    }
    labels, scores = zip(*(answers.get(prompt, _NO_ANSWER) for prompt in prompts.tolist()), strict=True)
    return dataset.append_columns(direct_label=np.array(labels), direct_score=np.array(scores))


def _generate_answers(
    dataset: SweepDataset, recipe: Recipe, run_harvest: HarvestJob, rows: IndexArray, cluster: Cluster, store_path: Path
) -> list[dict[str, Any]]:
    """The records of `rows`. They are found by prompt hash, since an earlier run may have stored other rows."""
    job = plan_harvest(
        run_harvest.table.take(rows),
        run_harvest.model,
        store_path,
        ModelConfig(compute_dtype=cast(ComputeDtype, dataset.store.settings.compute_dtype), device=run_harvest.device),
        InputConfig(truncate=run_harvest.truncate),
        HarvestConfig(
            layers=-1, tokens="last", max_new_tokens=_MAX_ANSWER_TOKENS, stop="\n", append=True, on_conflict="new-rows"
        ),
        template=remove_reasoning(recipe).build_prompt_template(),
    )
    row_indices = find_stored_rows(job.run(cluster), job.prompt_hashes)
    catalog = Catalog.load(open_storage(store_path))
    return StoredRows((catalog,), np.zeros_like(row_indices), row_indices).records.to_pylist()


def _parse_answer(recipe: Recipe, classes: tuple[str, ...], record: dict[str, Any]) -> tuple[int, float]:
    """The answer's class index and log probability."""
    label = label_completion(recipe, {"classes": classes}, _ANSWER_MARKER + record["completion"])
    if label is None:
        return _NO_ANSWER
    return classes.index(label), record["mean_logprob"] * len(record["completion_ids"])
