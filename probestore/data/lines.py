"""A text file as numbered lines. Only LF, CRLF and CR end a line."""

import io
import itertools
from collections.abc import Iterator
from typing import IO

from probestore.errors import InvalidInputError

MAX_ROW_CHARACTERS = 16_000_000

Line = tuple[int, str]


def read_numbered_lines(file: IO[bytes], encoding: str, max_length: int = MAX_ROW_CHARACTERS) -> Iterator[Line]:
    """Lines keep their endings. A byte-order mark is dropped, also where joined files left one in the middle."""
    text_file = io.TextIOWrapper(file, encoding, newline="")
    try:
        yield from _read_lines(text_file, encoding, max_length)
    finally:
        if not file.closed:
            text_file.detach()  # The wrapper would close `file`, which the caller owns.


def _read_lines(text_file: IO[str], encoding: str, max_length: int) -> Iterator[Line]:
    for line_number in itertools.count(1):
        try:
            line = text_file.readline(max_length + 1)
        except UnicodeDecodeError as error:
            # The decoder reads one block ahead of the lines yielded.
            line_number += error.object[: error.start].count(b"\n")
            raise build_encoding_error(f"line {line_number}", encoding) from None
        except UnicodeError as error:
            raise build_encoding_error("it", encoding, f" ({error})") from None
        if not line:
            return
        if line_number == 1 and "\0" in line:
            raise build_encoding_error("line 1", encoding)
        if len(line) > max_length:
            raise build_length_error(line_number, max_length)
        yield line_number, line.removeprefix("\ufeff")


def build_encoding_error(subject: str, encoding: str, detail: str = "") -> InvalidInputError:
    return InvalidInputError(
        f"{subject} is not {encoding} text{detail}: "
        "save it as UTF-8, or name its encoding, as in --read encoding=cp1252 or --read encoding=utf-16"
    )


def build_length_error(line_number: int, max_length: int) -> InvalidInputError:
    return InvalidInputError(f"line {line_number} is longer than the limit of {max_length:,} characters")
