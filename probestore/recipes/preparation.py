"""Completes a recipe from its rows, and validates both before the model runs."""

import pyarrow as pa

from probestore.errors import InvalidInputError
from probestore.recipes.completions import read_completion_column, read_logprob_column
from probestore.recipes.replies import check_logged_replies, is_completion_in_chat
from probestore.recipes.schema import Recipe


def prepare_recipe(recipe: Recipe, rows: pa.Table) -> tuple[Recipe, pa.Table]:
    """Return the recipe and the rows to harvest and label. The function is idempotent.

    Classes that depend on the data are written into the returned recipe, so a guard must store that one.
    """
    rows = recipe.behavior.prepare_requests(rows)
    check_logged_replies(recipe, rows)
    if recipe.decoding.completion_column and not is_completion_in_chat(recipe, rows):
        read_completion_column(rows, recipe.decoding.completion_column)
    if recipe.decoding.logprob_column:
        read_logprob_column(rows, recipe.decoding.logprob_column)
    recipe.behavior.validate_inputs(rows)
    if not recipe.classes and (classes := recipe.behavior.discover_classes(rows)):
        table = recipe.model_dump()
        table["behavior"]["classes"] = classes
        recipe = recipe.parse(table, recipe.name)
    template = recipe.build_prompt_template()
    if not recipe.classes and "classes" in template.constants_used:
        raise InvalidInputError(
            f"{recipe.name} lists the classes in its prompt: give the rows a column of gold answers "
            "(--column label=NAME), or set behavior.classes in the recipe"
        )
    template.render(rows.slice(0, 1))
    return recipe, rows


def prepare_requests(recipe: Recipe, rows: pa.Table) -> pa.Table:
    """The rows that the recipe's template renders."""
    return recipe.behavior.prepare_requests(rows)
