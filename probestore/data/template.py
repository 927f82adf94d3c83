"""Rows to prompts, through Jinja's sandbox. A row's text is only ever a value, never template source."""

import json
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import pyarrow as pa
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from probestore.data.cells import cells_of
from probestore.data.chats import read_chats, split_reply
from probestore.data.columns import require_column
from probestore.data.prompts import Prompt, is_empty
from probestore.errors import InvalidInputError
from probestore.prompt_types import Chat

LETTERS = string.ascii_uppercase


def parse_choices(cell: object) -> list[str]:
    """The options of a multiple-choice question: a list, the same as JSON text, or {"text": [...]}."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = json.loads(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("text")
    if not isinstance(cell, list) or not 2 <= len(cell) <= len(LETTERS) or any(map(is_empty, cell)):
        raise ValueError(f"choices must be a list of 2 to {len(LETTERS)} options, none empty, not {repr(cell)[:60]}")
    return [str(choice) for choice in cell]


def _enumerate_choices(cell: object) -> list[tuple[str, str]]:
    return list(zip(LETTERS, parse_choices(cell), strict=False))


def _validate_output(value: object) -> object:
    if value is None:
        raise ValueError("a value that it prints is empty")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"it prints a {type(value).__name__}, not text: pick a part, or use a filter such as join")
    return value


_JINJA = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_validate_output
)
_JINJA.filters["lettered"] = _enumerate_choices
# A row must give the same prompt every time, and a column may be called `range` or `namespace`.
del _JINJA.filters["random"]
_JINJA.globals.clear()


class Template:
    """A Jinja template from rows to prompts.

    Args:
        source: A string or a list of chat messages, with `{{ column }}` for a row's values. "{{ messages }}" alone is
            the row's own chat. A final assistant message in `source` is a prefill, and is continued.
        constants: Variables that do not come from the row.
        preamble: Literal text, or messages for a chat, that precede every prompt.
        chat_template_kwargs: Defaults for the variables of the model's chat template.
        drop_reply: Whether to remove the assistant messages that end a row's own chat.
        continue_final_message: Whether the final assistant message of a row's own chat is a prefill.

    Raises:
        InvalidInputError: `source` is malformed or uses no column, or is text while `chat_template_kwargs` is set.

    Example:
        >>> Template("Review: {{ text }}").render([{"text": "Lovely."}])
        ['Review: Lovely.']
    """

    def __init__(
        self,
        source: Prompt,
        constants: Mapping[str, Any] | None = None,
        preamble: Prompt = "",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        drop_reply: bool = False,
        continue_final_message: bool = False,
    ) -> None:
        self.source = source
        self._constants = dict(constants or {})
        self._preamble = preamble
        self._chat_template_kwargs = dict(chat_template_kwargs or {})
        self.drops_reply, self._continue_final_message = drop_reply, continue_final_message
        self.uses_row_chat = isinstance(source, str) and bool(re.fullmatch(r"\s*{{\s*messages\s*}}\s*", source))
        self.is_chat = self.uses_row_chat or not isinstance(source, str)
        self.drops_reply &= self.uses_row_chat
        if chat_template_kwargs and not self.is_chat:
            raise InvalidInputError("chat_template_kwargs needs a template that is a chat, and this one is plain text")
        self._texts = [source] if isinstance(source, str) else _get_contents(source)
        try:
            names = {name for text in self._texts for name in meta.find_undeclared_variables(_JINJA.parse(text))}
            self._compiled = [_JINJA.from_string(text) for text in self._texts]
        except jinja2.TemplateSyntaxError as error:
            raise InvalidInputError(f"line {error.lineno} of the template: {error.message}") from None
        self.columns: tuple[str, ...] = tuple(sorted(names - self._constants.keys()))
        self.constants_used = names & self._constants.keys()
        if not self.columns:
            raise InvalidInputError(
                "the template uses no column, so all prompts would be equal: write one as {{ text }}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        chat_options = self._chat_template_kwargs, self.drops_reply, self._continue_final_message
        return Template, (self.source, self._constants, self._preamble, *chat_options)

    @property
    def static_prefix(self) -> Prompt:
        """What every prompt starts with, whatever the row. Of a chat, the last message is only its beginning."""
        if self.uses_row_chat:
            return Chat(self._copy_preamble(), self._chat_template_kwargs, continue_final_message=True)
        texts = []
        for text in self._texts:
            static_statements: list[nodes.Node] = []
            statements = list(_iterate_statements(_JINJA.parse(text)))
            for statement in statements:
                if any(name.name in self.columns for name in statement.find_all(nodes.Name)):
                    break
                static_statements.append(statement)
            tree = nodes.Template(static_statements)
            tree.set_environment(_JINJA)
            texts.append(_JINJA.from_string(tree).render(self._constants))
            if len(static_statements) < len(statements):
                break
        return self._assemble_prompt(texts)

    def render(self, rows: pa.Table | Sequence[Mapping[str, Any]], first_row: int = 0) -> list[Prompt]:
        """Render one prompt for each row.

        Args:
            rows: An Arrow table, or a sequence of dicts.
            first_row: The index that errors give to the first of `rows`.

        Returns:
            Strings, or lists of messages if the template is a chat.

        Raises:
            InvalidInputError: A column that the template uses is missing or empty, or an expression fails.

        Example:
            >>> Template("{{ count + 1 }}").render([{"count": 1}, {"count": 2.5}])
            ['2', '3.5']
        """
        if self.uses_row_chat:
            return [self._complete_chat(chat, row) for row, chat in enumerate(read_chats(rows, first_row), first_row)]
        return [
            self._render_row(cells, row) for row, cells in enumerate(self._iterate_cells(rows, first_row), first_row)
        ]

    def _complete_chat(self, chat: Chat, row_index: int) -> Chat:
        if self.drops_reply:
            chat, _ = split_reply(chat, row_index)
        chat[:0] = self._copy_preamble()
        return chat.with_defaults(self._chat_template_kwargs, self._continue_final_message)

    def _iterate_cells(self, rows: pa.Table | Sequence[Mapping[str, Any]], first_row: int) -> Iterator[Sequence[Any]]:
        if isinstance(rows, pa.Table):
            return cells_of(rows, self.columns, first_row)
        return ([row[require_column(list(row), name)] for name in self.columns] for row in rows)

    def _render_row(self, cells: Sequence[Any], row: int) -> Prompt:
        values = dict(self._constants)
        for name, cell in zip(self.columns, cells, strict=True):
            if is_empty(cell):
                raise InvalidInputError(f"row {row} (counting from 0) has nothing in {name!r}")
            values[name] = cell
        try:
            return self._assemble_prompt([compiled.render(values) for compiled in self._compiled])
        except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InvalidInputError(f"the template fails on row {row} (counting from 0): {error}") from None

    def _assemble_prompt(self, texts: list[str]) -> Prompt:
        if isinstance(self.source, str):
            return f"{self._preamble}{texts[0]}"
        message_texts = zip(self.source, texts, strict=False)
        messages = self._copy_preamble() + [{**message, "content": text} for message, text in message_texts]
        return Chat(messages, self._chat_template_kwargs, continue_final_message=True)

    def _copy_preamble(self) -> list[dict[str, Any]]:
        return [] if isinstance(self._preamble, str) else [dict(message) for message in self._preamble]


def _get_contents(chat: object) -> list[str]:
    if not isinstance(chat, list | tuple) or not all(
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str)
        for message in chat
    ):
        raise InvalidInputError("a template is a string, or a list of messages that each have a role and content")
    return [message["content"] for message in chat]


def _iterate_statements(tree: nodes.Template) -> Iterator[nodes.Node]:
    """The top level of a template, with each piece of output as a statement of its own."""
    for node in tree.body:
        if isinstance(node, nodes.Output):
            yield from (nodes.Output([output_node], lineno=node.lineno) for output_node in node.nodes)
        else:
            yield node
