"""Cuts a document's token ids into windows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from probestore.errors import InvalidInputError
from probestore.models.architectures import is_masked_language_model
from probestore.models.source import ModelSource
from probestore.models.tokenizer import TokenIds
from probestore.prompt_types import TokenizedPrompt


@dataclass(frozen=True)
class WindowCutter:
    """Each window begins with `leading_ids` and ends with `trailing_ids`, which have one id at most."""

    window: int
    leading_ids: TokenIds
    trailing_ids: TokenIds

    @staticmethod
    def from_source(source: ModelSource, window: int) -> WindowCutter:
        """BOS leads. A masked language model was trained with [CLS] before each input, and [SEP] after it."""
        tokenizer = source.prompt_tokenizer.tokenizer
        special_ids = tokenizer.bos_token_id, None
        if is_masked_language_model(source.config):
            special_ids = tokenizer.cls_token_id, tokenizer.sep_token_id
        leading_ids, trailing_ids = (np.array([] if id_ is None else [id_], np.int32) for id_ in special_ids)
        return WindowCutter(window, leading_ids, trailing_ids)

    @property
    def stride(self) -> int:
        return self.window - len(self.leading_ids) - len(self.trailing_ids)

    def validate_window(self, context_length: int | None, max_new_tokens: int) -> None:
        if self.stride < 1:
            raise InvalidInputError(f"window={self.window} leaves no token beside the model's special tokens")
        if context_length is not None and self.window + max_new_tokens > context_length:
            generation = f" with max_new_tokens={max_new_tokens}" if max_new_tokens else ""
            raise InvalidInputError(
                f"window={self.window}{generation} exceeds the model's context length of {context_length}"
            )

    def cut_document(self, text: str, tokens: TokenizedPrompt) -> Iterator[tuple[int, str, TokenizedPrompt]]:
        """Each window's start, counted after the document's own leading id; its slice of `text`; and its tokens."""
        leading_count, trailing_count = len(self.leading_ids), len(self.trailing_ids)
        first = leading_count * np.array_equal(tokens.ids[:1], self.leading_ids)
        last = len(tokens.ids) - trailing_count * np.array_equal(tokens.ids[-1:], self.trailing_ids)
        for start in range(first, max(last, first + 1), self.stride):
            stop = min(start + self.stride, last)
            ids, offsets, roles = tokens.take(slice(start, stop))
            # Text that no token covers, such as stripped spaces, stays with the window before it.
            text_start = 0 if start == first else int(offsets[0, 0])
            text_stop = len(text) if stop == last else int(max(offsets[-1, 1], tokens.offsets[stop, 0]))
            window_offsets = np.full((leading_count + len(ids) + trailing_count, 2), text_stop - text_start, np.int32)
            window_roles = np.zeros(len(window_offsets), np.uint8)
            window_offsets[:leading_count] = tokens.offsets[:1] if start == first == 1 else 0
            own_positions = slice(leading_count, leading_count + len(ids))
            window_offsets[own_positions], window_roles[own_positions] = offsets - text_start, roles
            window_ids = np.concatenate([self.leading_ids, ids, self.trailing_ids])
            yield start - first, text[text_start:text_stop], TokenizedPrompt(window_ids, window_offsets, window_roles)
