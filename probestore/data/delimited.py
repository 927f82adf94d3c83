"""CSV and TSV, through the standard library's reader. Every cell stays text."""

import contextlib
import csv
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from probestore.data.cells import ABSENT
from probestore.data.chunks import Chunk, TableChunk, batch_by_size
from probestore.data.columns import normalize_name
from probestore.data.lines import MAX_ROW_CHARACTERS, Line
from probestore.data.options import ReadOptions
from probestore.data.prompts import PROMPT_COLUMNS
from probestore.data.tables import build_table_from_columns, check_column_count
from probestore.errors import InvalidInputError

DELIMITERS = ",;\t|"
SAMPLE_LINE_COUNT = 200
MAX_TITLE_ROWS = 10
SINGLE_COLUMN_HEADERS = (*PROMPT_COLUMNS, "question", "request")  # never title rows

_Record = tuple[int, list[str]]  # the number of the first line, and the cells

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    skip_initial_space: bool = False  # a space follows each delimiter, as in "text, label"
    title_count: int = 0  # records above the header
    matching_count: int = 0  # sampled records with the header's cell count


def iterate_delimited_chunks(lines: Iterator[Line], options: ReadOptions) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample = list(itertools.islice(lines, SAMPLE_LINE_COUNT))
    dialect = _detect_dialect(sample, options)
    records = _parse_records(
        itertools.chain(sample, lines), dialect.delimiter, options.quotes, dialect.skip_initial_space
    )
    for line_number, cells in itertools.islice(records, dialect.title_count):
        log.warning("line %d is taken as a title, not a row: %r", line_number, cells[0][:60])
    header = list(options.names or next(records, (0, []))[1])
    check_column_count(len(header))
    rows = _fit_to_header(records, header, dialect.delimiter)
    for batch, _ in batch_by_size(rows, lambda row: len("".join(row[1]))):
        line_numbers, row_cells = zip(*batch, strict=True)
        yield TableChunk(np.array(line_numbers), _build_table(header, row_cells), position_unit="line")


def _fit_to_header(records: Iterable[_Record], header: list[str], delimiter: str) -> Iterator[_Record]:
    for line_number, cells in records:
        if len(cells) != len(header):
            if not _matches_header(cells, header):
                raise InvalidInputError(
                    f"line {line_number} does not have the cells of {delimiter.join(header)[:60]!r} (it has "
                    f"{len(cells)}): quote cells that hold delimiters or line breaks, or set --read delimiter=C "
                    "or --read skip=LINES"
                )
            cells = (cells + [""] * len(header))[: len(header)]
        yield line_number, cells


def _build_table(header: list[str], rows: Sequence[list[str]]) -> pa.Table:
    """A row has a column with no name only where its cell is not empty."""
    columns: dict[str, Sequence[object]] = {}
    for index, (name, cells) in enumerate(zip(header, zip(*rows, strict=True), strict=True)):
        if name in columns:
            raise InvalidInputError(
                f"two columns are named {name!r}: rename one, or set --read skip=1 --read names=A,B"
            )
        if name.strip():
            columns[name] = cells
        elif any(cells):
            columns[f"column {index + 1}"] = [cell or ABSENT for cell in cells]
    return build_table_from_columns(columns)


def _parse_records(
    lines: Iterable[Line], delimiter: str, quotes: bool | None, skip_initial_space: bool
) -> Iterator[_Record]:
    """Each record that is not blank, with the number of its first line."""
    line_numbers: list[int] = []

    def iterate_texts() -> Iterator[str]:
        for line_number, text in lines:
            line_numbers.append(line_number)
            yield text

    quoting: Literal[0, 3] = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    try:
        for cells in csv.reader(
            iterate_texts(), delimiter=delimiter, quoting=quoting, skipinitialspace=skip_initial_space, strict=True
        ):
            # Tab-separated files are often written with no quoting, where an unmatched quote would merge rows.
            if len(line_numbers) > 1 and delimiter == "\t" and quotes is None and any(map(_contains_rows, cells)):
                raise InvalidInputError(
                    f"lines {line_numbers[0]} to {line_numbers[-1]} are one row if quotes enclose cells, "
                    "and several if they are text: set --read quotes=yes or --read quotes=no"
                )
            if any(map(str.strip, cells)):
                yield line_numbers[0], cells
            line_numbers.clear()
    except csv.Error as error:
        raise InvalidInputError(
            f"line {line_numbers[0]} has a quoted cell that does not end properly ({error}): "
            "double the quotes inside it, or set --read quotes=no if quotes are ordinary text"
        ) from None


def _contains_rows(cell: str) -> bool:
    return "\t" in cell and "\n" in cell


def _matches_header(cells: list[str], header: list[str]) -> bool:
    """Spreadsheets leave empty cells at the end of the header or of a row."""
    return _count_used_cells(header) <= len(cells) and _count_used_cells(cells) <= len(header)


def _count_used_cells(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _detect_dialect(sample: list[Line], options: ReadOptions) -> _Dialect:
    """The delimiter under which the most records match a header of several columns. With none, there is one column."""
    dialects = [_score_dialect(sample, delimiter, options) for delimiter in options.delimiter or DELIMITERS]
    best_dialect, *other_dialects = sorted(dialects, key=lambda dialect: -dialect.matching_count)
    if options.format == "tsv" and options.delimiter is None:
        tab_dialect = dialects[DELIMITERS.index("\t")]
        if tab_dialect.matching_count or not best_dialect.matching_count or best_dialect.title_count or options.names:
            return tab_dialect
    if other_dialects and best_dialect.matching_count == other_dialects[0].matching_count > 0:
        raise InvalidInputError(
            f"both {best_dialect.delimiter!r} and {other_dialects[0].delimiter!r} split it into even columns: "
            "set --read delimiter=C"
        )
    return best_dialect


def _score_dialect(
    sample: list[Line], delimiter: str, options: ReadOptions, skip_initial_space: bool = False
) -> _Dialect:
    records: list[list[str]] = []
    # The delimiter may be wrong, or the sample end inside a cell. A real error is raised again when the file is read.
    with contextlib.suppress(InvalidInputError):
        records.extend(cells for _, cells in _parse_records(sample, delimiter, options.quotes, skip_initial_space))
    title_count = 0
    if (
        options.names is None
        and options.skip is None
        and not (records and normalize_name(records[0][0]) in SINGLE_COLUMN_HEADERS)
    ):
        title_count = len(list(itertools.takewhile(lambda cells: _count_used_cells(cells) == 1, records)))
    records = records[title_count:]
    if not records or len(header := list(options.names or records[0])) < 2 or title_count > MAX_TITLE_ROWS:
        return _Dialect(delimiter)
    if not skip_initial_space and not options.names and all(name.startswith(" ") for name in header[1:]):
        return _score_dialect(sample, delimiter, options, skip_initial_space=True)
    matching_count = sum(_matches_header(cells, header) for cells in records)
    # In a file of one column, a few rows that happen to hold a delimiter must not turn the rows above into titles.
    if title_count and matching_count < max(2, 0.9 * len(records)):
        return _Dialect(delimiter)
    return _Dialect(delimiter, skip_initial_space, title_count, matching_count)
