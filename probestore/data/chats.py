"""Reads a row's own chat: its messages in OpenAI or ShareGPT form, its tools and its template variables."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from probestore.data.cells import cells_of
from probestore.data.columns import find_table_column, normalize_name, require_column
from probestore.data.json_cells import decode_json_text
from probestore.errors import InvalidInputError
from probestore.prompt_types import Chat, Message, join_text_parts

_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_OPTIONAL_COLUMNS = ("tools", "chat_template_kwargs", "system", *_MEDIA_COLUMNS)
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
}


def read_chats(rows: pa.Table | Sequence[Mapping[str, Any]], first_row: int = 0) -> Iterator[Chat]:
    """Each row's chat, from the column `messages` or else ShareGPT's `conversations`."""
    if isinstance(rows, pa.Table):
        columns = _find_chat_columns(rows.column_names)
        records = (dict(zip(columns, cells, strict=True)) for cells in cells_of(rows, [*columns.values()], first_row))
    else:
        records = (
            {name: row[require_column(list(row), key)] for name, key in _find_chat_columns(list(row)).items()}
            for row in rows
        )
    for row_index, record in enumerate(records, first_row):
        if not (cell := record.get("messages") or record.get("conversations")):
            raise InvalidInputError(f"row {row_index} (counting from 0) has nothing in {next(iter(record))!r}")
        yield parse_chat(cell, row_index, record)


def _find_chat_columns(column_names: Sequence[str]) -> dict[str, str]:
    columns = {name: key for name in ("messages", "conversations") if (key := find_table_column(column_names, name))}
    return (columns or {"messages": require_column(column_names, "messages")}) | find_optional_columns(column_names)


def find_optional_columns(column_names: Sequence[str]) -> dict[str, str]:
    """The columns that `parse_chat` reads beside the messages: each standard name with its spelling in the table."""
    return {name: spelling for name in _OPTIONAL_COLUMNS if (spelling := find_table_column(column_names, name))}


def parse_json_object(value: object, description: str) -> dict[str, Any]:
    """A mapping, or the same as JSON text. None and "" are empty. `description` names the value in an error."""
    parsed = decode_json_text(value)
    if parsed is not None and not (isinstance(parsed, Mapping) and all(isinstance(key, str) for key in parsed)):
        raise InvalidInputError(f"{description} must be a JSON object, not {repr(value)[:60]}")
    return dict(parsed or {})


def parse_chat(cell: object, row_index: int, optional_cells: Mapping[str, Any] | None = None) -> Chat:
    """`optional_cells` are the row's values in the columns of `find_optional_columns`, by standard name."""
    row_name, optional_cells = f"row {row_index} (counting from 0)", optional_cells or {}
    items = decode_json_text(cell)
    if not isinstance(items, list) or not all(
        isinstance(item, Mapping) and isinstance(item.get("role") or item.get("from") or None, str) for item in items
    ):
        raise InvalidInputError(f"{row_name} is not a chat: that is a list of messages, each with a role and content")
    messages = (item if item.get("role") else _convert_sharegpt_message(item, row_name) for item in items)
    chat = Chat({key: value for key, value in message.items() if value is not None} for message in messages)
    for message in chat:
        if "content" not in message and "refusal" in message:  # OpenAI logs a refusal in place of the content.
            message["content"] = message.pop("refusal")
    if not chat or not all("content" in message or "tool_calls" in message for message in chat):
        raise InvalidInputError(f"{row_name} has a message with no content")
    if not items[0].get("role") and chat[0]["role"] != "system" and optional_cells.get("system"):
        chat.insert(0, {"role": "system", "content": str(optional_cells["system"])})
    for name in _MEDIA_COLUMNS:
        if optional_cells.get(name) is not None and any(_has_media_placeholder(message, name) for message in chat):
            raise InvalidInputError(f"{row_name} refers to its column {name!r}, and only text is supported")
    variables = optional_cells.get("chat_template_kwargs")
    chat.template_kwargs = parse_json_object(variables, f"chat_template_kwargs in {row_name}")
    if tools := decode_json_text(optional_cells.get("tools")):
        if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
            raise InvalidInputError(f"tools in {row_name} must be a list of JSON objects, not {repr(tools)[:60]}")
        chat.template_kwargs["tools"] = tools
    return chat


def split_reply(chat: Chat, row_index: int) -> tuple[Chat, str | None]:
    """The request, and the text of the assistant messages that end the chat, or None if there are none.

    Each tool call of the reply is one line of JSON after its message's content.
    """
    request = Chat(chat, chat.template_kwargs)
    while request and normalize_name(request[-1]["role"]) == "assistant":
        request.pop()
    if not request:
        raise InvalidInputError(f"row {row_index} (counting from 0) has a reply and no request before it")
    lines = []
    for message in chat[len(request) :]:
        lines.append(join_text_parts(message.get("content")))
        lines += [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
    return request, "\n".join(filter(None, lines)) if lines else None


def _convert_sharegpt_message(item: Mapping[str, Any], row_name: str) -> Message:
    speaker = item["from"].lower()
    message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": item.get("value")}
    if speaker == "function_call":
        calls = decode_json_text(item.get("value"))
        functions = [
            parse_json_object(call, f"a function_call in {row_name}")
            for call in (calls if isinstance(calls, list) else [calls])
        ]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in functions]}
    return message | {key: value for key, value in item.items() if key not in ("from", "value", *message)}


def _has_media_placeholder(message: Message, column_name: str) -> bool:
    return bool(re.search(rf"<\|?{column_name.removesuffix('s')}\w*\|?>", join_text_parts(message.get("content"))))
