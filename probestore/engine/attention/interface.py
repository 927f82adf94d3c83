"""The attention function that transformers calls in a packed step. The model's own code does everything else."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from probestore.engine.attention import flash
from probestore.engine.attention.cascade import CascadeAttention
from probestore.engine.attention.gathered import attend_gathered
from probestore.engine.attention.metadata import AttentionMetadata
from probestore.engine.kv_cache import KVCache
from probestore.kernels.attention import attend_spans

IMPLEMENTATION_NAME = "probestore"
_IGNORED_ARGUMENTS = frozenset(
    {"position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}
    | {"sliding_window", "return_dict", "logits_to_keep"}
)


class UnsupportedModelError(Exception):
    """A fast path cannot run this model. The message completes the phrase "because ..."."""


@dataclass(frozen=True)
class _MaskPlaceholder:
    """Replaces a mask tensor, and so tells each layer's attention the window that the model applies there."""

    window: int | None

    def __getitem__(self, _: object) -> Self:
        return self


@dataclass
class ForwardContext:
    """`cascades` are by window. `copies` are the source and target slots of keys to copy after each write."""

    metadata: AttentionMetadata
    kv_cache: KVCache
    slot_mapping: torch.Tensor
    copies: tuple[torch.Tensor, torch.Tensor] | None
    cascades: Mapping[int | None, CascadeAttention]
    call_count: int = 0
    # The windows of the calls that the fused operator supports, and whether it supports every call.
    fusable_windows: set[int | None] = field(default_factory=set)
    is_fusable: bool = True


_FORWARD_CONTEXT: ContextVar[ForwardContext] = ContextVar("forward_context")


@contextmanager
def set_forward_context(context: ForwardContext) -> Iterator[None]:
    token = _FORWARD_CONTEXT.set(context)
    try:
        yield
    finally:
        _FORWARD_CONTEXT.reset(token)


def attend_on_cpu(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, metadata: AttentionMetadata, *options: Any
) -> torch.Tensor:
    """Takes the arguments of `attend_gathered`."""
    arrays = metadata.sequence_indices, metadata.positions, metadata.span_offsets, metadata.spans
    return attend_spans(query, keys, values, *arrays, *options)


def _attend_cached(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """[1, heads, tokens, head_dim] tensors give [1, tokens, heads, head_dim].

    It takes no layer index, so that all blocks share one compilation.
    """
    context = _FORWARD_CONTEXT.get()
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    keys, values = context.kv_cache.write(context.call_count, context.slot_mapping.to(key.device), key, value)
    context.call_count += 1
    if context.copies is not None:
        sources, targets = (slots.to(key.device) for slots in context.copies)
        for cache in (keys, values):
            cache.index_copy_(0, targets, cache.index_select(0, sources))
    if softcap is None and flash.is_supported(query, values):
        context.fusable_windows.add(window)
        if window in context.cascades:
            return context.cascades[window].attend(query, keys, values, scale, sinks)[None]
    else:
        context.is_fusable = False
    attend = attend_on_cpu if query.is_cpu else attend_gathered
    return attend(query, keys, values, context.metadata, scale, window, softcap, sinks).contiguous()[None]


_attend_opaquely = torch.library.custom_op("probestore::attention", _attend_cached, mutates_args=())


@_attend_opaquely.register_fake
def _infer_output(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


def _create_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _MaskPlaceholder:
    if use_vmap:
        raise UnsupportedModelError("it adds a mask of its own")
    return _MaskPlaceholder(local_size)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, _MaskPlaceholder) or is_causal is False:
        raise UnsupportedModelError("it builds its own attention mask")
    for name, option in options.items():
        if option is not None and name not in _IGNORED_ARGUMENTS:
            raise UnsupportedModelError(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend = _attend_opaquely if torch.compiler.is_compiling() else _attend_cached
    return attend(query, key, value, scale, attention_mask.window, softcap, s_aux), None


AttentionInterface.register(IMPLEMENTATION_NAME, _attend)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, _create_mask)
