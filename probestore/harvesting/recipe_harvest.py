"""Plans the harvest that a recipe's template and decoding settings describe."""

import os
from typing import Any

import pyarrow as pa

from probestore.config import HarvestConfig, InputConfig, ModelConfig
from probestore.harvesting.api import plan_harvest
from probestore.harvesting.job import HarvestJob
from probestore.prompt_types import RENDERING_VERSION
from probestore.recipes.replies import needs_generation, require_no_logged_reply
from probestore.recipes.schema import Recipe


def plan_recipe_harvest(
    recipe: Recipe,
    rows: pa.Table,
    model: Any,
    out: str | os.PathLike[str],
    model_config: ModelConfig,
    harvest_config: HarvestConfig,
    *,
    inputs: pa.Table,
    truncate: bool,
    rendering_version: int = RENDERING_VERSION,
) -> HarvestJob:
    """`rows` are rendered with the recipe's template, and `inputs` are the columns to store."""
    if recipe.generates and harvest_config.checkpoints:
        require_no_logged_reply(recipe, rows, "checkpoints are states of a completion that probestore generates")
    # A truncated prompt must keep the same tokens as in the guard, which reserves context for a completion.
    if recipe.generates if truncate else needs_generation(recipe, rows):
        harvest_config = harvest_config.with_sampling_params(recipe.decoding.get_sampling_params())
    return plan_harvest(
        rows,
        model,
        out,
        model_config,
        InputConfig(truncate=truncate),
        harvest_config,
        template=recipe.build_prompt_template(),
        inputs=inputs,
        rendering_version=min(rendering_version, recipe.rendering_version),
    )
