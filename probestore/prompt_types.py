"""A prompt before and after the model's chat template is applied."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The rules that turn a row into token ids. Stores and guards of format 1 have rendering version 1.
RENDERING_VERSION = 2

Message = dict[str, Any]
Span = tuple[int, int]
Role = Literal["system", "user", "assistant", "tool", "completion"]
RoleSpan = tuple[int, int, int]  # start, end and role code

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Stores hold these codes. Code 0 is no role: a chat template's own tokens, plain text, and rows given as token ids.
ROLE_CODES = {"system": 1, "user": 2, "assistant": 3, "tool": 4, "completion": 5}


class Chat(list[Message]):
    """Messages, with the other arguments of `apply_chat_template`. A row's `tools` are among `template_kwargs`."""

    def __init__(
        self,
        messages: Iterable[Message] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> None:
        super().__init__(messages)
        self.template_kwargs = dict(template_kwargs or {})
        self.continue_final_message = continue_final_message

    def with_defaults(self, template_kwargs: Mapping[str, Any], continue_final_message: bool) -> "Chat":  # noqa: UP037
        """A copy in which the chat's own `template_kwargs` override the given ones."""
        is_continued = self.continue_final_message or continue_final_message
        return Chat(self, {**template_kwargs, **self.template_kwargs}, is_continued)


class TokenPrompt(list[Any]):
    """Token ids, which the model reads unchanged: no special token is added or removed."""


class RenderedPrompt(NamedTuple):
    """`literal_spans` are the character ranges of `text` that spell a control token and are tokenized as text.

    `token_ids` are those of a `TokenPrompt`. Its `text` is their decoding, and is never tokenized.
    `role_spans` are the ranges that a chat's messages fill, if they were requested. They are in no hash.
    """

    text: str
    is_chat: bool = False
    literal_spans: tuple[Span, ...] = ()
    token_ids: NDArray[np.int32] | None = None
    role_spans: tuple[RoleSpan, ...] = ()


class TokenizedPrompt(NamedTuple):
    """For each token: its id, its (start, end) in the characters of the rendered text, and its role code."""

    ids: NDArray[np.int32]
    offsets: NDArray[np.int32]
    roles: NDArray[np.uint8]

    def take(self, positions: slice | np.ndarray) -> "TokenizedPrompt":  # noqa: UP037
        return TokenizedPrompt(self.ids[positions], self.offsets[positions], self.roles[positions])


def get_part_text(part: object) -> str | None:
    """The text of a content part, or None if it is not a text part."""
    if isinstance(part, Mapping) and part.get("type") in (None, "text", "input_text", "output_text", "refusal"):
        part = part.get("refusal" if part.get("type") == "refusal" else "text")
    return part if isinstance(part, str) else None


def join_text_parts(content: object) -> str:
    """The text of a message's `content`, which is a string, a list of parts, another JSON value or None."""
    if isinstance(content, list):
        return "".join(get_part_text(part) or "" for part in content)
    return "" if content is None else str(content)
