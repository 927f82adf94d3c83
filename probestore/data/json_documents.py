"""A .json file: one document, which is read whole, or JSON Lines, which is streamed."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any

from probestore.data.chunks import Chunk, chunk_items, chunk_tables
from probestore.data.columns import normalize_name
from probestore.data.input_ids import is_token_list
from probestore.data.line_chunks import JsonLinesChunk, iterate_line_chunks, parse_json
from probestore.data.options import ReadOptions
from probestore.data.prompts import PROMPT_COLUMNS
from probestore.data.tables import build_table_from_columns
from probestore.errors import InvalidInputError

MAX_JSON_LINE_CHARACTERS = 2_000_000_000  # a .json file may be one line


def iterate_json_chunks(file: IO[bytes], options: ReadOptions, is_shard: bool) -> Iterator[Chunk]:
    """`is_shard` says that the file is one of several, so that it may be JSON Lines with a single row."""
    chunks = iterate_line_chunks(JsonLinesChunk, file, options, MAX_JSON_LINE_CHARACTERS)
    first_chunks = list(itertools.islice(chunks, 2))
    first_lines = [text.strip() for _, text in itertools.islice(_iterate_lines(first_chunks), 2)]
    all_chunks = itertools.chain(first_chunks, chunks)
    # Hugging Face datasets and Spark write JSON Lines under this suffix.
    if not first_lines or (len(first_lines) == 2 and all(text[0] + text[-1] == "{}" for text in first_lines)):
        return all_chunks
    document = _parse_document(all_chunks)
    if isinstance(document, dict):
        if is_shard and len(first_lines) == 1 and _has_prompt(document):
            return iter(first_chunks)
        return _chunk_object(document)
    if not isinstance(document, list):
        raise InvalidInputError(f"it holds {repr(document)[:40]}, not a list of rows")
    return chunk_items(document, len(document))


def _iterate_lines(chunks: Iterable[JsonLinesChunk]) -> Iterator[tuple[int, str]]:
    return (line for chunk in chunks for line in chunk.iterate_lines(MAX_JSON_LINE_CHARACTERS))


def _parse_document(chunks: Iterable[JsonLinesChunk]) -> Any:
    """Blank and skipped lines are restored as empty ones, so that an error has the file's line number."""
    texts, previous_line_number = [], 1
    for line_number, text in _iterate_lines(chunks):
        texts.append("\n" * (line_number - previous_line_number) + text)
        previous_line_number = line_number
    return parse_json("".join(texts), 1)


def _chunk_object(document: dict[str, Any]) -> Iterator[Chunk]:
    """A list of rows under one key, columns as lists or as pandas writes them, or else a single row."""
    values = list(document.values())
    row_list_keys = [key for key, value in document.items() if value and isinstance(value, list) and _is_row(value[0])]
    if len(row_list_keys) > 1:
        raise InvalidInputError(
            f"it holds several lists of rows ({', '.join(row_list_keys[:5])}): save one in a file of its own"
        )
    if row_list_keys:
        return chunk_items(rows := document[row_list_keys[0]], len(rows))
    if all(isinstance(value, list) for value in values) and not _is_single_prompt(document):
        table = build_table_from_columns(document)
    elif not all(isinstance(value, dict) for value in values):
        return chunk_items([document], 1)
    elif all(value.keys() == values[0].keys() and all(map(str.isdigit, value)) for value in values):
        table = build_table_from_columns({name: [cells[row] for row in values[0]] for name, cells in document.items()})
    else:
        return chunk_items(values, len(values))
    return chunk_tables([table], len(table))


def _is_single_prompt(document: dict[str, Any]) -> bool:
    return "messages" in document or is_token_list(document.get("input_ids"))


def _has_prompt(document: dict[str, Any]) -> bool:
    """Whether a prompt column holds one text or one ShareGPT chat, and so is not a column of many rows."""
    values = (value for key, value in document.items() if normalize_name(key) in PROMPT_COLUMNS)
    return _is_single_prompt(document) or any(
        isinstance(value, str) or (isinstance(value, list) and all(_is_sharegpt_message(item) for item in value))
        for value in values
    )


def _is_sharegpt_message(value: object) -> bool:
    return isinstance(value, dict) and {"from", "value"} <= value.keys()


def _is_row(value: object) -> bool:
    return isinstance(value, dict) and not {"role", "content"} <= value.keys()
