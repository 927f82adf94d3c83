"""Hooks that receive hidden states during a step, and the dispatch of a batch's tokens to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from probestore.models.devices import copy_to_device
from probestore.models.sublayers import Site
from probestore.tokens import concatenate_ranges

if TYPE_CHECKING:
    from probestore.engine.request import Request


class ActivationHook:
    """The tensors that a hook receives are valid only during the call. A preempted step may repeat its calls.

    `prompt_layers` go to `on_prompt_states`. `step_layers[n]` go to `on_last_states` when a request has generated `n`
    tokens; for n = 0 its last token is the prompt's. A completion's final token has no state, unless
    `includes_final_token` pays one more step for it. An end token never has.
    """

    def __init__(
        self,
        prompt_layers: Collection[Site],
        step_layers: Mapping[int, Collection[Site]],
        includes_final_token: bool = False,
    ) -> None:
        self.includes_final_token = includes_final_token
        self.prompt_layers, self.step_layers = prompt_layers, step_layers
        self.decode_layers = frozenset(layer for step, layers in step_layers.items() if step for layer in layers)

    def on_prompt_states(self, layer: Site, token_indices: slice | np.ndarray, states: torch.Tensor) -> None:
        """`states` are [tokens, hidden_size]."""

    def on_last_states(self, layer: Site, decode_step: int, indices: list[int], states: torch.Tensor) -> Iterable[bool]:
        """`states` are [requests, hidden_size]. Returns whether each request exits."""
        return ()


class EarlyExitHook(ActivationHook):
    """Calls `decide(decode_step, indices, states)` at layer `exit_layers[decode_step]`."""

    def __init__(
        self, exit_layers: Mapping[int, Site], decide: Callable[[int, list[int], torch.Tensor], Sequence[bool]]
    ) -> None:
        super().__init__((), {decode_step: (layer,) for decode_step, layer in exit_layers.items()})
        self._decide = decide

    def on_last_states(self, layer: Site, decode_step: int, indices: list[int], states: torch.Tensor) -> Iterable[bool]:
        return self._decide(decode_step, indices, states)


class HookDispatcher:
    """Routes the states of one step, [batch tokens, hidden_size], to its requests' hooks. Offsets index that batch."""

    def __init__(self) -> None:
        self.finished_count = 0
        self._prompt_runs: dict[ActivationHook, list[list[int]]] = defaultdict(list)  # offset, token index, count
        self._last_tokens: dict[tuple[ActivationHook, int], list[tuple[Request, int]]] = defaultdict(list)
        self._offset_tensors: dict[tuple[ActivationHook, int, torch.device], torch.Tensor] = {}

    def add_prompt_tokens(self, request: Request, position: int, count: int, offset: int) -> None:
        """The request's `count` tokens from `position` lie at `offset`."""
        if request.hook is None or request.hook_position is None:
            return
        start, stop = max(position, request.hook_position), min(position + count, len(request.prompt_ids))
        if start >= stop:
            return
        runs, run = self._prompt_runs[request.hook], [offset + start - position, start + request.token_offset]
        if runs and run == [runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]]:
            runs[-1][2] += stop - start
        else:
            runs.append([*run, stop - start])

    def add_last_tokens(self, requests: Iterable[Request], offsets: Iterable[int]) -> None:
        for request, offset in zip(requests, offsets, strict=True):
            if (hook := request.hook) is not None:
                decode_step = len(request.output.ids) if request.output else 0
                if decode_step in hook.step_layers:
                    self._last_tokens[hook, decode_step].append((request, offset))

    def dispatch(self, layer: Site, hidden: torch.Tensor) -> None:
        """An exception in `on_last_states` fails only the requests of that call."""
        for hook, runs in self._prompt_runs.items():
            if layer in hook.prompt_layers and len(runs) == 1:
                offset, start, count = runs[0]
                hook.on_prompt_states(layer, slice(start, start + count), hidden[offset : offset + count])
            elif layer in hook.prompt_layers:
                run_offsets, starts, counts = np.array(runs).T
                states = hidden.index_select(0, copy_to_device(concatenate_ranges(run_offsets, counts), hidden.device))
                hook.on_prompt_states(layer, concatenate_ranges(starts, counts), states)
        for (hook, decode_step), entries in self._last_tokens.items():
            if layer in hook.step_layers[decode_step]:
                if (key := (hook, decode_step, hidden.device)) not in self._offset_tensors:
                    offsets = np.array([offset for _, offset in entries])
                    self._offset_tensors[key] = copy_to_device(offsets, hidden.device)
                states = hidden.index_select(0, self._offset_tensors[key])
                self._call_hook(hook, layer, decode_step, [request for request, _ in entries], states)

    def _call_hook(
        self, hook: ActivationHook, layer: Site, decode_step: int, requests: list[Request], states: torch.Tensor
    ) -> None:
        try:
            exits = hook.on_last_states(layer, decode_step, [request.index for request in requests], states)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            exits = [True] * len(requests)
            for request in requests:
                request.fail(error)
        for request, has_exited in zip(requests, exits, strict=False):
            if has_exited:
                request.is_finished = True
                self.finished_count += 1
