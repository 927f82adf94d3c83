"""Rows that spell a column differently give the same results together as alone."""

import itertools

import pytest

from probestore.data import Template, read_rows
from probestore.data.cells import read_column
from probestore.data.prompts import get_raw_prompts
from probestore.errors import InvalidInputError

TEXT_ROWS = [{"Text": "a"}, {"text": "b"}, {"TEXT ": "c"}, {"Text": "unused", "text": "d"}]
CHAT = [{"role": "user", "content": "a"}]
CHAT_ROWS = [
    {"Messages": CHAT, "Tools": [{"name": "f"}]},
    {"messages": CHAT * 2},
    {"MESSAGES": CHAT * 3, "tools": [{"name": "g"}]},
]


def render_with_variables(rows):
    return [(chat, chat.template_kwargs) for chat in Template("{{ messages }}").render(read_rows(rows))]


@pytest.mark.parametrize(
    ("rows", "convert"),
    [
        (TEXT_ROWS, lambda rows: Template("{{ text }}!").render(read_rows(rows))),
        (TEXT_ROWS, lambda rows: get_raw_prompts(read_rows(rows))),
        (TEXT_ROWS, lambda rows: read_column(read_rows(rows, columns=["question=text"]), "question")),
        (CHAT_ROWS, render_with_variables),
        (CHAT_ROWS, lambda rows: get_raw_prompts(read_rows(rows))),
    ],
)
def test_batch_equals_single_rows(rows, convert):
    for batch in (*itertools.permutations(rows, 2), rows):
        assert convert(list(batch)) == [convert([row])[0] for row in batch]


def test_exact_spelling_has_priority():
    assert read_column(read_rows(TEXT_ROWS), "text") == ["a", "b", "c", "d"]


@pytest.mark.parametrize("other_rows", [[], TEXT_ROWS])
def test_row_with_two_inexact_spellings_is_refused(other_rows):
    with pytest.raises(InvalidInputError, match="could each be 'text'"):
        Template("{{ text }}").render(read_rows([*other_rows, {"Text": "a", "TEXT": "b"}]))
