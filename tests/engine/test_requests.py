"""Requests that come and go: `add_request`, `step`, `abort_request`, preemption and the prefix cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from probestore import ProbestoreError
from probestore.engine import EarlyExitHook, SamplingParams
from testing import gpu_mock
from testing.engine_reference import (
    assert_matches_plain,
    build_tiny_engine,
    configure_scheduler,
    count_tokens,
    to_token_ids,
)

PARAMS = [SamplingParams(7), SamplingParams(1), SamplingParams(6, temperature=0.8, top_k=9, repetition_penalty=1.3)]
# Three token values make shared prefixes, duplicates and nesting common.
additions = st.tuples(
    st.just("add"), st.lists(st.integers(2, 4), min_size=1, max_size=14), st.sampled_from([*PARAMS, "exit", "check"])
)
operations = st.one_of(
    additions, st.tuples(st.sampled_from(["step", "step", "step", "abort", "preempt", "exhaust"]), st.integers(0, 20))
)


@pytest.fixture(params=["cpu", "gpu stand-in"])
def engine(request, monkeypatch):
    if request.param != "cpu":
        gpu_mock.install(monkeypatch)
    return build_tiny_engine("mistral", sliding_window=9)


def run_to_end(engine):
    while engine.has_unfinished_requests:
        engine.step()


def add_request(engine, ids, kind, seed):
    """ "exit" stops at the first layer and "check" needs two, so both leave shallow cache entries."""
    if isinstance(kind, SamplingParams):
        return engine.add_request(ids, kind, seed=seed)
    hook = EarlyExitHook({0: 0 if kind == "exit" else 1}, lambda _, indices, __: [kind == "exit"] * len(indices))
    return engine.add_request(ids, SamplingParams(3 if kind == "exit" else 0), hook)


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError


@settings(max_examples=20, suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture])
@given(st.lists(additions, min_size=2, max_size=4), st.lists(operations, min_size=10, max_size=30), st.data())
def test_each_result_equals_that_requests_alone_and_no_slot_leaks(engine, first_additions, later_operations, data):
    limits = [data.draw(st.integers(*bounds)) for bounds in ((2, 20), (1, 5), (8, 120))]
    scheduler = configure_scheduler(engine, *limits, min_growth_slot_count=2).varlen_executor.scheduler
    requests, aborted = [], set()
    for name, argument, *kind in first_additions + later_operations:
        if name == "add":
            requests.append((add_request(engine, to_token_ids(argument)[0], *kind, seed=len(requests)), *kind))
        elif name == "abort":
            aborted.add(request := requests[argument % len(requests)][0])
            engine.abort_request(request.request_id)
        elif name == "preempt" and scheduler.running:
            scheduler.preempt(list(scheduler.running)[argument % len(scheduler.running)])
        elif name == "exhaust":
            with engine.varlen_executor.runner.model.blocks[argument % 3].register_forward_hook(raise_out_of_memory):
                aborted.update(request for request in engine.step() if request.error)
        else:
            engine.step()
    run_to_end(engine)
    assert not scheduler.running and not scheduler.waiting and not engine.varlen_executor.sampler._seen_rows
    assert scheduler.allocator.free_count + scheduler.prefix_cache.evictable_slot_count == scheduler.allocator.capacity
    scheduler.prefix_cache.evict()
    assert scheduler.allocator.high_water_mark == 1 and not scheduler.prefix_cache.root.children

    for seed, (request, kind) in enumerate(requests):
        assert request.is_finished and (request.error is None or request in aborted)
        if isinstance(kind, SamplingParams):
            alone = add_request(configure_scheduler(engine), request.prompt_ids, kind, seed)
            run_to_end(engine)
            assert request.output.ids == alone.output.ids[: len(request.output.ids) if request in aborted else None]
            if request not in aborted:
                assert request.completion.mean_logprob == pytest.approx(alone.completion.mean_logprob, abs=1e-4)


def test_prefixes_stay_cached_across_calls_and_the_least_recently_used_goes_first():
    engine = configure_scheduler(build_tiny_engine(), slot_count=8 * 45)
    token_counts = count_tokens(engine.varlen_executor.runner.model.blocks[0])
    for first_token in (10, 40, 10, 70, 100, 70, 40):
        engine.complete(to_token_ids(range(first_token, first_token + 20)), SamplingParams(1))
    assert token_counts == [20, 20, 1, 20, 20, 1, 20]


def test_a_declared_prefix_is_cached_in_every_layer_though_each_request_exits_early():
    engine, prefix = build_tiny_engine(), list(range(10, 40))
    first, last = map(count_tokens, engine.varlen_executor.runner.model.blocks[::2])
    for token in (5, 6, 7):
        hook = EarlyExitHook({0: 0}, lambda *_: [True])
        assert engine.complete(to_token_ids([*prefix, token]), SamplingParams(3), to_token_ids(prefix)[0], hook) == {}
    assert (first, last) == ([31, 1, 1], [31])


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_running_out_of_memory_neither_restarts_the_call_nor_shrinks_batches_for_good(kind):
    engine, rows, step_sizes = (
        build_tiny_engine(kind),
        to_token_ids(*(range(2 + row, 40 + row) for row in range(6))),
        [],
    )
    executor = engine.varlen_executor or engine.fallback_executor

    def fail_once(_, args):
        step_sizes.append(args[0].shape[0] * args[0].shape[1])
        if len(step_sizes) == 3:
            raise torch.OutOfMemoryError

    getattr(executor, "runner", executor).model.blocks[1].register_forward_pre_hook(fail_once)
    harvest = engine.harvest(rows, "embed,all", store_dtype="float32", params=SamplingParams(4))
    assert_matches_plain(engine, rows, harvest)
    # Half of the rows keep their keys. A fallback batch shares one cache, so all of its rows are recomputed.
    assert sum(step_sizes[3:]) <= step_sizes[0] * (0.7 if engine.varlen_executor else 1.2)
    for _ in range(150):
        engine.complete(to_token_ids([5]), SamplingParams(1))
    assert (executor.budget.token_count, executor.budget.sequence_count) == (1024, 256)


def test_out_of_memory_with_one_token_is_an_error_and_the_engine_goes_on():
    engine, rows = build_tiny_engine(), to_token_ids([5, 6, 7])
    with (
        engine.varlen_executor.runner.model.blocks[1].register_forward_hook(raise_out_of_memory),
        pytest.raises(ProbestoreError, match="out of memory"),
    ):
        engine.complete(rows, SamplingParams(2))
    assert len(engine.complete(rows, SamplingParams(2))[0].ids) == 2


def test_a_failing_hook_fails_only_its_request():
    engine, (ids,) = build_tiny_engine(), to_token_ids([5, 6, 7])
    failing = engine.add_request(ids, SamplingParams(3), EarlyExitHook({0: 1}, lambda *_: 1 / 0))
    other = engine.add_request(ids, SamplingParams(3))
    run_to_end(engine)
    assert isinstance(failing.error, ZeroDivisionError) and failing.completion is None
    assert other.completion.ids == engine.complete([ids], SamplingParams(3))[0].ids


def test_a_bad_prompt_is_refused_before_it_can_join_a_batch():
    engine = build_tiny_engine()
    for ids, message in (([], "empty"), ([5, 9999], "vocab_size"), ([5] * 5000, "too long")):
        with pytest.raises(ProbestoreError, match=message):
            engine.add_request(np.array(ids, np.int32), SamplingParams(2))
    assert not engine.has_unfinished_requests


def test_an_interrupted_call_leaves_no_request_behind():
    engine, rows = build_tiny_engine(), to_token_ids([5, 6, 7], [5, 6, 8])

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.complete(rows, SamplingParams(9), hook=EarlyExitHook({2: 1}, interrupt))
    assert len(engine.step()) == 2 and not engine.has_unfinished_requests


def test_threads_share_batches_and_get_their_own_results():
    engine, prompts = build_tiny_engine(), [f"thread {number}" for number in range(6)]
    expected = [engine.generate([prompt], SamplingParams(12))[0].ids for prompt in prompts]
    head_sizes, all_added = count_tokens(engine.varlen_executor.runner.model.model.lm_head), threading.Event()
    add, added = engine._loop.add, []

    def add_and_count(*requests):
        add(*requests)
        added.append(requests)
        if len(added) == len(prompts):
            all_added.set()

    engine._loop.add = add_and_count
    engine.varlen_executor.runner.model.blocks[0].register_forward_hook(lambda *_: all_added.wait(60) and None)
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: engine.generate([prompt], SamplingParams(12))[0].ids, prompts)) == expected
    assert max(head_sizes) == len(prompts) and len(head_sizes) <= 13
