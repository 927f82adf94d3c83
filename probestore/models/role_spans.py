"""Finds where each message of a chat lies in its rendered text."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from probestore.data.prompts import find_common_prefix
from probestore.prompt_types import REASONING_KEYS, ROLE_CODES, Message, RoleSpan, get_part_text

_ROLE_ALIASES = {"developer": "system", "model": "assistant", "ipython": "tool", "function": "tool"}
_STRUCTURED_KEYS = ("tool_calls", *REASONING_KEYS)


def find_role_spans(
    messages: list[Message], text: str, render: Callable[[list[Message]], str], marker: str
) -> tuple[RoleSpan, ...]:
    """The ranges of `text` that `messages` fill. Where ranges overlap, the later one applies.

    `render` gives the text of other messages, or "" if the template refuses them. `marker` is in no message.
    Nothing is searched for by its content, which can repeat, or equal the template's own text. One more rendering,
    with markers around each text, locates most messages. Any other is replaced, and lies where the result differs.
    """
    role_codes = [ROLE_CODES.get(_ROLE_ALIASES.get(message["role"]) or message["role"], 0) for message in messages]
    marked_spans = _find_marked_spans(messages, text, render, marker)
    spans: list[RoleSpan] = []

    def add_difference(index: int, replacement: Message, role_code: int) -> None:
        if replacement != messages[index]:
            variant = render([*messages[:index], replacement, *messages[index + 1 :]])
            spans.extend((start, end, role_code) for start, end in _find_difference(text, variant, marker))

    for index, (message, role_code) in enumerate(zip(messages, role_codes, strict=True)):
        spans += [(start, end, role_code) for start, end in marked_spans.get(index, ())]
        if index not in marked_spans or any(message.get(key) for key in _STRUCTURED_KEYS):
            add_difference(index, _replace_values(message, marker), role_code)
        if isinstance(responses := message.get("tool_responses"), list):
            responses = [item | {"response": marker} if isinstance(item, dict) else item for item in responses]
            add_difference(index, message | {"tool_responses": responses}, ROLE_CODES["tool"])
    return tuple(spans)


def _find_marked_spans(
    messages: list[Message], text: str, render: Callable[[list[Message]], str], marker: str
) -> dict[int, list[tuple[int, int]]]:
    """The ranges of each message whose content the template prints whole, by message index."""
    marked_text = render([_mark_content(message, f"{marker}{index:06d}") for index, message in enumerate(messages)])
    pieces = re.split(rf"{marker}(\d{{6}})([01])", marked_text)
    if "".join(pieces[::3]) != text:
        return {}
    boundaries: dict[int, list[tuple[str, int]]] = {}
    offset = 0
    for piece, index, side in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        offset += len(piece)
        boundaries.setdefault(int(index), []).append((side, offset))
    return {
        index: [(start, end) for (_, start), (_, end) in zip(items[::2], items[1::2], strict=True)]
        for index, items in boundaries.items()
        if "".join(side for side, _ in items) == "01" * (len(items) // 2)
    }


def _mark_content(message: Message, tag: str) -> Message:
    """The markers go inside the outer whitespace, so that a template trims the same characters."""

    def mark_text(text: str) -> str:
        stripped = text.strip()
        return text.replace(stripped, f"{tag}0{stripped}{tag}1", 1) if stripped else text

    content: Any = message.get("content")
    if isinstance(content, str):
        return message | {"content": mark_text(content)}
    if _is_text_parts(content):
        return message | {"content": [part | {"text": mark_text(part["text"])} for part in content]}
    return message


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and get_part_text(part) is not None for part in content
    )


def _replace_values(message: Message, marker: str) -> Message:
    """The message with `marker` for its content, its reasoning and the arguments of its tool calls."""
    replacement = message | {key: marker for key in REASONING_KEYS if message.get(key)}
    content = message.get("content")
    if isinstance(content, list) and any(isinstance(part, dict) and "type" in part for part in content):
        replacement["content"] = [{"type": "text", "text": marker}]
    elif content.strip() if isinstance(content, str) else content is not None:
        replacement["content"] = marker
    if isinstance(calls := message.get("tool_calls"), list):
        replacement["tool_calls"] = [_replace_arguments(call, marker) for call in calls]
    return replacement


def _replace_arguments(call: Any, marker: str) -> Any:
    if not isinstance(call, Mapping):
        return call
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _replace_arguments(call["function"], marker)}
    return {**call, "arguments": {marker: marker} if isinstance(call.get("arguments"), Mapping) else marker}


def _find_difference(text: str, variant: str, marker: str) -> list[tuple[int, int]]:
    """The range of `text` that `variant` replaces, without outer whitespace. Empty if `variant` lacks `marker`."""
    if marker not in variant:
        return []
    start = len(find_common_prefix([text, variant.partition(marker)[0]]))
    end = len(text) - len(find_common_prefix([text[start:][::-1], variant.rpartition(marker)[2][::-1]]))
    difference = text[start:end]
    start, end = end - len(difference.lstrip()), start + len(difference.rstrip())
    return [(start, end)] if start < end else []
