"""What one part holds: activations for its distinct tokens, an index from rows to those tokens, and text."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probestore.store.annotations import TokenAnnotations
from probestore.store.arrays import count_shards
from probestore.store.format import (
    ACTIVATIONS_ARRAY,
    ANNOTATIONS_ARRAY,
    CHANNEL_STATISTICS_ARRAY,
    DECODE_STEP_ARRAY,
    INDEX_ARRAY,
    ITEM_BYTES,
    LAST_TOKEN_ARRAY,
    TEXT_ARRAY,
    TOKEN_SCALES_ARRAY,
    HarvestSettings,
    PartAttributes,
    PartSpec,
    PartText,
    format_array_name,
)
from probestore.store.manifests import ArrayPayload, Manifest, commit_manifest
from probestore.store.storage import Storage
from probestore.tokens import concatenate_ranges

if TYPE_CHECKING:
    import torch

    from probestore.kernels.quantization import HookPointStates


@dataclass(frozen=True)
class TokenIndex:
    """Row `r` is the concatenation of the (start, length) pairs `spans[span_offsets[r] : span_offsets[r + 1]]`.

    Its first `prefix_lengths[r]` tokens are the store's shared prefix, and the rest are its suffix.
    In a store of every generated token, its last `generated_counts[r]` tokens are those.
    """

    token_ids: np.ndarray
    prefix_lengths: np.ndarray
    span_offsets: np.ndarray
    spans: np.ndarray
    generated_counts: np.ndarray | None = None

    def to_array(self) -> np.ndarray:
        sections = [self.token_ids, self.prefix_lengths, self.span_offsets, self.spans.ravel()]
        if self.generated_counts is not None:
            sections.append(self.generated_counts)
        return np.concatenate(sections).astype(np.int32)

    @staticmethod
    def from_array(values: np.ndarray, token_count: int, row_count: int) -> TokenIndex:
        token_ids, prefix_lengths, offsets, rest = np.split(values, np.cumsum([token_count, row_count, row_count + 1]))
        spans, generated_counts = rest[: 2 * offsets[-1]].reshape(-1, 2), rest[2 * offsets[-1] :]
        return TokenIndex(
            token_ids, prefix_lengths, offsets, spans, generated_counts if len(generated_counts) else None
        )

    @staticmethod
    def from_manifest(manifest: Manifest) -> TokenIndex:
        values = manifest.open_layer(INDEX_ARRAY).read_all()
        return TokenIndex.from_array(values, manifest.part.distinct_token_count, manifest.part.row_count)

    @cached_property
    def _span_starts(self) -> np.ndarray:
        """The offset of each span in the concatenation of all rows."""
        return np.concatenate([[0], np.cumsum(self.spans[:, 1], dtype=np.int64)])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self._span_starts[self.span_offsets])

    @property
    def prompt_lengths(self) -> np.ndarray:
        return self.lengths if self.generated_counts is None else self.lengths - self.generated_counts

    def locate_tokens(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        """Return the index of the distinct token at each of `positions` in the corresponding one of `rows`."""
        offsets = self._span_starts[self.span_offsets[rows]] + positions
        span_indices = np.searchsorted(self._span_starts, offsets, side="right") - 1
        return self.spans[span_indices, 0] + offsets - self._span_starts[span_indices]

    def locate_row(self, row: int, suffix_only: bool = False) -> np.ndarray:
        return self.locate_rows(np.array([row]), suffix_only)[0]

    def locate_rows(self, rows: np.ndarray, suffix_only: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated distinct token indices of `rows`, and each row's offset in them."""
        starts = self.prefix_lengths[rows] * suffix_only
        token_counts = self.lengths[rows] - starts
        token_indices = self.locate_tokens(np.repeat(rows, token_counts), concatenate_ranges(starts, token_counts))
        return token_indices, np.cumsum(token_counts) - token_counts


@dataclass(frozen=True)
class PartData:
    """The contents of a part. Tensors are on the CPU, in the dtypes of `describe_state_arrays`."""

    index: TokenIndex
    text: PartText
    states: Mapping[str, HookPointStates]  # by hook point
    annotations: TokenAnnotations | None = None


class ArrayLayout(NamedTuple):
    dtype: str  # "bfloat16" is stored as uint16
    shape: list[int]


def describe_state_arrays(
    settings: HarvestSettings, hidden_size: int, row_count: int, token_count: int
) -> dict[str, ArrayLayout]:
    """Every array of states or of their statistics in a part with these counts, by name, in the manifest's order."""
    layouts: dict[str, ArrayLayout] = {}
    layer_count, float_dtype = len(settings.layers), settings.float_dtype
    for hook_point, width in settings.get_widths(hidden_size).items():
        kinds = {LAST_TOKEN_ARRAY: ArrayLayout(float_dtype, [layer_count, row_count, width])}
        if settings.tokens == "all":
            kinds[ACTIVATIONS_ARRAY] = ArrayLayout(settings.store_dtype, [layer_count, token_count, width])
        if settings.is_quantized:
            kinds[TOKEN_SCALES_ARRAY] = ArrayLayout("float32", [layer_count, token_count, 1])
            kinds[CHANNEL_STATISTICS_ARRAY] = ArrayLayout("float32", [layer_count, 2, width])
        if step_count := len(settings.decode_steps):
            kinds[DECODE_STEP_ARRAY] = ArrayLayout(float_dtype, [layer_count * step_count, row_count, width])
        layouts |= {format_array_name(kind, hook_point): layout for kind, layout in kinds.items()}
    return layouts


def count_state_files(settings: HarvestSettings, hidden_size: int, row_count: int, token_count: int) -> int:
    """Each of `describe_state_arrays` has a zarr.json and its shards."""
    layouts = describe_state_arrays(settings, hidden_size, row_count, token_count).values()
    return sum(1 + count_shards(shape[0], math.prod(shape[1:]) * ITEM_BYTES[dtype]) for dtype, shape in layouts)


def commit_part(storage: Storage, part: PartSpec, data: PartData, compress: bool, can_split: bool = True) -> Manifest:
    """`can_split` lets a large array have several shards, which format 1 does not allow."""
    payloads = {
        format_array_name(kind, hook_point): _encode_tensor(tensor, compress, can_split)
        for hook_point, states in data.states.items()
        for kind, tensor in _list_tensors(states).items()
    }
    text_bytes = json.dumps(data.text.to_json(), ensure_ascii=False).encode()
    payloads[INDEX_ARRAY] = ArrayPayload(data.index.to_array())
    payloads[TEXT_ARRAY] = ArrayPayload(np.frombuffer(text_bytes, np.uint8), is_compressed=True)
    if data.annotations is not None:
        payloads[ANNOTATIONS_ARRAY] = ArrayPayload(data.annotations.to_array(), is_compressed=True)
    has_decode_steps = any(states.generated is not None for states in data.states.values())
    attributes = compute_part_attributes(part, data.index, data.text, has_decode_steps)
    return commit_manifest(storage, part.name, attributes.to_json(), payloads)


def _list_tensors(states: HookPointStates) -> dict[str, torch.Tensor]:
    import torch

    tensors, activations = {LAST_TOKEN_ARRAY: states.last}, states.activations
    if isinstance(activations, torch.Tensor):
        tensors[ACTIVATIONS_ARRAY] = activations
    elif activations is not None:
        tensors[ACTIVATIONS_ARRAY] = activations.values
        tensors[TOKEN_SCALES_ARRAY] = activations.token_scales[..., None]
        tensors[CHANNEL_STATISTICS_ARRAY] = torch.stack([activations.channel_centers, activations.channel_scales], 1)
    if states.generated is not None:
        tensors[DECODE_STEP_ARRAY] = states.generated.flatten(0, 1)
    return tensors


def _encode_tensor(tensor: torch.Tensor, compress: bool, can_split: bool) -> ArrayPayload:
    import torch

    is_bfloat16 = tensor.dtype == torch.bfloat16
    return ArrayPayload(
        (tensor.view(torch.uint16) if is_bfloat16 else tensor).numpy(), compress, is_bfloat16, can_split
    )


def compute_part_attributes(
    part: PartSpec, index: TokenIndex, text: PartText, has_decode_steps: bool
) -> PartAttributes:
    completion_lengths = list(map(len, text.completion_ids)) if has_decode_steps else None
    return PartAttributes(
        part.hash,
        part.row_count,
        len(index.token_ids),
        int(index.prompt_lengths.sum()),
        completion_lengths,
        text.is_bidirectional,
    )


def read_part_text(manifest: Manifest) -> PartText:
    return PartText.from_json(json.loads(manifest.open_layer(TEXT_ARRAY).read_all().tobytes()))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """View a stored array as a tensor. Zarr has no bfloat16, so that dtype is stored as its uint16 bits."""
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
