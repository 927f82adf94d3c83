"""Decides what goes into each packed step: one token for each decoding sequence, then prompt tokens.

A sequence is admitted only once all earlier prompts are fully scheduled. The prefix cache therefore holds only tokens
that are computed, or are computed in the current step, and any sequence can be removed between steps.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from probestore.engine.prefix_cache import CacheNode, PrefixCache, Segment
from probestore.engine.request import Request
from probestore.engine.scheduler_config import BatchBudget, SchedulerConfig
from probestore.engine.slot_allocator import SlotAllocator
from probestore.models.tokenizer import TokenIds

_MAX_SHARED_SPAN_COUNT = 3  # where spans are copied: see `SchedulerConfig.max_copied_token_count`


@dataclass(eq=False, slots=True)
class SequenceState:
    """A request that holds cache slots."""

    request: Request
    allocation_id: int
    token_ids: TokenIds
    position: int  # The number of `token_ids` that are cached or scheduled.
    spans: list[int]  # Alternating first slots and lengths of its keys. New tokens extend the last span.
    free_slot_count: int  # after the last span
    cache_node: CacheNode
    cached_length: int  # The number of `token_ids` up to and including `cache_node`.
    private_ranges: list[list[int]]  # [first slot, length] of the slots that the prefix cache does not own


@dataclass(slots=True)
class ScheduledBatch:
    """Its tokens are one for each of `decoding`, then the given count for each of `prefilling`."""

    decoding: list[SequenceState]
    prefilling: list[tuple[SequenceState, int]] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)  # source slot, target slot, length
    segments: list[Segment] = field(default_factory=list)
    skipped: list[Request] = field(default_factory=list)  # They only fill the cache, which has their tokens already.

    @property
    def requests(self) -> list[Request]:
        return [state.request for state in self.decoding] + [state.request for state, _ in self.prefilling]


class Scheduler:
    def __init__(self, config: SchedulerConfig, layer_count: int) -> None:
        self.config, self.budget = config, BatchBudget(config)
        self.allocator = SlotAllocator(config.kv_cache_slot_count)
        self.prefix_cache = PrefixCache(self.allocator, config.kv_cache_slot_count // 8, layer_count)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, SequenceState] = {}  # in order of admission
        self._decoding: list[SequenceState] = []
        self._prefilling: SequenceState | None = None
        self._allocation_ids = itertools.count()

    def schedule(self) -> ScheduledBatch:
        waiting_count = len(self.waiting)
        for state in [state for state in self._decoding if not state.free_slot_count]:
            self._grow(state)
        for state in self._decoding:
            state.free_slot_count -= 1
            state.spans[-1] += 1
        batch, has_preempted = ScheduledBatch(self._decoding.copy()), len(self.waiting) > waiting_count
        token_budget = self.budget.token_count - len(batch.decoding)
        while token_budget > 0 and (admitted := self._prefilling or (None if has_preempted else self._admit(batch))):
            token_budget -= self._schedule_prefill(admitted, token_budget, batch)
        return batch

    def commit(self, batch: ScheduledBatch, layer_count: int) -> None:
        """The step has run `layer_count` blocks. Free its finished requests, and let the others decode."""
        for segment in batch.segments:
            segment.layer_count = min(segment.layer_count, layer_count)
        for state, _ in batch.prefilling:
            if state.request.hook_position is not None:
                state.request.hook_position = max(state.request.hook_position, state.position)
        if started := [state for state, _ in batch.prefilling if state is not self._prefilling]:
            # Attention reads a shared span once for all neighbouring sequences that have it.
            self._decoding = sorted(self._decoding + started, key=attrgetter("spans"))
        self.remove([state.request for state in self._decoding if state.request.is_finished])

    def roll_back(self, batch: ScheduledBatch) -> None:
        """The step has failed. Decoding sequences stay as they were, and the others wait again."""
        for segment in batch.segments:
            segment.layer_count = 0
        for state in batch.decoding:
            state.free_slot_count += 1
            state.spans[-1] -= 1
        for state, _ in reversed(batch.prefilling):
            self.preempt(state.request)
        self.remove([request for request in batch.requests if request.is_finished])

    def preempt(self, request: Request) -> None:
        """Free a running request's slots. It is recomputed, from what remains cached, when it is next admitted."""
        self.remove([request])
        self.waiting.appendleft(request)

    def remove(self, requests: list[Request]) -> None:
        if not requests:
            return
        if absent := {request for request in requests if request not in self.running}:
            self.waiting = deque(request for request in self.waiting if request not in absent)
        for state in filter(None, (self.running.pop(request, None) for request in requests)):
            self.prefix_cache.release(state.cache_node)
            for slot, length in state.private_ranges:
                self.allocator.free(slot, length)
            if state is self._prefilling:
                self._prefilling = None
        self._decoding = [state for state in self._decoding if state.request in self.running]

    def _admit(self, batch: ScheduledBatch) -> SequenceState | None:
        while self.waiting and self._is_redundant(self.waiting[0]):
            batch.skipped.append(self.waiting.popleft())
            batch.skipped[-1].is_finished = True
        if not self.waiting or len(self.running) >= self.budget.sequence_count:
            return None
        request = self.waiting[0]
        token_ids = request.token_ids
        max_cached_length = len(token_ids) - 1  # The last token gives the logits.
        if request.hook_position is not None and request.hook_position < len(request.prompt_ids):
            max_cached_length = min(max_cached_length, request.hook_position)
        node, position = self.prefix_cache.acquire(token_ids[:max_cached_length], request.layer_count)
        spans, copied_spans = self._split_copied_spans(node.get_spans())
        copied_count = sum(copied_spans[1::2])
        free_slot_count = len(token_ids) - position + self._count_growth_slots(request, reserved_count=1)
        if (slot := self._allocate(copied_count + free_slot_count, is_alone=not self.running)) is None:
            self.prefix_cache.release(node)
            return None
        targets = itertools.accumulate(copied_spans[1::2], initial=slot)
        batch.copies += zip(copied_spans[::2], targets, copied_spans[1::2], strict=False)
        self.running[request] = self._prefilling = SequenceState(
            request=self.waiting.popleft(),
            allocation_id=next(self._allocation_ids),
            token_ids=token_ids,
            position=position,
            spans=[*spans, slot, copied_count],
            free_slot_count=free_slot_count,
            cache_node=node,
            cached_length=position,
            private_ranges=[[slot, copied_count], [slot + copied_count, free_slot_count]],
        )
        return self._prefilling

    def _is_redundant(self, request: Request) -> bool:
        if request.output is not None or request.hook is not None:
            return False
        node, length = self.prefix_cache.acquire(request.prompt_ids, request.layer_count)
        self.prefix_cache.release(node)
        return length == len(request.prompt_ids)

    def _split_copied_spans(self, spans: list[int]) -> tuple[list[int], list[int]]:
        if not self.config.max_copied_token_count:
            return spans, []
        stop = min(len(spans), 2 * _MAX_SHARED_SPAN_COUNT)
        while stop and sum(spans[stop - 1 :: 2]) <= self.config.max_copied_token_count:
            stop -= 2
        return spans[:stop], spans[stop:]

    def _schedule_prefill(self, state: SequenceState, token_budget: int, batch: ScheduledBatch) -> int:
        token_ids = state.token_ids[state.position : state.position + token_budget]
        count, parent, cache = len(token_ids), state.cache_node, self.prefix_cache
        is_new = not cache.find_child(parent, token_ids[0], state.request.layer_count)
        if is_new and state.cached_length == state.position:
            slot, length = state.private_ranges[-1]
            state.cache_node = cache.insert(parent, token_ids, slot, state.allocation_id)
            state.cached_length += count
            state.private_ranges[-1] = [slot + count, length - count]
            batch.segments.append(state.cache_node.segment)
        state.position += count
        state.spans[-1] += count
        state.free_slot_count -= count
        batch.prefilling.append((state, count))
        if state.position == len(state.token_ids):
            self._prefilling = None
        return count

    def _grow(self, state: SequenceState) -> None:
        """Give a decoding sequence another span, preempting the newest sequences if the cache is full."""
        count = self._count_growth_slots(state.request, reserved_count=0)
        while state.request in self.running:
            if (slot := self._allocate(count, is_alone=len(self.running) == 1)) is not None:
                state.spans += slot, 0
                state.free_slot_count = count
                state.private_ranges.append([slot, count])
                return
            self.preempt(next(reversed(self.running)))

    def _count_growth_slots(self, request: Request, reserved_count: int) -> int:
        """Doubles with the completion. The final token is fed back only for a hook that needs its state."""
        if request.output is None:
            return 0
        generated_count = len(request.output.ids)
        remaining_count = request.params.max_new_tokens - generated_count - reserved_count + request.needs_final_state
        return min(remaining_count, max(self.config.min_growth_slot_count, generated_count))

    def _allocate(self, count: int, is_alone: bool) -> int | None:
        """A sequence that does not fit even alone raises the capacity, since it would otherwise wait for ever."""
        if (slot := self.prefix_cache.allocate(count)) is None and is_alone:
            self.allocator.extend(count)
            return self.allocator.allocate(count)
        return slot
