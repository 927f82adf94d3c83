"""Applies a model's chat template so that no part of a chat is dropped silently."""

import inspect
import itertools
import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError

from probestore.errors import InvalidInputError
from probestore.models.control_tokens import ControlTokens, create_marker
from probestore.models.role_spans import find_role_spans
from probestore.prompt_types import REASONING_KEYS, Chat, Message, RenderedPrompt, get_part_text, join_text_parts

log = logging.getLogger("probestore")

# Some chat templates print today's date, which would change every prompt at midnight.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_DATE_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZf"]
_TRUSTED_ROLES = ("system", "developer", "assistant", "model")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_CHECKED_KEYS = ("role", "content", "tool_calls", "tool_call_id", "tools")
_STRING_ROLES = ("system", "developer", "assistant", "tool")
# A shorter text can occur in the rendered prompt by chance.
_MIN_DISTINCTIVE_LENGTH = 16


class ChatError(InvalidInputError):
    """A chat that cannot be rendered. The caller adds the row index."""


class ChatRenderer:
    def __init__(self, tokenizer: Any, control_tokens: ControlTokens) -> None:
        self._tokenizer, self._control_tokens = tokenizer, control_tokens
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_kwargs = {*parameters, "messages", "conversations"} - {"tools", "documents"}
        self._marker = create_marker()
        self._logged_warnings: set[str] = set()
        self._checked_names = set(_CHECKED_KEYS)

    def render(self, chat: Chat, allow_omissions: bool = False, locate_roles: bool = False) -> RenderedPrompt:
        """Unless `allow_omissions`, refuses a chat whose messages, tool calls or tools the template omits."""
        if reserved := self._reserved_kwargs & chat.template_kwargs.keys():
            raise ChatError(f"chat_template_kwargs cannot set {min(reserved)!r}, which is not a template variable")
        if _is_continued(chat) and chat[-1].get("tool_calls"):
            raise ChatError("continue_final_message would drop the tool_calls of the final message")
        chat = _replace_messages(chat, [self._escape_message(_normalize_message(message)) for message in chat])
        try:
            chat, text = self._render_checked(self._join_unsupported_parts(chat), allow_omissions)
        except ChatError:
            if not (result := self._render_as_parts(chat, allow_omissions)):
                raise
            chat, text = result
        text, literal_spans = self._control_tokens.unescape(text)

        def render_variant(messages: list[Message]) -> str:
            return self._control_tokens.unescape(self._try_template(_replace_messages(chat, messages)))[0]

        role_spans = find_role_spans(chat, text, render_variant, self._marker) if locate_roles else ()
        return RenderedPrompt(text, True, literal_spans, role_spans=role_spans)

    def _render_checked(self, chat: Chat, allow_omissions: bool) -> tuple[Chat, str]:
        text = self.apply_template(chat)
        if not allow_omissions:
            self._check_omissions(chat, text)
        return chat, text

    def _join_unsupported_parts(self, chat: Chat) -> Chat:
        for role in dict.fromkeys(message["role"] for message in chat if _has_parts(message)):
            if not self._prints_parts(_convert_content(chat, {role}, wrap_strings=False)):
                messages = [_join_parts(message) if message["role"] == role else message for message in chat]
                chat = _replace_messages(chat, messages)
        return chat

    def _render_as_parts(self, chat: Chat, allow_omissions: bool) -> tuple[Chat, str] | None:
        """For a template that refuses or omits strings: the chat with each as one text part, and its text, or None.

        Some templates take parts from the user and strings from other roles, so smaller sets of roles are tried too.
        """
        optional_roles = [role for role in _STRING_ROLES if any(message["role"] == role for message in chat)]
        all_roles = {message["role"] for message in chat}
        for string_role_count in range(len(optional_roles) + 1):
            for string_roles in itertools.combinations(optional_roles, string_role_count):
                converted = _convert_content(chat, all_roles - set(string_roles), wrap_strings=True)
                if self._prints_parts(converted) and not _has_reasoning_parts(chat, string_roles):
                    with suppress(ChatError):
                        return self._render_checked(converted, allow_omissions)
        return None

    def apply_template(self, chat: Chat) -> str:
        """`apply_chat_template` with the fixed date, and no other check or conversion."""
        if not self._tokenizer.chat_template:
            raise InvalidInputError("the prompts are chats, but this model has no chat template: give it plain text")
        if not chat:
            raise ChatError("the chat has no messages")
        try:
            return self._tokenizer.apply_chat_template(
                list(chat),
                chat_template=_fix_date(self._get_template(chat)),
                tokenize=False,
                add_generation_prompt=chat[-1].get("role") != "assistant",
                continue_final_message=_is_continued(chat),
                **chat.template_kwargs,
            )
        except (TemplateError, AttributeError, LookupError, TypeError, ValueError) as error:
            reason = self._control_tokens.unescape(str(error).partition("\n")[0])[0]
            raise ChatError(f"the model's chat template refuses the chat: {reason[:300]}") from None

    def _get_template(self, chat: Chat) -> str:
        return self._tokenizer.get_chat_template(None, chat.template_kwargs.get("tools"))

    def _escape_message(self, message: Message) -> Message:
        escape = self._control_tokens.escape
        if message["role"] in _TRUSTED_ROLES:
            # Gemma 4 takes tool results as a field of the assistant's message.
            return {key: escape(value) if key == "tool_responses" else value for key, value in message.items()}
        message = escape(message)
        if _has_parts(message):
            # Adjacent parts can spell a token together, with or without the whitespace that a template trims.
            texts = [get_part_text(part) or "" for part in message["content"]]
            if self._control_tokens.pattern.search("".join(map(str.strip, texts))):
                message["content"] = [{"type": "text", "text": escape("".join(texts))}]
        return message

    def _prints_parts(self, chat: Chat) -> bool:
        """Whether the template prints the text of each content part, and not their list or nothing."""
        messages = []
        markers: list[str] = []
        for message in chat:
            if _has_parts(message):
                part_count = len(message["content"])
                markers += [f"{self._marker}{len(markers) + index:06d}" for index in range(part_count)]
                message = message | {"content": [{"type": "text", "text": marker} for marker in markers[-part_count:]]}
            messages.append(message)
        text = self._try_template(_replace_messages(chat, messages))
        prints_list = re.search(rf"""["']text["']: ?["']{self._marker}""", text)
        return not prints_list and all(marker in text for marker in markers)

    @cached_property
    def _string_roles(self) -> set[str]:
        """Those of "user" and "assistant" whose string content the template prints."""
        roles = ("user", "assistant")
        text = self._try_template(Chat({"role": role, "content": self._marker + role} for role in roles))
        return {role for role in roles if self._marker + role in text}

    def _check_omissions(self, chat: Chat, text: str) -> None:
        """Renders the chat again with a marker in each value that `text` does not evidently contain."""
        self._warn_about_unused_names(chat)
        if chat.template_kwargs.get("tools"):
            without_tools = Chat(chat, chat.template_kwargs | {"tools": None}, chat.continue_final_message)
            if self._try_template(without_tools) == text:
                raise ChatError("the model's chat template omits tools: remove them, or use a model that supports them")
        descriptions: dict[str, str] = {}

        def add_marker(value: object, description: str) -> str:
            descriptions[marker := f"{self._marker}{len(descriptions):06d}"] = description
            return f"{value}{marker}"

        messages = [dict(message) for message in chat]
        for index, message in enumerate(messages):
            role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
            if isinstance(content, str) and (stripped := content.strip()):
                is_distinctive = role in self._string_roles or len(stripped) >= _MIN_DISTINCTIVE_LENGTH
                if calls and stripped not in text:  # Llama 3 and gpt-oss omit it by design.
                    self._warn_once("the model's chat template omits the content of a message that has tool_calls")
                elif not calls and not (is_distinctive and stripped in text):
                    message["content"] = add_marker(content, f"message {index} (role {role!r})")
            if isinstance(calls, list):
                message["tool_calls"] = [
                    _rename_call(call, add_marker("tool", f"tool call {call_index} of message {index}"))
                    for call_index, call in enumerate(calls)
                ]
        if descriptions and (marked_text := self._try_template(_replace_messages(chat, messages))):
            for marker, description in descriptions.items():
                if marker not in marked_text:
                    raise ChatError(
                        f"the model's chat template omits {description}: remove it, or use a model that supports it"
                    )

    def _warn_about_unused_names(self, chat: Chat) -> None:
        names = {*chat.template_kwargs, *(key for message in chat for key in message)} - self._checked_names
        for name in sorted(names):
            aliases = REASONING_KEYS if name in REASONING_KEYS else (name,)
            if not any(re.search(rf"\b{re.escape(alias)}\b", self._get_template(chat)) for alias in aliases):
                self._warn_once(f"the model's chat template does not use {name!r}, so it is not in the prompt")
        self._checked_names |= names

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s", message)

    def _try_template(self, chat: Chat) -> str:
        """The rendered text, or "" if the template refuses the chat."""
        try:
            return self.apply_template(chat)
        except ChatError:
            return ""


@cache
def _fix_date(template: str) -> str:
    """Shadows the global `strftime_now` with a macro, because transformers passes no callable to a template."""
    if "strftime_now" not in template:
        return template
    filters = "".join(
        f"|replace('{directive}', '{_TEMPLATE_DATE.strftime(directive)}')" for directive in _DATE_DIRECTIVES
    )
    body = "{% for piece in format.split('%%') %}{{ '' if loop.first else '%' }}{{ piece" + filters + " }}{% endfor %}"
    return "{% macro strftime_now(format) %}" + body + "{% endmacro %}\n" + template


def _is_continued(chat: Chat) -> bool:
    return chat.continue_final_message and bool(chat) and chat[-1].get("role") == "assistant"


def _replace_messages(chat: Chat, messages: list[Message]) -> Chat:
    return Chat(messages, chat.template_kwargs, chat.continue_final_message)


def _has_parts(message: Message) -> bool:
    """A tool's result may be a list of other JSON values, which the template serializes."""
    content = message.get("content")
    if not isinstance(content, list) or not content:
        return False
    return message["role"] not in ("tool", "ipython") or any(
        isinstance(part, Mapping) and re.search("text|image|audio|video", str(part.get("type"))) for part in content
    )


def _normalize_message(message: Mapping[str, Any]) -> Message:
    """Drops null fields, as `apply_chat_template` does, gives text parts one form, and refuses media."""
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content")
    if isinstance(content, Mapping) and message["role"] not in ("tool", "ipython") and "type" in content:
        message["content"] = [content]
    elif content == []:
        message["content"] = "[]" if message["role"] in ("tool", "ipython") else ""
    if media_keys := [key for key in _MEDIA_KEYS if message.get(key)]:
        raise ChatError(f"a message has the field {media_keys[0]!r}, and only text is supported")
    if _has_parts(message):
        message["content"] = [_normalize_part(part) for part in message["content"]]
    return message


def _normalize_part(part: Any) -> Mapping[str, Any]:
    fields = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    media_keys = [key for key in _MEDIA_KEYS if key in fields]
    if (text := get_part_text(part)) is not None and not media_keys:
        return {"type": "text", "text": text}
    if fields.get("type") == "thinking":
        return fields
    part_type = fields.get("type") or next(iter(media_keys), type(part).__name__)
    raise ChatError(f"a message has a content part of type {part_type!r} with no text, and only text is supported")


def _join_parts(message: Message) -> Message:
    if not _has_parts(message):
        return message
    if any(get_part_text(part) is None for part in message["content"]):
        raise ChatError("the model's chat template does not support content parts of type 'thinking'")
    return message | {"content": join_text_parts(message["content"])}


def _convert_content(chat: Chat, part_roles: Collection[str], wrap_strings: bool) -> Chat:
    """Joins the parts of roles outside `part_roles`. With `wrap_strings`, the other roles' strings become parts."""
    messages = []
    for message in chat:
        if message["role"] not in part_roles and _has_parts(message):
            message = message | {"content": join_text_parts(message["content"])}
        elif message["role"] in part_roles and wrap_strings and isinstance(text := message.get("content"), str):
            message = message | {"content": [{"type": "text", "text": text}] if text else []}
        messages.append(message)
    return _replace_messages(chat, messages)


def _has_reasoning_parts(chat: Chat, roles: Collection[str]) -> bool:
    messages = (message for message in chat if message["role"] in roles and _has_parts(message))
    return any(get_part_text(part) is None for message in messages for part in message["content"])


def _rename_call(call: Any, name: str) -> Any:
    if not isinstance(call, Mapping):
        return name
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": {**call["function"], "name": name}}
    return {**call, "name": name}
