"""Reads any source of rows into one Arrow table."""

import pyarrow as pa

from probestore.data.cells import ABSENT, has_absent_cells, read_column
from probestore.data.chunks import parse_chunks
from probestore.data.columns import KeyValueOptions, find_spellings, format_suggestion, parse_key_values
from probestore.data.sources import DataSource as DataSource
from probestore.data.sources import iterate_chunks
from probestore.data.tables import build_table_from_columns
from probestore.errors import InvalidInputError


def read_rows(
    source: DataSource, limit: int | None = None, *, columns: KeyValueOptions = (), options: KeyValueOptions = ()
) -> pa.Table:
    """Read rows, in order and under their own column names.

    Args:
        source: A path, URL, glob pattern or directory; a list of these whose first item is a `Path` or `InputPath`; an
            iterable of dicts, strings (column `text`) or chats (column `messages`); a dict of columns; an Arrow
            table; a data frame; or one split of a Hugging Face dataset.
        limit: The maximum number of rows to read. None reads all.
        columns: Aliases to add, as {"text": "sentence"} or ["text=sentence"].
        options: How to read a file, in either form: `format`, `encoding`, `skip`, `names`, `delimiter`, `quotes`.

    Returns:
        An Arrow table with at least one row.

    Raises:
        InvalidInputError: The source is unreadable, malformed, ambiguous or empty, or an option is invalid.

    Example:
        >>> read_rows([{"Sentence": "Lovely."}], columns={"text": "sentence"}).column_names
        ['Sentence', 'text']
    """
    return alias_columns(parse_chunks(iterate_chunks(source, limit, options, is_streamed=False)), columns)


def alias_columns(table: pa.Table, columns: KeyValueOptions, allow_missing: bool = False) -> pa.Table:
    """For "text=sentence", add `text` as a copy of `sentence`. A column called `text` becomes `text.original`.

    With `allow_missing`, the copy of a column that `table` lacks is absent from every row.
    """
    result = table
    for alias, source in parse_key_values(columns, "--column").items():
        spellings = find_spellings(table.column_names, source := str(source))
        if not spellings and not allow_missing:
            suggestion = format_suggestion(source, table.column_names)
            raise InvalidInputError(f"--column {alias}={source}: no column {source!r} ({suggestion})")
        if source in spellings and not has_absent_cells(table, source):
            spellings = [source]
        if spellings == [alias]:
            continue
        column = table.select(spellings)
        if len(spellings) != 1:
            cells = read_column(table, source, ABSENT) if spellings else [ABSENT] * len(table)
            column = build_table_from_columns({alias: cells})
        names = [f"{name}.original" if name == alias else name for name in result.column_names]
        result = result.rename_columns(names).append_column(column.field(0).with_name(alias), column.column(0))
    return result
