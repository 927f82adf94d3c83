"""The prompt type, and the prompts of rows that have no template."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from probestore.data.cells import cells_of
from probestore.data.chats import find_optional_columns, parse_chat
from probestore.data.columns import find_table_column, format_suggestion
from probestore.data.input_ids import TokenPromptReader, is_token_list
from probestore.errors import InvalidInputError

Prompt = str | list[dict[str, Any]]

PROMPT_COLUMNS = ("text", "messages", "prompt", "conversations")


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, list):
        return not cell
    return cell is None or (isinstance(cell, float) and cell != cell)


def get_raw_prompts(table: pa.Table, first_row: int = 0) -> list[Prompt]:
    """With no template, a row's prompt is its `text`, or else `messages`, `prompt`, `conversations` or `input_ids`."""
    prompt_columns = {
        standard_name: name
        for standard_name in PROMPT_COLUMNS
        if (name := find_table_column(table.column_names, standard_name))
    }
    ids_column = find_table_column(table.column_names, "input_ids")
    if ids_column and _is_alias(table, prompt_columns.get("text"), ids_column):
        prompt_columns.clear()
    if not prompt_columns and not ids_column:
        raise InvalidInputError(
            f"no column 'text', 'prompt' or 'messages' ({format_suggestion('text', table.column_names)}): "
            "choose one with "
            "--column text=NAME or --template, or name the columns of a file that has no header with --read names=A,B"
        )
    # Rows may mix chats and strings, but an empty `text` never falls back on `prompt`, which has another meaning.
    if "text" in prompt_columns:
        prompt_columns.pop("prompt", None)
    prompts: list[Prompt] = []
    read_token_prompt = TokenPromptReader(table, first_row).read_prompt
    columns = (
        prompt_columns | find_optional_columns(table.column_names)
        if _may_hold_chats(table, prompt_columns, first_row)
        else prompt_columns
    )
    for row_index, cells in enumerate(cells_of(table, list(columns.values()), first_row), first_row):
        nonempty_cells = [
            (standard_name, cell)
            for standard_name, cell in zip(prompt_columns, cells, strict=False)
            if not is_empty(cell)
        ]
        if not nonempty_cells:
            if ids_column is None:
                names = " or ".join(map(repr, prompt_columns.values()))
                raise InvalidInputError(f"row {row_index} (counting from 0) has nothing in {names}")
            prompts.append(read_token_prompt(row_index, ids_column))
            continue
        standard_name, cell = nonempty_cells[0]
        if is_token_list(cell):
            prompts.append(read_token_prompt(row_index, prompt_columns[standard_name]))
        elif standard_name in ("messages", "conversations") or isinstance(cell, list | dict):
            prompts.append(parse_chat(cell, row_index, dict(zip(columns, cells, strict=True))))
        else:
            prompts.append(str(cell))
    return prompts


def _is_alias(table: pa.Table, name: str | None, source_name: str) -> bool:
    """Whether column `name` is a copy of `source_name`, as `--column text=input_ids` makes it."""
    if not {name, source_name} <= set(table.column_names):
        return False
    return table[name].null_count < len(table) and table[name].equals(table[source_name])


def _may_hold_chats(table: pa.Table, columns: dict[str, str], first_row: int) -> bool:
    """Whether a prompt column holds anything but text. The other columns of plain-text rows are not read."""
    if columns.keys() & {"messages", "conversations"}:
        return True
    all_cells = cells_of(table, list(columns.values()), first_row)
    return any(isinstance(cell, list | dict) for cells in all_cells for cell in cells)


def find_common_prefix(texts: Sequence[str]) -> str:
    """The longest common prefix of `texts`, which is that of their minimum and maximum."""
    first, last = min(texts, default=""), max(texts, default="")
    return first[: bisect(range(len(first)), False, key=lambda end: not last.startswith(first[: end + 1]))]
