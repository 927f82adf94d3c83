"""Reads some rows, layers and hook points of a part, in another store's dtype."""

from dataclasses import replace

import numpy as np
import torch

from probestore.errors import InvalidInputError
from probestore.kernels.quantization import HookPointStates, QuantizedStates, quantize_states
from probestore.prompt_types import TokenizedPrompt
from probestore.store.annotations import ROLE_COLUMN, TokenAnnotations
from probestore.store.format import (
    ACTIVATIONS_ARRAY,
    ANNOTATIONS_ARRAY,
    DECODE_STEP_ARRAY,
    LAST_TOKEN_ARRAY,
    HarvestSettings,
    PartText,
    StoreMetadata,
    format_array_name,
)
from probestore.store.manifests import Manifest
from probestore.store.parts import PartData, TokenIndex, as_tensor, read_part_text
from probestore.store.states import StateReader
from probestore.tokens import concatenate_ranges


def read_part_subset(manifest: Manifest, rows: np.ndarray, source: HarvestSettings, target: StoreMetadata) -> PartData:
    """The part of `target` that holds `rows`, which are indices in the part `manifest` of a store with `source`."""
    source_index = TokenIndex.from_manifest(manifest)
    index, tokens = _select_index_rows(source_index, rows, target)
    states = {
        hook_point: _read_states(manifest, hook_point, rows, tokens, source, target.settings)
        for hook_point in target.settings.hook_points
    }
    text, annotations = _select_text_rows(read_part_text(manifest), rows, index), None
    if ANNOTATIONS_ARRAY in manifest.arrays:
        stored = TokenAnnotations.from_manifest(manifest)

        def get_prompt(row: int, prompt_length: int) -> TokenizedPrompt:
            values, ids = stored.get_row(source_index, row), source_index.token_ids[source_index.locate_row(row)]
            return TokenizedPrompt(ids, values[:, :ROLE_COLUMN], values[:, ROLE_COLUMN]).take(slice(prompt_length))

        annotations = TokenAnnotations.build(index, map(get_prompt, rows, index.prompt_lengths, strict=True))
    return PartData(index, text, states, annotations)


def _select_index_rows(index: TokenIndex, rows: np.ndarray, target: StoreMetadata) -> tuple[TokenIndex, np.ndarray]:
    """The index of `rows` alone, and the distinct tokens of `index` that it keeps."""
    keeps_completions = target.settings.stores_completions and index.generated_counts is not None
    row_lengths = (index.lengths if keeps_completions else index.prompt_lengths)[rows]
    span_counts = np.diff(index.span_offsets)[rows]
    starts, lengths = index.spans[concatenate_ranges(index.span_offsets[rows], span_counts)].T.astype(np.int64)
    totals, first_spans = lengths.cumsum() - lengths, span_counts.cumsum() - span_counts
    lengths = np.minimum(lengths, (row_lengths + totals[first_spans]).repeat(span_counts) - totals)
    is_kept = lengths > 0
    starts, lengths = starts[is_kept], lengths[is_kept]
    edge_counts = [np.bincount(edges, minlength=len(index.token_ids) + 1) for edges in (starts, starts + lengths)]
    tokens = np.flatnonzero((edge_counts[0] - edge_counts[1]).cumsum())
    selected_index = TokenIndex(
        index.token_ids[tokens],
        np.minimum(index.prefix_lengths[rows], len(target.prefix_ids)),
        np.append(0, np.add.reduceat(is_kept, first_spans, dtype=np.int64).cumsum()),
        np.column_stack([tokens.searchsorted(starts), lengths]),
        (index.lengths - index.prompt_lengths)[rows] if keeps_completions else None,
    )
    return selected_index, tokens


def _select_text_rows(text: PartText, rows: np.ndarray, index: TokenIndex) -> PartText:
    names = ("prompts", "completions", "completion_ids", "mean_logprobs", "stop_reasons")
    lists = {name: [values[row] for row in rows] for name in names if (values := getattr(text, name))}
    vocabulary = {token_id: text.vocabulary[token_id] for token_id in np.unique(index.token_ids).tolist()}
    return replace(text, vocabulary=vocabulary, **lists)  # type: ignore[arg-type]


def _read_states(
    manifest: Manifest,
    hook_point: str,
    rows: np.ndarray,
    tokens: np.ndarray,
    source: HarvestSettings,
    target: HarvestSettings,
) -> HookPointStates:
    layer_indices, step_count = list(map(source.layers.index, target.layers)), len(source.decode_steps)

    def open_readers(kind: str, indices: list[int]) -> list[StateReader]:
        return [StateReader(manifest, format_array_name(kind, hook_point), index) for index in indices]

    def read_floats(kind: str, indices: list[int], selection: np.ndarray) -> torch.Tensor:
        readers, dtype = open_readers(kind, indices), getattr(torch, target.float_dtype)
        width = manifest.arrays[format_array_name(kind, hook_point)].shape[2]
        result = torch.empty((len(readers), len(selection), width), dtype=dtype)
        for layer_result, reader in zip(result, readers, strict=True):
            layer_result.copy_(as_tensor(reader.read_rows(selection, "float32")))
            if dtype == torch.float16 and not layer_result.isfinite().all():
                raise InvalidInputError(
                    f"store_dtype='float16' cannot hold the {hook_point} states in {manifest.name} of "
                    f"{manifest.storage.location}, which exceed 65,504: copy them to another store as 'bfloat16'"
                )
        return result

    activations: torch.Tensor | QuantizedStates | None = None
    if target.is_quantized:
        layers = [_read_quantized(reader, tokens) for reader in open_readers(ACTIVATIONS_ARRAY, layer_indices)]
        activations = QuantizedStates(*map(torch.cat, zip(*(vars(layer).values() for layer in layers), strict=True)))
    elif target.tokens == "all":
        activations = read_floats(ACTIVATIONS_ARRAY, layer_indices, tokens)
    generated = None
    if step_count:
        flat_indices = [index * step_count + step for index in layer_indices for step in range(step_count)]
        generated = read_floats(DECODE_STEP_ARRAY, flat_indices, rows).unflatten(0, (-1, step_count))
    return HookPointStates(activations, read_floats(LAST_TOKEN_ARRAY, layer_indices, rows), generated)


def _read_quantized(reader: StateReader, tokens: np.ndarray) -> QuantizedStates:
    """One layer. Stored int8 values keep their statistics, so that they are not rounded again."""
    values = as_tensor(reader.stored.read_rows(tokens)[None])
    if not reader.is_quantized:
        return quantize_states(values)
    centers, scales = as_tensor(reader.channel_statistics[:, None])
    return QuantizedStates(values, as_tensor(reader.token_scales[None, tokens]), centers, scales)
