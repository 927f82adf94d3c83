"""Replies that are logged as the final assistant message of a row's chat."""

import pyarrow as pa

from probestore.data.chats import read_chats, split_reply
from probestore.data.columns import has_column
from probestore.errors import InvalidInputError
from probestore.recipes.schema import Recipe


def is_completion_in_chat(recipe: Recipe, rows: pa.Table) -> bool:
    """Whether `decoding.completion_column` is the rows' chat, which means its final assistant message."""
    name = recipe.decoding.completion_column or ""
    return has_column(["messages", "conversations"], name) and has_column(rows.column_names, name)


def read_logged_replies(recipe: Recipe, rows: pa.Table) -> list[str | None]:
    """Each row's reply. None where its chat ends with a request, or where the recipe does not read replies."""
    if not recipe.build_prompt_template().drops_reply and not is_completion_in_chat(recipe, rows):
        return [None] * len(rows)
    return [split_reply(chat, row_index)[1] for row_index, chat in enumerate(read_chats(rows))]


def needs_generation(recipe: Recipe, rows: pa.Table) -> bool:
    """Whether some row has no completion but the one that the model generates."""
    return recipe.generates and None in read_logged_replies(recipe, rows)


def check_logged_replies(recipe: Recipe, rows: pa.Table) -> None:
    if is_completion_in_chat(recipe, rows):
        if recipe.continue_final_message or recipe.rendering_version == 1:
            raise InvalidInputError(
                f"decoding.completion_column is {recipe.decoding.completion_column!r}, but continue_final_message "
                "puts the final assistant message into the prompt"
            )
        if None in (replies := read_logged_replies(recipe, rows)):
            raise InvalidInputError(
                f"row {replies.index(None)} (counting from 0) has no final assistant message, which "
                f"decoding.completion_column = {recipe.decoding.completion_column!r} needs"
            )
    elif recipe.behavior.source == "logprob" and recipe.generates:
        require_no_logged_reply(recipe, rows, "its perplexity needs decoding.logprob_column")


def require_no_logged_reply(recipe: Recipe, rows: pa.Table, reason: str) -> None:
    for row_index, reply in enumerate(read_logged_replies(recipe, rows)):
        if reply is not None:
            raise InvalidInputError(f"row {row_index} (counting from 0) ends with a logged reply, and {reason}")
