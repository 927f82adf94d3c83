"""Runs the model on one packed step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from probestore.engine.attention.cascade import CascadeAttention, CascadePlan, plan_cascade
from probestore.engine.attention.interface import (
    IMPLEMENTATION_NAME,
    ForwardContext,
    UnsupportedModelError,
    set_forward_context,
)
from probestore.engine.attention.metadata import AttentionMetadata
from probestore.engine.cuda_graphs import DecodeGraphs, get_padded_batch_size
from probestore.engine.hooked_model import HookedModel, LayerCallback
from probestore.engine.kv_cache import KVCache
from probestore.engine.slot_allocator import PADDING_SLOT
from probestore.layers import get_layer_depth
from probestore.models.devices import copy_to_device
from probestore.models.sublayers import Site, SublayerSite
from probestore.tokens import concatenate_ranges


@dataclass(frozen=True)
class _StepInputs:
    """Every index that a step needs, in one array, so that it takes one copy to the device."""

    metadata: AttentionMetadata
    plans: dict[int | None, CascadePlan]
    sizes: tuple[int, ...]
    packed: NDArray[np.int64]


class VarlenModelRunner:
    """`cascade_windows` and `graphs` turn on the GPU's fast paths. The self-check sets them."""

    def __init__(self, model: HookedModel) -> None:
        self.model, self.kv_cache = model, KVCache()
        model.model.set_attn_implementation(IMPLEMENTATION_NAME)
        self.cascade_windows: tuple[int | None, ...] = ()
        self.graphs: DecodeGraphs | None = None
        # Of the latest forward pass: see `ForwardContext`.
        self.fusable_windows: set[int | None] = set()
        self.is_fusable = False

    def reserve_slots(self, slot_count: int, max_slot_count: int) -> None:
        if slot_count > self.kv_cache.slot_count:
            if self.graphs is not None:
                self.graphs.clear()  # They hold the addresses of the cache's tensors.
            self.kv_cache.grow(slot_count, max_slot_count)

    def run(
        self,
        token_ids: NDArray[np.int64],
        metadata: AttentionMetadata,
        copies: Sequence[tuple[int, int, int]],
        logit_offsets: Sequence[int],
        on_layer: LayerCallback,
    ) -> torch.Tensor | None:
        """The logits at `logit_offsets`, or None if `on_layer` ends the pass."""
        inputs = self._pack_inputs(token_ids, metadata, copies, logit_offsets)
        return self._forward(inputs, copy_to_device(inputs.packed, self.model.device), on_layer)

    def run_decode(
        self, token_ids: NDArray[np.int64], spans: list[list[int]], layers: frozenset[Site], on_layer: LayerCallback
    ) -> torch.Tensor | None:
        """One token for each sequence. `on_layer` is called for `layers` at least."""
        count = len(token_ids)
        if self.graphs is None or not self.graphs.is_enabled:
            return self.run(token_ids, AttentionMetadata(spans, np.ones(count, np.int64)), (), (), on_layer)
        padding = get_padded_batch_size(count) - count
        metadata = AttentionMetadata(spans + [[PADDING_SLOT, 1]] * padding, np.ones(count + padding, np.int64))
        inputs = self._pack_inputs(np.concatenate([token_ids, np.zeros(padding, np.int64)]), metadata, (), ())

        def forward(packed: torch.Tensor) -> dict[Site | None, torch.Tensor]:
            """The layers' states in order, and the logits under None."""
            outputs: dict[Site | None, torch.Tensor] = {}

            def keep_states(layer: Site, hidden: torch.Tensor) -> bool:
                if layer in layers:
                    outputs[layer] = hidden.clone()  # A later block may change it in place.
                return False

            logits = self._forward(inputs, packed, keep_states)
            assert logits is not None
            return outputs | {None: logits}

        shapes = inputs.sizes, layers, tuple(plan.shapes for plan in inputs.plans.values())
        outputs = self.graphs.run(shapes, inputs.packed, forward)
        for layer, states in outputs.items():
            if layer is not None:
                on_layer(layer, states)
        return outputs[None][:count]

    def _pack_inputs(
        self,
        token_ids: NDArray[np.int64],
        metadata: AttentionMetadata,
        copies: Sequence[tuple[int, int, int]],
        logit_offsets: Sequence[int],
    ) -> _StepInputs:
        plans = {window: plan_cascade(metadata, window) for window in self.cascade_windows}
        sources = targets = np.empty(0, np.int64)
        if copies:
            source_starts, target_starts, lengths = np.array(copies).T
            sources, targets = concatenate_ranges(source_starts, lengths), concatenate_ranges(target_starts, lengths)
        arrays = [token_ids, metadata.positions, metadata.slot_mapping, np.array(logit_offsets, np.int64)]
        arrays += [sources, targets, *(plan.indices for plan in plans.values())]
        return _StepInputs(metadata, plans, tuple(map(len, arrays)), np.concatenate(arrays))

    def _forward(self, inputs: _StepInputs, packed: torch.Tensor, on_layer: LayerCallback) -> torch.Tensor | None:
        """Without logit offsets, every token gets logits."""
        token_ids, positions, slot_mapping, logit_offsets, sources, targets, *indices = packed.split(inputs.sizes)
        plans = zip(inputs.plans.items(), indices, strict=True)
        cascades = {window: CascadeAttention(plan, plan_indices) for (window, plan), plan_indices in plans}
        copies = (sources, targets) if len(sources) else None
        context = ForwardContext(inputs.metadata, self.kv_cache, slot_mapping, copies, cascades)

        def check_layer(layer: Site, hidden: torch.Tensor) -> bool:
            if not isinstance(layer, SublayerSite) and context.call_count != get_layer_depth(layer):
                raise UnsupportedModelError("not every block has one attention layer")
            return on_layer(layer, hidden)

        with set_forward_context(context):
            output = self.model.forward(
                token_ids[None],
                check_layer,
                logit_offsets if len(logit_offsets) else slice(None),
                position_ids=positions[None],
                # Without a mask, transformers searches the positions for packed sequences, which waits for the GPU.
                attention_mask=torch.ones_like(token_ids, dtype=torch.bool)[None],
                use_cache=False,
            )
        self.fusable_windows, self.is_fusable = context.fusable_windows, context.is_fusable
        return None if output is None else output.logits[0]
