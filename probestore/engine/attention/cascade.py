"""The GPU back end that copies no cached keys.

It makes one fused call for the sequences' last spans, and one for each level of their earlier spans. In those,
neighbouring sequences with the same span are a single group of queries. The results merge by their log-sum-exps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from probestore.engine.attention import flash
from probestore.engine.attention.metadata import AttentionMetadata, accumulate_offsets

_DECODE_GROUP_COUNT = 4  # A decode level has this many groups or one for each sequence, so that its shape repeats.
_MAX_KEY_COUNT = 1 << 24  # The operator needs only an upper bound.


class LevelShape(NamedTuple):
    """What a captured graph fixes about one call. Its `group_count` groups take 3 * `group_count` + 2 indices."""

    group_count: int
    max_query_count: int
    window: int | None = None


class CascadePlan(NamedTuple):
    """The first level is the last spans'. `indices` holds each level's cu_seqlens_q, key starts and key counts."""

    shapes: tuple[LevelShape, ...]
    is_decode: bool
    indices: NDArray[np.int64]


def plan_cascade(metadata: AttentionMetadata, window: int | None) -> CascadePlan:
    if window is not None and metadata.key_counts.max() <= window:
        window = None
    starts, counts = metadata.last_spans.T
    if metadata.is_decode and window is not None:
        starts, counts = _clip_spans(starts, counts, counts - window)
    shape = LevelShape(len(starts), int(metadata.query_counts.max()), None if metadata.is_decode else window)
    levels = [(shape, metadata.cu_seqlens_q, starts, counts)]
    shared_span_counts, span_positions = np.diff(metadata.span_offsets) - 1, np.zeros_like(starts)
    for level in range(shared_span_counts.max()):
        spans = metadata.spans[metadata.span_offsets[:-1] + np.minimum(level, shared_span_counts)]
        starts, counts = (spans * (level < shared_span_counts)[:, None]).T
        if window is None:
            levels.append(_group_spans(starts, counts, metadata.cu_seqlens_q, metadata.is_decode))
        else:  # The window cuts the span differently for each token.
            owners = metadata.sequence_indices
            clipped = _clip_spans(
                starts[owners], counts[owners], metadata.positions + 1 - window - span_positions[owners]
            )
            levels.append(_group_spans(*clipped, np.arange(len(owners) + 1), metadata.is_decode))
        span_positions = span_positions + counts
    indices = [array for _, offsets, starts, counts in levels for array in (offsets, starts, [0], counts)]
    return CascadePlan(tuple(level[0] for level in levels), metadata.is_decode, np.concatenate(indices))


def _clip_spans(starts: NDArray, counts: NDArray, hidden_counts: NDArray) -> tuple[NDArray, NDArray]:
    hidden_counts = hidden_counts.clip(0, counts)
    return np.where(hidden_counts < counts, starts + hidden_counts, 0), counts - hidden_counts


def _group_spans(
    starts: NDArray, counts: NDArray, cu_seqlens_q: NDArray, is_decode: bool
) -> tuple[LevelShape, NDArray, NDArray, NDArray]:
    is_first = np.ones(len(starts), bool)
    is_first[1:] = (starts[1:] != starts[:-1]) | (counts[1:] != counts[:-1])
    firsts = np.flatnonzero(is_first)
    query_counts = np.diff(cu_seqlens_q[firsts], append=cu_seqlens_q[-1])
    if not is_decode:  # With one query a group, the operator would return its log-sum-exp in another layout.
        shape = LevelShape(len(firsts), max(2, int(query_counts.max())))
        return shape, accumulate_offsets(query_counts), starts[firsts], counts[firsts]
    if len(firsts) > _DECODE_GROUP_COUNT:
        return LevelShape(len(starts), 1), cu_seqlens_q, starts, counts
    padded = np.zeros((3, _DECODE_GROUP_COUNT), np.int64)
    padded[:, : len(firsts)] = query_counts, starts[firsts], counts[firsts]
    return LevelShape(_DECODE_GROUP_COUNT, len(starts)), accumulate_offsets(padded[0]), padded[1], padded[2]


class CascadeAttention:
    """A plan whose `indices` are on the device. All layers of a step share it."""

    def __init__(self, plan: CascadePlan, indices: torch.Tensor) -> None:
        self._plan = plan
        sizes = [shape.group_count + extra for shape in plan.shapes for extra in (1, 1, 0)]
        self._indices = indices.int().split(sizes)
        self._scaled_offsets: dict[int, Sequence[torch.Tensor]] = {1: self._indices[::3]}

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        """Queries [tokens, heads, head_dim] and a cache [slots, kv_heads, head_dim] give [tokens, heads, head_dim]."""
        # When decoding, the query heads of a group become queries of one head, so that each key is read once.
        fold = query.shape[1] // keys.shape[1] if self._plan.is_decode else 1
        if fold not in self._scaled_offsets:
            self._scaled_offsets[fold] = [offsets * fold for offsets in self._indices[::3]]
        query = query.unflatten(1, (-1, fold)).transpose(1, 2).flatten(0, 1).contiguous()
        levels = zip(
            self._plan.shapes, self._scaled_offsets[fold], self._indices[1::3], self._indices[2::3], strict=True
        )
        for level, (shape, offsets, starts, counts) in enumerate(levels):
            is_causal = level == 0 and not self._plan.is_decode
            limits = shape.max_query_count * fold, _MAX_KEY_COUNT
            partial, partial_lse = flash.attend_varlen(
                query, keys, values, offsets, starts, counts, *limits, is_causal, shape.window, scale
            )
            if level == 0:
                output, lse = partial, partial_lse
                continue
            partial_lse = partial_lse.nan_to_num(torch.nan, -torch.inf, -torch.inf)
            output = output.lerp_(partial, (partial_lse - lse).sigmoid_().T[..., None].to(output.dtype))
            if sinks is not None or level + 1 < len(self._plan.shapes):
                lse = lse.logaddexp(partial_lse)
        output = output.unflatten(0, (-1, fold))
        if sinks is not None:
            output *= (lse.T.unflatten(0, (-1, fold)) - sinks.view(-1, fold).T).sigmoid_()[..., None]
        return output.transpose(1, 2).flatten(1, 2).contiguous()
