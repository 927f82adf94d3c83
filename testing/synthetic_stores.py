"""Stores that are written without a model, from token ids and a function that gives their activations."""

import numpy as np
import pyarrow as pa
import torch

from probestore.engine.prefix_trie import PrefixTrie, common_length
from probestore.kernels.quantization import HookPointStates, quantize_states
from probestore.models.description import ModelDescription
from probestore.store.append import RowGroupPlan
from probestore.store.format import HarvestSettings, PartText
from probestore.store.parts import PartData, TokenIndex
from probestore.store.writer import StoreWriter


def write_synthetic_store(
    location, token_ids, rows_by_part, compute_activations, hidden_size, prefix=(), dtype="bfloat16", compress=False
):
    """One layer. `compute_activations(index)` gives [distinct tokens, hidden_size] for a part's TokenIndex."""
    prefix, hashes = np.array(prefix, np.int32), np.arange(len(token_ids))
    inputs, writer = pa.table({"row": hashes}), StoreWriter(location)
    settings = HarvestSettings("weights", "tokenizer", (0,), "all", "float32", dtype, 0, None)
    writer.create(
        settings, ModelDescription("synthetic", None, "weights", "tokenizer", 1, hidden_size), prefix.tolist()
    )
    for part in writer.add_row_group(RowGroupPlan.build(hashes, inputs, rows_by_part, [0] * len(rows_by_part))):
        rows = [np.asarray(token_ids[row], np.int32) for row in part.input_row_indices]
        trie = PrefixTrie(rows, prefix)
        spans, span_offsets = trie.get_spans()
        index = TokenIndex(
            trie.token_ids, np.array([common_length(row[:-1], prefix) for row in rows]), span_offsets, spans
        )
        activations = compute_activations(index).to(getattr(torch, settings.float_dtype))[None]
        stored_activations = quantize_states(activations) if settings.is_quantized else activations
        last_tokens = index.locate_tokens(np.arange(len(rows)), index.lengths - 1)
        vocabulary = {token_id: f" {token_id}" for token_id in np.unique(trie.token_ids).tolist()}
        text = PartText(["".join(map(vocabulary.get, row.tolist())) for row in rows], vocabulary)
        data = PartData(index, text, {"residual": HookPointStates(stored_activations, activations[:, last_tokens])})
        writer.create_part_writer(compress).commit_part(part.spec, data)
    return writer.finish()
