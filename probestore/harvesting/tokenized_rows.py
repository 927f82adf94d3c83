"""Store rows with their token ids, and the compressed form in which they travel from planning to harvesting."""

import pickle
from collections.abc import Sequence
from compression import zstd
from dataclasses import dataclass
from typing import NamedTuple

from probestore.harvesting.windows import WindowCutter
from probestore.models.source import ModelSource
from probestore.prompt_types import RenderedPrompt, TokenizedPrompt
from probestore.store.format import HarvestSettings

BLOCK_ROWS = 64


class TokenizedRow(NamedTuple):
    input_row_index: int
    window_start: int
    text: str
    tokens: TokenizedPrompt


def tokenize_rows(
    source: ModelSource,
    settings: HarvestSettings,
    prompts: Sequence[RenderedPrompt],
    input_row_indices: Sequence[int],
    truncate: bool,
) -> list[TokenizedRow]:
    """A row for each prompt or, with `settings.window`, for each of its windows."""
    tokenizer = source.prompt_tokenizer
    all_tokens = tokenizer.tokenize_with_offsets(prompts)
    if settings.window:
        cutter = WindowCutter.from_source(source, settings.window)
        # Only the checks are used: a document may exceed the context.
        tokenizer.validate_and_truncate([tokens.ids for tokens in all_tokens], truncate=True, rows=input_row_indices)
        return [
            TokenizedRow(row_index, *window)
            for row_index, prompt, tokens in zip(input_row_indices, prompts, all_tokens, strict=True)
            for window in cutter.cut_document(prompt.text, tokens)
        ]
    all_tokens = tokenizer.fit_to_context(all_tokens, settings.max_new_tokens, truncate, input_row_indices)
    return [
        TokenizedRow(row_index, 0, prompt.text, tokens)
        for row_index, prompt, tokens in zip(input_row_indices, prompts, all_tokens, strict=True)
    ]


@dataclass(frozen=True)
class PackedRows:
    """The rows from `start` up to `stop` of some compressed blocks."""

    blocks: list[bytes]
    start: int
    stop: int

    def unpack(self) -> list[TokenizedRow]:
        return [row for block in self.blocks for row in pickle.loads(zstd.decompress(block))][self.start : self.stop]


class RowPacker:
    """Compresses rows as they arrive, so that a long shared prefix is held once for each block, not for each row."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._rows: list[TokenizedRow] = []

    def add_row(self, row: TokenizedRow) -> None:
        self._rows.append(row)
        if len(self._rows) == BLOCK_ROWS:
            self._compress_block()

    def split_rows(self, starts: list[int]) -> list[PackedRows]:
        """The rows from each of `starts` up to the next. No row can be added afterwards."""
        stops = [*starts[1:], len(self._blocks) * BLOCK_ROWS + len(self._rows)]
        self._compress_block()
        return [
            PackedRows(
                self._blocks[start // BLOCK_ROWS : -(-stop // BLOCK_ROWS)],
                start % BLOCK_ROWS,
                start % BLOCK_ROWS + stop - start,
            )
            for start, stop in zip(starts, stops, strict=True)
        ]

    def _compress_block(self) -> None:
        self._blocks.append(zstd.compress(pickle.dumps(self._rows), level=1))
        self._rows = []
