"""Finds a column by name, ignoring case and spacing."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from probestore.errors import InvalidInputError

KeyValueOptions = Mapping[str, object] | Sequence[str]


def normalize_name(name: str) -> str:
    """The form in which "Should Refuse", "should-refuse " and "should_refuse" are equal."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_closest_match(name: str, candidates: Iterable[str]) -> str | None:
    by_normalized_name = {normalize_name(candidate): candidate for candidate in candidates}
    matches = difflib.get_close_matches(normalize_name(name), by_normalized_name, n=1)
    return by_normalized_name[matches[0]] if matches else None


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest of `candidates`, or else the first 12."""
    candidates = list(candidates)
    if (match := find_closest_match(name, candidates)) is not None:
        return f"the nearest is {match!r}"
    preview = ", ".join(repr(candidate[:40]) for candidate in candidates[:12])
    return (
        f"there {'is' if len(candidates) == 1 else 'are'} {preview or 'none'}{', ...' if len(candidates) > 12 else ''}"
    )


def find_spellings(column_names: Sequence[str], name: str) -> list[str]:
    """The columns whose names equal `name` after normalization."""
    normalized_name = normalize_name(name)
    return [spelling for spelling in column_names if normalize_name(spelling) == normalized_name]


def has_column(column_names: Sequence[str], name: str) -> bool:
    return name in column_names or bool(find_spellings(column_names, name))


def find_column(column_names: Sequence[str], name: str) -> str | None:
    """The spelling of `name` in `column_names`. An exact match has priority, and several inexact ones are an error."""
    if name in column_names:
        return name
    spellings = find_spellings(column_names, name)
    if len(spellings) > 1:
        raise InvalidInputError(f"columns {spellings} could each be {name!r}: choose with --column {name}=NAME")
    return spellings[0] if spellings else None


def find_table_column(column_names: Sequence[str], name: str) -> str | None:
    """The name to pass to `cells.py`: the only spelling, or else `name`, which it then resolves for each row."""
    spellings = [name] if name in column_names else find_spellings(column_names, name)
    return name if len(spellings) > 1 else next(iter(spellings), None)


def require_column(column_names: Sequence[str], name: str) -> str:
    spelling = find_column(column_names, name)
    if spelling is None:
        raise InvalidInputError(
            f"no column {name!r} ({format_suggestion(name, column_names)}): choose one with --column {name}=NAME, "
            "or name the columns of a file that has no header with --read names=A,B"
        )
    return spelling


def parse_key_values(options: KeyValueOptions, flag: str) -> dict[str, object]:
    """Accept a mapping, or the KEY=VALUE strings of a repeated command-line flag."""
    if isinstance(options, Mapping):
        return dict(options)
    parsed: dict[str, object] = {}
    for option in [options] if isinstance(options, str) else options:
        key, _, value = option.partition("=")
        if not key.strip() or not value:
            raise InvalidInputError(f"{flag} takes KEY=VALUE, not {option!r}")
        parsed[key.strip()] = value
    return parsed
