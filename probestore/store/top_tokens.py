"""The table of top tokens, with the text of each and of its context."""

from typing import TYPE_CHECKING

import numpy as np

from probestore.errors import InvalidInputError
from probestore.kernels import TopScores
from probestore.store.catalog import Catalog
from probestore.store.parts import TokenIndex, read_part_text
from probestore.store.selection import PartSelection, map_in_threads, select_parts
from probestore.store.token_occurrences import POSITION_BITS
from probestore.tokens import concatenate_ranges

if TYPE_CHECKING:
    import pyarrow as pa


class TopTokens:
    """A scan fills `top_scores`, whose indices are locations. A context has `context_tokens` tokens before its last."""

    def __init__(self, k: int, probe_count: int, context_tokens: int) -> None:
        if not isinstance(context_tokens, int | np.integer) or context_tokens < 0:
            raise InvalidInputError(f"context_tokens must be an integer from 0 up, not {context_tokens!r}")
        self.top_scores = TopScores(k, probe_count)
        self._max_context_length = min(context_tokens + 1, 1 << POSITION_BITS)

    def build_table(self, catalog: Catalog) -> pa.Table:
        import pyarrow as pa

        top = self.top_scores
        rows, positions = np.divmod(top.indices.ravel(), 1 << POSITION_BITS)
        tokens, contexts = [""] * len(rows), [""] * len(rows)

        def read_texts(selection: PartSelection) -> None:
            manifest, local_indices, output_indices = selection
            index, vocabulary = TokenIndex.from_manifest(manifest), read_part_text(manifest).vocabulary
            stops = positions[output_indices] + 1
            lengths = np.minimum(stops, self._max_context_length)
            stored_tokens = index.locate_tokens(
                local_indices.repeat(lengths), concatenate_ranges(stops - lengths, lengths)
            )
            texts = [vocabulary[token_id] for token_id in index.token_ids[stored_tokens].tolist()]
            for output_index, end, length in zip(output_indices, lengths.cumsum(), lengths, strict=True):
                tokens[output_index], contexts[output_index] = texts[end - 1], "".join(texts[end - length : end])

        map_in_threads(catalog.storage, read_texts, select_parts(catalog, rows), 0)
        return pa.table(
            {
                "probe": np.arange(len(top.scores)).repeat(top.scores.shape[1]),
                "row": rows,
                "position": positions,
                "score": top.scores.ravel(),
                "token": pa.array(tokens, pa.string()),
                "context": pa.array(contexts, pa.string()),
            }
        )
