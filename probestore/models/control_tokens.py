"""Keeps the spelling of a control token in untrusted text from being tokenized as that token."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from probestore.models.token_offsets import Offsets
from probestore.prompt_types import Span


def create_marker() -> str:
    """A string that no input contains. Digits pass unchanged through template filters such as `tojson` and `upper`."""
    return str(10**30 + secrets.randbelow(10**30))


class ControlTokens:
    """The tokenizer's special tokens, and the other added tokens that its chat template spells."""

    def __init__(self, tokenizer: Any, backend: Tokenizer) -> None:
        templates = tokenizer.chat_template or ""
        template_source = "\0".join(templates.values()) if isinstance(templates, Mapping) else templates
        added_tokens = backend.get_added_tokens_decoder()
        self._backend = backend
        self._ids = {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if token.special or (token.content in template_source and not token.content.isspace())
        }
        self._special_spellings = {token.content for token in added_tokens.values() if token.special}
        self._marker = create_marker()
        self._placeholder_pattern = re.compile(rf"{self._marker}(\d{{9}})")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches the longest spelling first, as the tokenizer does."""
        return re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")

    def escape(self, value: Any) -> Any:
        """A copy of the JSON value with a placeholder for each spelling in its strings and keys."""
        if isinstance(value, str):
            return self.pattern.sub(lambda match: self._format_placeholder(match[0]), value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def unescape(self, text: str) -> tuple[str, tuple[Span, ...]]:
        """`text` with the spellings restored, and their character ranges."""
        pieces, spans, offset = self._placeholder_pattern.split(text), [], 0
        for index in range(1, len(pieces), 2):
            pieces[index] = self._backend.id_to_token(int(pieces[index]))
            start = offset + len(pieces[index - 1])
            offset = start + len(pieces[index])
            spans.append((start, offset))
        return "".join(pieces), tuple(spans)

    def find_special_spans(self, text: str) -> set[Span]:
        return {match.span() for match in self.pattern.finditer(text) if match[0] in self._special_spellings}

    def tokenize(self, text: str, literal_spans: Sequence[Span], add_special_tokens: bool) -> tuple[list[int], Offsets]:
        """The ids and offsets of `text`. Only the spellings outside the sorted `literal_spans` are control tokens."""
        pieces, offset = [], 0
        for start, end in [*literal_spans, (len(text), len(text))]:
            pieces += [self.escape(text[offset:start]), text[start:end]]
            offset = end
        backend, original_ids = self._placeholder_backend
        escaped_text = "".join(pieces)
        encoding = backend.encode(escaped_text, add_special_tokens=add_special_tokens)
        token_ids: list[int] = []
        offsets: list[Span] = []
        fields = zip(encoding.ids, encoding.tokens, encoding.offsets, encoding.sequence_ids, strict=True)
        for token_id, token, (start, end), sequence_id in fields:
            if sequence_id is None:  # Added by the post-processor.
                token_ids.append(token_id)
            elif token in self._ids and token in escaped_text[start:end]:
                # A Unigram model has the spelling in its own vocabulary too.
                for index, character in enumerate(token, escaped_text.index(token, start)):
                    piece_ids = [piece.id for piece in backend.model.tokenize(character)]
                    token_ids += piece_ids
                    offsets += [(index, index + 1)] * len(piece_ids)
                continue
            else:
                token_ids.append(original_ids.get(token_id, token_id))
            offsets.append((start, end))
        return token_ids, self._unescape_offsets(escaped_text, np.array(offsets, np.int32).reshape(-1, 2))

    def _unescape_offsets(self, escaped_text: str, offsets: Offsets) -> Offsets:
        matches = list(self._placeholder_pattern.finditer(escaped_text))
        growth = np.cumsum([0, *(len(match[0]) - len(self.unescape(match[0])[0]) for match in matches)])
        preceding_counts = np.searchsorted([match.end() for match in matches], offsets, side="right")
        return (offsets - growth[preceding_counts]).astype(np.int32)

    def _format_placeholder(self, spelling: str) -> str:
        return f"{self._marker}{self._ids[spelling]:09d}"

    @cached_property
    def _placeholder_backend(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer whose control tokens are spelled as placeholders, and a map from its added ids to the real ones.

        Tokenizing the whole text with it keeps the whitespace rules at token boundaries, which splitting would not.
        """
        definition = json.loads(self._backend.to_str())
        for token in definition["added_tokens"]:
            if token["content"] in self._ids:
                token["content"] = self._format_placeholder(token["content"])
        backend = Tokenizer.from_str(json.dumps(definition))
        added_ids = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
        return backend, {added_ids[token["content"]]: token["id"] for token in definition["added_tokens"]}
