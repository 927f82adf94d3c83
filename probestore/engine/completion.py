"""Accumulates one request's generated tokens, and decides where its completion ends."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from probestore.models.tokenizer import PromptTokenizer, TokenIds
from probestore.reasoning import DELIMITER_STARTS, ends_in_reasoning, matches_stop_pattern
from probestore.sampling_params import SamplingParams

StopReason = Literal["eos", "stop", "length"]
_CONTEXT_TOKEN_COUNT = 12
_MAX_PENDING_TOKEN_COUNT = 8  # more than the tokens of one character


@dataclass(frozen=True)
class Completion:
    """`ids` and `mean_logprob` include the end token, if one came; `text` does not."""

    text: str
    ids: tuple[int, ...]
    mean_logprob: float
    stop_reason: StopReason
    starts_in_reasoning: bool  # The prompt opened a reasoning block.


class Detokenizer:
    """Shared by an engine's requests. `token_texts` caches the text of tokens that are whole characters."""

    def __init__(self, encoder: PromptTokenizer, eos_ids: frozenset[int]) -> None:
        self.encoder, self.eos_ids = encoder, eos_ids
        self.token_texts: dict[int, str] = {}

    def decode_after(self, context_ids: list[int], token_ids: list[int]) -> str:
        """SentencePiece drops the space before a first token, so tokens are decoded after their context."""
        context = self.encoder.decode(context_ids)
        text = self.encoder.decode(context_ids + token_ids)
        if context.endswith("\ufffd") or not text.startswith(context):
            return self.encoder.decode(token_ids)
        text = text[len(context) :]
        if len(token_ids) == 1 and "\ufffd" not in text and DELIMITER_STARTS.isdisjoint(text):
            self.token_texts[token_ids[0]] = text
        return text


class CompletionBuilder:
    def __init__(self, prompt_ids: TokenIds, params: SamplingParams, detokenizer: Detokenizer) -> None:
        self.ids: list[int] = []
        self.completion: Completion | None = None
        self._prompt_ids, self._detokenizer = prompt_ids, detokenizer
        self._eos_ids, self._token_texts = detokenizer.eos_ids, detokenizer.token_texts
        self._max_new_tokens, self._stop = params.max_new_tokens, re.compile(params.stop) if params.stop else None
        self._logprob_sum = 0.0
        self._text = ""  # of all tokens but the last `_pending_count`, which end inside a character
        self._pending_count = 0
        self._may_have_delimiter = False

    def append(self, token: int, logprob: float) -> bool:
        """Returns whether the completion has ended."""
        self.ids.append(token)
        self._logprob_sum += logprob
        if token in self._eos_ids:
            self.finish("eos")
        elif self._stop is not None and self._reaches_stop(self._stop, token):
            self.finish("stop")
        elif len(self.ids) == self._max_new_tokens:
            self.finish("length")
        return self.completion is not None

    @property
    def has_end_token(self) -> bool:
        return self.ids[-1] in self._eos_ids

    def finish(self, reason: StopReason) -> Completion:
        text = self._decode(0, len(self.ids) - (reason == "eos"))
        self.completion = Completion(
            text, tuple(self.ids), self._logprob_sum / len(self.ids), reason, self._starts_in_reasoning
        )
        return self.completion

    def _reaches_stop(self, stop: re.Pattern[str], token: int) -> bool:
        if self._pending_count or (text := self._token_texts.get(token)) is None:
            self._pending_count += 1
            text = self._decode(len(self.ids) - self._pending_count, len(self.ids))
            if text.endswith("\ufffd") and self._pending_count < _MAX_PENDING_TOKEN_COUNT:
                return False
            self._pending_count = 0
            self._may_have_delimiter |= not DELIMITER_STARTS.isdisjoint(text)
        self._text += text
        if self._may_have_delimiter or stop.search(self._text):
            return matches_stop_pattern(stop.pattern, self._text, self._starts_in_reasoning)
        return False

    @cached_property
    def _starts_in_reasoning(self) -> bool:
        return ends_in_reasoning(self._detokenizer.encoder.decode(self._prompt_ids.tolist()))

    def _decode(self, start: int, stop: int) -> str:
        context_ids = (
            self._prompt_ids[-_CONTEXT_TOKEN_COUNT:].tolist() + self.ids[max(0, start - _CONTEXT_TOKEN_COUNT) : start]
        )
        return self._detokenizer.decode_after(context_ids[-_CONTEXT_TOKEN_COUNT:], self.ids[start:stop])
