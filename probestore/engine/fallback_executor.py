"""The path for any architecture: batches of similar length, through the model's own attention and cache."""

import inspect
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import Cache

from probestore.engine.executor import Executor, LayerLimit
from probestore.engine.hooked_model import HookedModel
from probestore.engine.hooks import HookDispatcher
from probestore.engine.request import Request
from probestore.engine.scheduler_config import BatchBudget, SchedulerConfig
from probestore.models.devices import copy_to_device

# By whether a batch generates. Decoding, and recurrent layers that loop over positions, are efficient only on many
# rows, so a batch may hold several packed steps' worth of tokens.
_TOKEN_FACTOR = {False: 4, True: 8}
_MAX_PADDED_FRACTION = {False: 0.15, True: 0.3}


@dataclass(frozen=True)
class FallbackMode:
    """Without padding, a batch holds prompts of one length. Without the cache, each step recomputes every token."""

    pads: bool
    uses_cache: bool


FALLBACK_MODES = (FallbackMode(True, True), FallbackMode(False, True), FallbackMode(False, False))  # fastest first


@dataclass
class _DecodingBatch:
    requests: list[Request]
    attention_mask: torch.Tensor
    cache: dict[str, Cache] = field(default_factory=dict)  # under the keyword that the model gives it


class FallbackExecutor(Executor):
    """Prompts longer than `max_batched_length` with their completions run alone: see `get_max_packed_length`."""

    def __init__(
        self,
        model: HookedModel,
        config: SchedulerConfig,
        mode: FallbackMode,
        max_batched_length: float,
        is_causal: bool,
    ) -> None:
        super().__init__()
        self.model, self.mode, self.budget = model, mode, BatchBudget(config)
        self._max_batched_length, self._is_causal = max_batched_length, is_causal
        self._waiting: deque[Request] = deque()
        self._decoding: deque[_DecodingBatch] = deque()
        self._takes_positions = "position_ids" in inspect.signature(model.model.forward).parameters
        # A purely recurrent model multiplies its input by the mask, so it takes none while decoding.
        layer_types = getattr(model.model.config.get_text_config(), "layer_types", None)
        self._has_attention = set(layer_types or ()) != {"linear_attention"}

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, requests: list[Request]) -> None:
        """A decoding batch drops its finished requests by itself."""
        removed = set(requests)
        self._waiting = deque(request for request in self._waiting if request not in removed)
        self._decoding = deque(batch for batch in self._decoding if _get_unfinished(batch.requests))

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting or self._decoding)

    def step(self) -> list[Request]:
        # A batch holds its model's cache until it ends, so another starts only beside a small one.
        cached_count = sum(batch.attention_mask.numel() for batch in self._decoding)
        is_prefill = bool(self._waiting) and cached_count < self.budget.token_count
        if not (is_prefill or self._decoding):
            return []
        batch = _DecodingBatch(self._take_waiting(), torch.empty(0)) if is_prefill else self._decoding.popleft()
        requests = _get_unfinished(batch.requests)
        try:
            self._prefill(batch) if is_prefill else self._decode(batch)
        except BaseException as error:
            self._waiting.extendleft(reversed(_get_unfinished(requests)))  # The model's cache may be half updated.
            token_count = sum(len(request.token_ids) for request in requests) if len(requests) > 1 else 1
            factor = _TOKEN_FACTOR[requests[0].output is not None]
            if self.handle_error(error, requests, token_count):
                self.budget.token_count = max(1, self.budget.token_count // factor)
        else:
            self.budget.record_success()
            if unfinished := _get_unfinished(requests):
                self._decoding.append(batch) if batch.cache else self._waiting.extendleft(reversed(unfinished))
        return requests

    def _take_waiting(self) -> list[Request]:
        """The next requests that fit in one padded batch. Callers add requests in order of length."""
        requests = [self._waiting.popleft()]
        generates, lengths = requests[0].output is not None, [len(requests[0].token_ids)]
        max_token_count = self.budget.token_count * _TOKEN_FACTOR[generates]
        max_padded_fraction = _MAX_PADDED_FRACTION[generates] * self.mode.pads
        while self._waiting and len(requests) < self.budget.sequence_count:
            candidate = self._waiting[0]
            lengths.append(len(candidate.token_ids))
            padded_count = len(lengths) * max(lengths)
            if (
                (candidate.output is not None) != generates
                or padded_count > max_token_count
                or padded_count - sum(lengths) > max_padded_fraction * padded_count
                or max(lengths) + max(request.params.max_new_tokens for request in (requests[0], candidate))
                > self._max_batched_length
            ):
                break
            requests.append(self._waiting.popleft())
        return requests

    def _prefill(self, batch: _DecodingBatch) -> None:
        """Generating batches are padded on the left, so that their last tokens align, and others on the right."""
        requests, dispatcher, device = batch.requests, HookDispatcher(), self.model.device
        rows, generates = [request.token_ids for request in requests], requests[0].output is not None
        length, last_offsets = max(map(len, rows)), []
        token_ids, mask = np.zeros((2, len(rows), length), np.int64)
        for index, (request, row) in enumerate(zip(requests, rows, strict=True)):
            start = length - len(row) if generates else 0
            token_ids[index, start : start + len(row)], mask[index, start : start + len(row)] = row, 1
            dispatcher.add_prompt_tokens(request, 0, len(row), index * length + start)
            last_offsets.append(index * length + start + len(row) - 1)
        dispatcher.add_last_tokens(requests, last_offsets)
        batch.attention_mask = copy_to_device(mask, device)
        # No token of a causal model sees the padding on its right.
        inputs: dict[str, Any] = {"attention_mask": batch.attention_mask} if generates or not self._is_causal else {}
        if generates and self._takes_positions:
            inputs["position_ids"] = (batch.attention_mask.cumsum(1) - 1).clamp_min(0)
        self._forward(batch, copy_to_device(token_ids, device), dispatcher, inputs)
        for request in requests:
            request.hook_position = None
            request.is_finished |= not generates

    def _decode(self, batch: _DecodingBatch) -> None:
        indices = [index for index, request in enumerate(batch.requests) if not request.is_finished]
        if len(indices) <= 0.8 * len(batch.requests):
            kept_indices = copy_to_device(np.array(indices), self.model.device)
            for cache in batch.cache.values():
                cache.reorder_cache(kept_indices)  # type: ignore[arg-type]
            batch.requests, batch.attention_mask = _get_unfinished(batch.requests), batch.attention_mask[kept_indices]
            indices = list(range(len(indices)))
        dispatcher = HookDispatcher()
        dispatcher.add_last_tokens(_get_unfinished(batch.requests), indices)
        inputs: dict[str, Any] = dict(batch.cache)
        if self._takes_positions:
            inputs["position_ids"] = batch.attention_mask.sum(1, keepdim=True)
        batch.attention_mask = torch.nn.functional.pad(batch.attention_mask, (0, 1), value=1)
        if self._has_attention:
            inputs["attention_mask"] = batch.attention_mask
        token_ids = np.array([request.output.ids[-1:] or [0] for request in batch.requests if request.output])
        self._forward(batch, copy_to_device(token_ids, self.model.device), dispatcher, inputs)

    def _forward(
        self, batch: _DecodingBatch, token_ids: torch.Tensor, dispatcher: HookDispatcher, inputs: dict[str, Any]
    ) -> None:
        sampled = batch.requests if batch.requests[0].output else []
        limit, use_cache = LayerLimit(dispatcher, batch.requests, sampled), bool(sampled) and self.mode.uses_cache
        if (output := self.model.forward(token_ids, limit, slice(-1, None), **inputs, use_cache=use_cache)) is not None:
            batch.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
            self.append_tokens(output.logits[:, 0], sampled)


def _get_unfinished(requests: list[Request]) -> list[Request]:
    return [request for request in requests if not request.is_finished]
