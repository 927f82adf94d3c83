"""The packed path: the scheduler's batches, run without padding and with one copy of every shared key."""

import numpy as np

from probestore.engine.attention.metadata import AttentionMetadata
from probestore.engine.executor import Executor, LayerLimit
from probestore.engine.hooks import HookDispatcher
from probestore.engine.request import Request
from probestore.engine.scheduler import ScheduledBatch, Scheduler
from probestore.engine.scheduler_config import SchedulerConfig
from probestore.engine.varlen_runner import VarlenModelRunner
from probestore.models.tokenizer import TokenIds


class VarlenExecutor(Executor):
    def __init__(self, runner: VarlenModelRunner, config: SchedulerConfig) -> None:
        super().__init__()
        self.runner, self.scheduler = runner, Scheduler(config, len(runner.model.blocks))
        self.model, self.budget = runner.model, self.scheduler.budget

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def remove(self, requests: list[Request]) -> None:
        self.scheduler.remove(requests)

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def reset(self, prefix: TokenIds) -> bool:
        """While idle: evict everything but `prefix`, which must lie in the first slots. False if it did not."""
        cache = self.scheduler.prefix_cache
        node, length = cache.acquire(prefix, 0)
        cache.evict()
        is_kept = length == len(prefix) and node.get_spans() in ([], [1, length])
        cache.release(node)
        if not is_kept:
            cache.evict()
        return is_kept

    def step(self) -> list[Request]:
        scheduler, batch = self.scheduler, self.scheduler.schedule()
        if not (requests := batch.requests):
            return batch.skipped
        try:
            self.runner.reserve_slots(scheduler.allocator.high_water_mark, 1 + scheduler.allocator.capacity)
            layer_count = self._run_batch(batch, requests)
        except BaseException as error:
            scheduler.roll_back(batch)
            token_count = len(batch.decoding) + sum(count for _, count in batch.prefilling)
            if self.handle_error(error, requests, token_count):
                while len(scheduler.running) > self.budget.sequence_count:
                    scheduler.preempt(next(reversed(scheduler.running)))
                scheduler.prefix_cache.evict()
        else:
            scheduler.commit(batch, layer_count)
            self.budget.record_success()
        return requests + batch.skipped

    def _run_batch(self, batch: ScheduledBatch, requests: list[Request]) -> int:
        """Returns the number of blocks that ran."""
        dispatcher, decode_count = HookDispatcher(), len(batch.decoding)
        ready, ready_offsets = requests[:decode_count], list(range(decode_count))
        token_ids: list[np.ndarray] = [
            np.array([request.output.ids[-1] for request in ready if request.output], np.int64)
        ]
        query_counts, offset = np.ones(len(requests), np.int64), decode_count
        for index, (state, count) in enumerate(batch.prefilling, decode_count):
            token_ids.append(state.token_ids[state.position - count : state.position])
            dispatcher.add_prompt_tokens(state.request, state.position - count, count, offset)
            query_counts[index], offset = count, offset + count
            if state.position == len(state.token_ids):
                ready.append(state.request)
                ready_offsets.append(offset - 1)
        dispatcher.add_last_tokens(ready, ready_offsets)
        spans = [state.spans for state in batch.decoding] + [state.spans for state, _ in batch.prefilling]

        if not batch.prefilling:
            sampled, limit = ready, LayerLimit(dispatcher, requests, ready)
            layers = frozenset().union(*(hook.decode_layers for hook in {request.hook for request in ready} if hook))
            logits = self.runner.run_decode(token_ids[0], spans, layers, limit)
        else:
            sampled = [request for request in ready if request.output]
            offsets = [offset for request, offset in zip(ready, ready_offsets, strict=True) if request.output]
            limit, metadata = LayerLimit(dispatcher, requests, sampled), AttentionMetadata(spans, query_counts)
            logits = self.runner.run(np.concatenate(token_ids), metadata, batch.copies, offsets, limit)
        if logits is not None:
            self.append_tokens(logits, sampled)
        for request in ready[decode_count:]:
            request.is_finished |= request.output is None
        return limit.layer_count
