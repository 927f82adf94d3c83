"""Reads each row's completion and log-probability: from a column, a logged reply, or the model's outputs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probestore.data.cells import cells_of, read_column
from probestore.data.prompts import is_empty
from probestore.errors import InvalidInputError
from probestore.reasoning import ends_in_reasoning, extract_answer
from probestore.recipes.replies import is_completion_in_chat, read_logged_replies
from probestore.recipes.schema import Recipe


def read_answers(recipe: Recipe, rows: pa.Table, records: pa.Table | None) -> list[str | None]:
    """The text after any reasoning, from the completion column, or else the logged reply, or else `records`."""
    replies = read_logged_replies(recipe, rows)
    if recipe.decoding.completion_column and not is_completion_in_chat(recipe, rows):
        replies = [None] * len(rows)
        completions = read_completion_column(rows, recipe.decoding.completion_column)
    elif recipe.decoding.completion_column or None not in replies:
        completions = replies
    else:
        completions = _read_model_outputs(records, "completion", len(rows))
    prompts: Iterable[tuple[Any, ...]] = [("",)] * len(rows)
    if records is not None and "prompt" in records.column_names:
        prompts = cells_of(records, ["prompt"])
    answers = []
    for reply, completion, (prompt,) in zip(replies, completions, prompts, strict=True):
        if reply is not None:  # A server logs the answer without a reasoning block that the prompt opened.
            answers.append(extract_answer(reply))
        else:
            answers.append(None if completion is None else extract_answer(completion, ends_in_reasoning(prompt)))
    return answers


def read_logprobs(recipe: Recipe, rows: pa.Table, records: pa.Table | None) -> NDArray[np.float64]:
    if recipe.decoding.logprob_column:
        return read_logprob_column(rows, recipe.decoding.logprob_column)
    return np.array(_read_model_outputs(records, "mean_logprob", len(rows)), np.float64)


def read_completion_column(rows: pa.Table, name: str) -> list[str | None]:
    cells = read_column(rows, name)
    for row_index, cell in enumerate(cells):
        if isinstance(cell, list | dict | bytes):
            type_name = type(cell).__name__
            raise InvalidInputError(f"row {row_index} (counting from 0) has a {type_name} in {name!r}, not text")
    return [None if cell is None else str(cell) for cell in cells]


def read_logprob_column(rows: pa.Table, name: str) -> NDArray[np.float64]:
    """A cell is the mean log-probability of a completion's tokens, or a list of each token's. Empty is NaN."""
    means = []
    for row_index, cell in enumerate(read_column(rows, name)):
        try:
            mean = math.nan if is_empty(cell) else sum(cell) / len(cell) if isinstance(cell, list) else float(cell)
        except TypeError, ValueError:
            mean = math.inf
        if mean > 0:
            raise InvalidInputError(
                f"row {row_index} (counting from 0) has {repr(cell)[:40]} in {name!r}, "
                "but a log-probability is a number, written with a decimal point, of 0 or less"
            )
        means.append(mean)
    return np.array(means, np.float64)


def _read_model_outputs(records: pa.Table | None, name: str, row_count: int) -> list[Any]:
    if records is None or name not in records.column_names or records[name].null_count == row_count:
        raise InvalidInputError(
            f"there is no {name} to label: generate, or name a column under [decoding] in the recipe"
        )
    if len(records) != row_count:
        raise ValueError(f"records has {len(records)} rows, but inputs has {row_count}")
    return records[name].to_pylist()
