"""A harvest's prompts as the model reads them, with their common prefix stored once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from probestore.data.prompts import Prompt, find_common_prefix, get_raw_prompts
from probestore.data.template import Template
from probestore.models.tokenizer import PromptTokenizer
from probestore.prompt_types import RENDERING_VERSION, Chat, RenderedPrompt
from probestore.store.append import hash_prompt

RENDER_BATCH_ROWS = 4096


@dataclass(frozen=True)
class RenderingOptions:
    """A harvest's defaults for every chat, and the rendering version with which its prompts must agree."""

    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    version: int = RENDERING_VERSION

    def apply_defaults(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, Chat):
            return prompt.with_defaults(self.chat_template_kwargs, self.continue_final_message or self.version == 1)
        return prompt


@dataclass(frozen=True)
class PromptTexts:
    """`suffixes` lack `common_prefix` in their text: few-shot prompts written out in full would take gigabytes."""

    common_prefix: str
    suffixes: list[RenderedPrompt]
    hashes: np.ndarray

    @staticmethod
    def render(
        table: pa.Table,
        template: Template | None,
        tokenizer: PromptTokenizer,
        options: RenderingOptions,
        first_row: int,
    ) -> PromptTexts:
        """Errors count the rows of `table` from `first_row`."""
        hashes, batches = np.empty(len(table), np.int64), []
        for start in range(0, len(table), RENDER_BATCH_ROWS):
            rows = table.slice(start, RENDER_BATCH_ROWS)
            row_indices = range(first_row + start, first_row + start + len(rows))
            prompts = template.render(rows, row_indices.start) if template else get_raw_prompts(rows, row_indices.start)
            prompts = list(map(options.apply_defaults, prompts))
            rendered = tokenizer.render(prompts, row_indices, options.version, locate_roles=True)
            hashes[start : start + len(rows)] = [hash_prompt(*prompt[:4]) for prompt in rendered]
            batch_prefix = find_common_prefix([prompt.text for prompt in rendered])
            batches.append((batch_prefix, [_replace_text(item, item.text[len(batch_prefix) :]) for item in rendered]))
        common_prefix = find_common_prefix([batch_prefix for batch_prefix, _ in batches])
        suffixes = [
            _replace_text(suffix, batch_prefix[len(common_prefix) :] + suffix.text)
            for batch_prefix, batch_suffixes in batches
            for suffix in batch_suffixes
        ]
        return PromptTexts(common_prefix, suffixes, hashes)

    def __len__(self) -> int:
        return len(self.suffixes)

    def get_sort_key(self, index: int) -> str:
        return self.suffixes[index].text

    def count_characters(self, index: int) -> int:
        return len(self.common_prefix) + len(self.suffixes[index].text)

    def get_prompts(self, indices: Iterable[int]) -> list[RenderedPrompt]:
        return [
            _replace_text(self.suffixes[index], self.common_prefix + self.suffixes[index].text) for index in indices
        ]


def _replace_text(prompt: RenderedPrompt, text: str) -> RenderedPrompt:
    return prompt if text == prompt.text else RenderedPrompt(text, *prompt[1:])
