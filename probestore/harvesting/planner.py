"""Renders, tokenizes and partitions one row group. It runs on a worker, or on the driver for the first group."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from probestore.data.template import Template
from probestore.engine import common_length
from probestore.harvesting.partitioner import partition_rows
from probestore.harvesting.prompt_texts import PromptTexts, RenderingOptions
from probestore.harvesting.template_prefix import find_template_prefix
from probestore.harvesting.tokenized_rows import PackedRows, RowPacker, TokenizedRow, tokenize_rows
from probestore.harvesting.windows import WindowCutter
from probestore.models.architectures import is_masked_language_model
from probestore.models.source import ModelSource
from probestore.models.tokenizer import TokenIds
from probestore.prompt_types import RenderedPrompt
from probestore.store.append import RowGroupPlan, hash_prompt
from probestore.store.format import HarvestSettings

TOKENIZER_BATCH_LIMITS = (8192, 1 << 21)  # rows, characters


@dataclass(frozen=True)
class PlannedGroup:
    """What the store records, and the tokenized rows of each part. All rows begin with `common_prefix_ids`."""

    plan: RowGroupPlan
    rows_by_part: list[PackedRows]
    common_prefix_ids: TokenIds


@dataclass(frozen=True)
class RowGroupPlanner:
    source: ModelSource
    template: Template | None
    rendering: RenderingOptions
    settings: HarvestSettings
    truncate: bool

    @cached_property
    def _rendering_key(self) -> str:
        template_arguments = self.template and self.template.__reduce__()[1]
        tokenizer = self.source.prompt_tokenizer.tokenizer
        return repr((template_arguments, self.rendering, tokenizer.chat_template, tokenizer.special_tokens_map))

    def hash_contents(self, content_hashes: Sequence[str]) -> str:
        """Combine the hashes of rows with all else that determines their prompts."""
        return hashlib.sha256(ascii((self._rendering_key, content_hashes)).encode()).hexdigest()[:32]

    def render_prompts(self, table: pa.Table, first_row: int) -> PromptTexts:
        return PromptTexts.render(table, self.template, self.source.prompt_tokenizer, self.rendering, first_row)

    def plan_rows(self, prompts: PromptTexts, first_row: int, inputs: pa.Table, content_hash: str) -> PlannedGroup:
        """Tokenize each prompt once, and partition the rows. Raises for a prompt that the model cannot read."""
        has_windows, can_share_states = bool(self.settings.window), not is_masked_language_model(self.source.config)
        # Sorting makes prompts with a common prefix adjacent. Windows share next to nothing, and keep the input order.
        order = list(range(len(prompts)))
        if not has_windows:
            order.sort(key=prompts.get_sort_key)
        packer, previous_ids = RowPacker(), np.empty(0, np.int32)
        lengths, shared_lengths, windows, window_hashes = [], [], [], []
        for row in self._iterate_tokenized_rows(prompts, order, first_row):
            packer.add_row(row)
            lengths.append(len(row.tokens.ids))
            # A row never shares its last token.
            shared_lengths.append(common_length(row.tokens.ids[:-1], previous_ids) if can_share_states else 0)
            previous_ids = row.tokens.ids
            if has_windows:
                document_index = row.input_row_index - first_row
                windows.append((document_index, row.window_start, prompts.hashes[document_index]))
                window_hashes.append(hash_prompt("", False, token_ids=row.tokens.ids))
        prefix_ids = previous_ids[: min(min(shared_lengths[1:], default=0), lengths[0] - 1)].copy()
        starts, token_counts = partition_rows(
            np.array(lengths), np.array(shared_lengths), len(prefix_ids), self.settings, self.source.identity
        )
        plan = RowGroupPlan.build(
            np.array(window_hashes, np.int64) if has_windows else prompts.hashes,
            inputs,
            np.split(np.arange(len(lengths)) if has_windows else np.array(order), starts[1:]),
            token_counts,
            np.array(windows, np.int64) if has_windows else None,
            content_hash,
        )
        return PlannedGroup(plan, packer.split_rows(starts.tolist()), prefix_ids)

    def _iterate_tokenized_rows(self, prompts: PromptTexts, order: list[int], first_row: int) -> Iterator[TokenizedRow]:
        max_rows, max_characters = TOKENIZER_BATCH_LIMITS
        start = character_count = 0
        for stop, index in enumerate(order, 1):
            character_count += prompts.count_characters(index)
            if stop - start == max_rows or character_count >= max_characters or stop == len(order):
                batch = order[start:stop]
                row_indices = [first_row + index for index in batch]
                yield from tokenize_rows(
                    self.source, self.settings, prompts.get_prompts(batch), row_indices, self.truncate
                )
                start, character_count = stop, 0

    def find_prefix_ids(self, first_prompt: RenderedPrompt, common_ids: TokenIds, is_whole_input: bool) -> TokenIds:
        """The store's shared prefix, given the `common_ids` of its first row group."""
        if is_masked_language_model(self.source.config):
            return common_ids
        if self.settings.window:
            return WindowCutter.from_source(self.source, self.settings.window).leading_ids
        if self.template is None:
            return common_ids if is_whole_input else common_ids[:0]
        tokenizer = self.source.prompt_tokenizer
        return find_template_prefix(self.template, tokenizer, self.rendering, first_prompt, common_ids)
