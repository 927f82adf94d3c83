"""Collects the hidden states that a harvest asks for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from probestore.engine.completion import Completion
from probestore.engine.hooks import ActivationHook
from probestore.engine.host_copies import StateCopier
from probestore.engine.memory import allocate_zeros
from probestore.engine.prefix_trie import PrefixTrie
from probestore.errors import InvalidInputError, ProbestoreError
from probestore.kernels.quantization import HookPointStates, QuantizedStates, quantize_states
from probestore.layers import RESIDUAL, Layer
from probestore.models.devices import copy_to_device, get_dtype_name
from probestore.models.sublayers import Site, get_site
from probestore.models.tokenizer import TokenIds

DecodeSteps = Sequence[int] | Literal["all"]
_UNWRITTEN_MESSAGE = "the model's forward pass left some hidden states unwritten, so none were stored"


@dataclass(frozen=True)
class HarvestOutput:
    """Row `r` is the concatenation of the (start, length) pairs `spans[span_offsets[r] : span_offsets[r + 1]]`.

    With every decode step kept, it ends with its `completion_token_counts[r]` generated tokens, less any end token.
    """

    token_ids: TokenIds  # [distinct tokens]
    spans: NDArray[np.int64]
    span_offsets: NDArray[np.int64]
    completion_token_counts: NDArray[np.int64]
    states: dict[str, HookPointStates]  # by hook point
    completions: list[Completion] | None

    @property
    def activations(self) -> torch.Tensor | None:
        """The residual stream as floats. `last` and `generated` are the residual stream's too."""
        activations = self.states[RESIDUAL].activations
        return activations.dequantize() if isinstance(activations, QuantizedStates) else activations

    @property
    def last(self) -> torch.Tensor:
        return self.states[RESIDUAL].last

    @property
    def generated(self) -> torch.Tensor | None:
        return self.states[RESIDUAL].generated


@dataclass(frozen=True)
class CollectionSpec:
    """What to keep of each prompt. With `is_quantized`, `dtype` is that of the last tokens only."""

    layers: tuple[Layer, ...]
    widths: Mapping[str, int]  # by hook point
    all_tokens: bool
    dtype: torch.dtype
    is_quantized: bool = False


class ActivationCollector(ActivationHook):
    """A request's index is its row in `trie`. States to be quantised stay on `device` until all are there."""

    def __init__(
        self,
        trie: PrefixTrie,
        spec: CollectionSpec,
        device: torch.device,
        decode_steps: DecodeSteps = (),
        max_new_tokens: int = 0,
    ) -> None:
        self._trie, self._spec, self._device = trie, spec, device
        self._sites = {
            get_site(hook_point, layer): (hook_point, index)
            for hook_point in spec.widths
            for index, layer in enumerate(spec.layers)
        }
        self._keeps_completions = decode_steps == "all"
        self._checkpoints = [0] if isinstance(decode_steps, str) else [0, *decode_steps]
        steps = range(max_new_tokens + 1) if self._keeps_completions else self._checkpoints
        sites = frozenset(self._sites)
        super().__init__(sites if spec.all_tokens else (), dict.fromkeys(steps, sites), self._keeps_completions)
        token_count = len(trie.token_ids) + self._keeps_completions * len(trie.sequences) * max_new_tokens
        self.activations = {
            hook_point: self._allocate((len(spec.layers), token_count, width), spec.is_quantized)
            for hook_point, width in (spec.widths.items() if spec.all_tokens else ())
        }
        self._is_written = {site: np.zeros(token_count, bool) for site in self.prompt_layers}
        self._last_states: list[tuple[Site, int, list[int], torch.Tensor]] = []
        self.copier = StateCopier()

    def _allocate(self, shape: tuple[int, ...], is_on_device: bool) -> torch.Tensor:
        if self._device.type == "cpu":
            return allocate_zeros(shape, self._spec.dtype)
        device = self._device if is_on_device else "cpu"
        return torch.empty(shape, dtype=self._spec.dtype, device=device, pin_memory=not is_on_device)

    def on_prompt_states(self, layer: Site, token_indices: slice | np.ndarray, states: torch.Tensor) -> None:
        hook_point, index = self._sites[layer]
        activations = self.activations[hook_point][index]
        if isinstance(token_indices, slice):
            self.copier.copy(states, activations[token_indices])
        else:
            self.copier.record_extremes(states := states.to(activations.dtype))
            activations.index_copy_(0, copy_to_device(token_indices, activations.device), states.to(activations.device))
        self._is_written[layer][token_indices] = True

    def on_last_states(self, layer: Site, decode_step: int, indices: list[int], states: torch.Tensor) -> Iterable[bool]:
        is_on_device = self._spec.is_quantized and self._keeps_completions and decode_step > 0
        self.copier.copy(states, target := self._allocate(states.shape, is_on_device))
        self._last_states.append((layer, decode_step, indices, target))
        return ()

    def copy_prefix(self, prefix_collector: ActivationCollector) -> None:
        """Take the states of the trie's prefix from a harvest of the declared prefix alone."""
        length = self._trie.prefix_length
        for site, (hook_point, index) in self._sites.items() if self._spec.all_tokens else ():
            self.on_prompt_states(site, slice(length), prefix_collector.activations[hook_point][index, :length])

    def build_output(self, completions: list[Completion] | None, row_numbers: Sequence[int]) -> HarvestOutput:
        """Errors name rows by `row_numbers`."""
        self.copier.synchronize()
        token_ids, (spans, span_offsets) = self._trie.token_ids, self._trie.get_spans()
        counts = np.zeros(len(self._trie.sequences), np.int64)
        if self._keeps_completions and completions:
            generated = [
                completion.ids[: -1 if completion.stop_reason == "eos" else None] for completion in completions
            ]
            counts = np.array(list(map(len, generated)))
            starts = len(token_ids) + counts.cumsum() - counts
            for site, decode_step, rows, states in self._last_states:
                if decode_step:
                    self.on_prompt_states(site, starts[rows] + decode_step - 1, states)
            token_ids = np.concatenate([token_ids, *generated], dtype=np.int32, casting="unsafe")
            spans = np.insert(
                spans, span_offsets[1:][counts > 0], np.column_stack([starts, counts])[counts > 0], axis=0
            )
            span_offsets = span_offsets + np.append(0, np.cumsum(counts > 0))
        last_states = self._assemble_last_states(completions)
        if not all(is_written[: len(token_ids)].all() for is_written in self._is_written.values()):
            raise ProbestoreError(_UNWRITTEN_MESSAGE)
        activations = {hook_point: tensor[:, : len(token_ids)] for hook_point, tensor in self.activations.items()}
        if not self.copier.are_all_finite():
            self._raise_not_finite(activations, last_states, spans, span_offsets, row_numbers)
        quantized = {name: quantize_states(tensor) for name, tensor in activations.items() if self._spec.is_quantized}
        states_by_hook_point = {
            hook_point: HookPointStates(
                activations=quantized.get(hook_point, activations.get(hook_point)),
                last=tensor[:, 0].contiguous(),
                generated=tensor[:, 1:].contiguous() if len(self._checkpoints) > 1 else None,
            )
            for hook_point, tensor in last_states.items()
        }
        return HarvestOutput(token_ids, spans, span_offsets, counts, states_by_hook_point, completions)

    def _assemble_last_states(self, completions: list[Completion] | None) -> dict[str, torch.Tensor]:
        """By hook point, [layers, the prompt and each checkpoint, rows, width]."""
        shape = len(self._spec.layers), len(self._checkpoints), len(self._trie.sequences)
        tensors = {name: allocate_zeros((*shape, width), self._spec.dtype) for name, width in self._spec.widths.items()}
        is_written = {site: np.zeros(shape[1:], bool) for site in self._sites}
        step_indices = {decode_step: index for index, decode_step in enumerate(self._checkpoints)}
        for site, decode_step, rows, states in self._last_states:
            if (step_index := step_indices.get(decode_step)) is not None:
                hook_point, layer_index = self._sites[site]
                tensors[hook_point][layer_index, step_index].index_copy_(0, torch.tensor(rows), states)
                is_written[site][step_index, rows] = True
        lengths = np.array([len(completion.ids) for completion in completions]) if completions else np.ones(shape[2])
        if not (np.stack([*is_written.values()]) == (lengths > np.array(self._checkpoints)[:, None])).all():
            raise ProbestoreError(_UNWRITTEN_MESSAGE)
        return tensors

    def _raise_not_finite(
        self,
        activations: dict[str, torch.Tensor],
        last_states: dict[str, torch.Tensor],
        spans: NDArray[np.int64],
        span_offsets: NDArray[np.int64],
        row_numbers: Sequence[int],
    ) -> None:
        for hook_point, index in self._sites.values():
            rows = last_states[hook_point][index].isfinite().all(-1).all(0).logical_not().nonzero()[:, 0].tolist()
            if activations and len(tokens := activations[hook_point][index].isfinite().all(-1).logical_not().nonzero()):
                offsets = int(tokens[0]) - spans[:, 0]
                span_index = np.flatnonzero((offsets >= 0) & (offsets < spans[:, 1]))[0]
                rows = [int(np.searchsorted(span_offsets, span_index, side="right")) - 1]
            if rows:
                advice = "; float16 overflows at 65,504, so use bfloat16" * (self._spec.dtype == torch.float16)
                raise InvalidInputError(
                    f"row {row_numbers[rows[0]]} has a value in layer {self._spec.layers[index]} ({hook_point}) "
                    f"that is not finite as {get_dtype_name(self._spec.dtype)}{advice}"
                )
