import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from probestore import ProbestoreError
from probestore.engine import EarlyExitHook, Engine, PrefixTrie, SamplingParams
from probestore.models.hook_points import find_blocks
from probestore.models.source import ModelSource
from testing.engine_reference import (
    assert_matches_plain,
    build_tiny_engine,
    configure_scheduler,
    count_tokens,
    run_plain_pass,
    to_token_ids,
)
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

# Three token values make shared prefixes, duplicates and nesting common.
token_lists = st.lists(st.integers(2, 4), min_size=1, max_size=12)
prompt_sets = st.lists(token_lists, min_size=1, max_size=8)


@pytest.fixture(scope="module")
def engine():
    return build_tiny_engine("mistral", sliding_window=5)


@given(prompt_sets, token_lists)
def test_tree_holds_each_distinct_token_once(rows, prefix):
    trie = PrefixTrie(to_token_ids(*rows), to_token_ids(prefix)[0])
    distinct = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
    repeated_ends = sum(sum(other[: len(row)] == row for other in rows) > 1 for row in rows)
    assert len(distinct) <= len(trie.token_ids) <= len(distinct) + repeated_ends


@given(prompt_sets, token_lists, st.integers(1, 9), st.integers(1, 4), st.integers(1, 30), st.integers(0, 4))
def test_any_limits_give_the_plain_result(engine, rows, prefix, token_count, sequence_count, slots, new_tokens):
    rows, limits = to_token_ids(*rows), (token_count, sequence_count, slots)
    settings = {"store_dtype": "float32", "params": SamplingParams(new_tokens), "prefix": to_token_ids(prefix)[0]}
    all_tokens, last = (
        configure_scheduler(engine, *limits, min_growth_slot_count=1).harvest(rows, "embed,all", tokens, **settings)
        for tokens in ("all", "last")
    )
    assert_matches_plain(engine, rows, all_tokens)
    assert last.activations is None
    torch.testing.assert_close(last.last, all_tokens.last, rtol=1e-4, atol=1e-4)


def test_a_harvest_does_not_depend_on_earlier_requests():
    engine, prefix = build_tiny_engine(), to_token_ids(range(10, 40))[0]
    rows = to_token_ids([*prefix, 5, 6], [*prefix, 7], [*prefix[:9], 4])
    expected = engine.harvest(rows, store_dtype="float32", params=SamplingParams(5), prefix=prefix)
    engine.complete(to_token_ids([3, 4], prefix[:20], rows[0]), SamplingParams(3))
    engine.add_request(rows[1], SamplingParams(9))
    engine.step()
    actual = engine.harvest(rows, store_dtype="float32", params=SamplingParams(5), prefix=prefix)
    assert torch.equal(actual.activations, expected.activations) and actual.completions == expected.completions


def test_a_kept_prefix_changes_nothing():
    engine, prefix = build_tiny_engine(), list(range(10, 40))
    first, second = to_token_ids([*prefix, 5, 6], [*prefix, 7]), to_token_ids([*prefix, 8] * 3)
    a, _, again = (
        engine.harvest(rows, store_dtype="float32", params=SamplingParams(5), prefix=to_token_ids(prefix)[0])
        for rows in (first, second, first)
    )
    assert torch.equal(a.activations, again.activations) and a.completions == again.completions


def test_shared_tokens_upper_layers_and_logits_are_not_computed():
    engine, prefix = build_tiny_engine(), list(range(10, 40))
    hooked = engine.varlen_executor.runner.model
    first, last, head = map(count_tokens, (hooked.blocks[0], hooked.blocks[2], hooked.model.lm_head))
    for _ in range(2):
        engine.harvest(to_token_ids([*prefix, 5, 6], [*prefix, 5, 7]), layers=[1], prefix=to_token_ids(prefix)[0])
    assert (first, last, head) == ([30, 3, 3], [], [])


def test_a_long_prompt_takes_bounded_steps_and_one_row_of_logits():
    engine = build_tiny_engine(max_position_embeddings=8192)
    hooked = engine.varlen_executor.runner.model
    steps, head = count_tokens(hooked.blocks[0]), count_tokens(hooked.model.lm_head)
    rows = to_token_ids(np.random.default_rng(0).integers(2, 260, 8000))
    harvest = engine.harvest(rows, tokens="last", store_dtype="float32", params=SamplingParams(1))
    assert max(steps) <= 1024 and head == [1]
    torch.testing.assert_close(
        harvest.last[:, 0], run_plain_pass(engine.model, rows[0])[0][1:, -1], rtol=1e-3, atol=1e-3
    )


def test_finished_rows_make_room_for_waiting_ones():
    engine = build_tiny_engine()
    configure_scheduler(engine, sequence_count=4)
    steps = count_tokens(engine.varlen_executor.runner.model.model.lm_head)
    completions = engine.generate([f"prompt {number}" for number in range(24)], SamplingParams(40, stop="[a-m]"))
    lengths = [len(completion.ids) for completion in completions]
    assert max(lengths) > 4 * min(lengths) and sum(steps) == sum(lengths)
    assert set(steps[: -max(lengths)]) == {4}


def test_a_gate_stops_a_lone_row_at_its_layer_and_keeps_a_deferred_prefill():
    engine, rows = build_tiny_engine(), to_token_ids([5, 6, 7, 8])
    unguarded = engine.complete(rows, SamplingParams(3))
    configure_scheduler(engine)
    first, second = map(count_tokens, engine.varlen_executor.runner.model.blocks[:2])
    assert engine.complete(rows, SamplingParams(3), hook=EarlyExitHook({0: 0}, lambda *_: [True])) == {}
    assert (first, second) == ([4], [])
    assert engine.complete(rows, SamplingParams(3), hook=EarlyExitHook({0: 0}, lambda *_: [False])) == unguarded
    assert first == [4, 4, 1, 1]


@given(prompt_sets, st.integers(1, 6), st.sets(st.integers(0, 7)), st.integers(0, 2))
def test_exits_leave_other_rows_as_they_were(engine, rows, token_count, exits, decode_step):
    rows = to_token_ids(*rows)
    unguarded = configure_scheduler(engine).complete(rows, SamplingParams(3))
    hook = EarlyExitHook({decode_step: 0}, lambda _, rows, __: [row in exits for row in rows])
    guarded = configure_scheduler(engine, token_count).complete(rows, SamplingParams(3), rows[0][:4], hook)
    assert {row: completion.ids for row, completion in guarded.items()} == {
        row: completion.ids
        for row, completion in unguarded.items()
        if row not in exits or len(completion.ids) <= decode_step
    }


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_greedy_ignores_saved_settings_and_honours_every_end_token(kind):
    model, rows = build_tiny_model(kind), to_token_ids([5, 6, 7, 8])
    unlimited = Engine(ModelSource(model, build_tiny_tokenizer())).complete(rows, SamplingParams(12))[0]
    model.generation_config.repetition_penalty = 1.5
    model.generation_config.eos_token_id = [1, unlimited.ids[-1]]
    ended = Engine(ModelSource(model, build_tiny_tokenizer())).complete(rows, SamplingParams(12))[0]
    assert (unlimited.stop_reason, ended.stop_reason) == ("length", "eos")
    assert ended.ids == unlimited.ids[: unlimited.ids.index(unlimited.ids[-1]) + 1]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_states_at_checkpoints_are_those_of_a_plain_pass(kind):
    engine, checkpoints = build_tiny_engine(kind), (1, 3, 6)
    rows = engine.prompt_tokenizer.encode([f"prompt {number}" for number in range(12)])
    harvest = engine.harvest(rows, [1], "last", "float32", SamplingParams(6, stop="[a-z]"), decode_steps=checkpoints)
    assert harvest.generated[0, 1].any() and not harvest.generated[0, 2].any()
    for row, completion in enumerate(harvest.completions):
        for actual, decode_step in zip(harvest.generated[0, :, row], checkpoints, strict=True):
            expected = run_plain_pass(engine.model, [*rows[row], *completion.ids[:decode_step]])[0][2, -1]
            torch.testing.assert_close(actual, expected * (len(completion.ids) > decode_step), rtol=1e-4, atol=1e-4)


def test_overflow_names_row_and_layer():
    model = build_tiny_model()
    model.model.embed_tokens.weight.data[9, 3] = 1e5
    engine, rows = Engine(ModelSource(model, build_tiny_tokenizer())), to_token_ids([5, 9, 6], [5, 6])
    with pytest.raises(ProbestoreError, match=r"row 40 .* layer 0 .* float16"):
        engine.harvest(rows, store_dtype="float16", rows=[40, 41])
    assert engine.harvest(rows).activations.max() > 9e4


def test_out_of_memory_is_retried_in_smaller_steps():
    engine, rows = build_tiny_engine(), to_token_ids(range(2, 200), range(50, 250))

    def limit_memory(_, args):
        if args[0].shape[1] > 100:
            raise torch.OutOfMemoryError

    engine.varlen_executor.runner.model.blocks[1].register_forward_pre_hook(limit_memory)
    assert_matches_plain(
        engine, rows, engine.harvest(rows, "embed,all", store_dtype="float32", params=SamplingParams(2))
    )


def test_the_callers_model_is_left_alone():
    model = build_tiny_model().train()
    Engine(ModelSource(model, build_tiny_tokenizer())).generate(["hello"], SamplingParams(2))
    assert model.training and model.config._attn_implementation == "sdpa"
    assert not any(block._forward_hooks for block in find_blocks(model)) and "forward" not in vars(model.lm_head)


def test_the_engine_does_not_keep_a_harvest_alive(engine):
    harvest = engine.harvest(to_token_ids([2, 3, 4], [2, 4]), params=SamplingParams(2))
    storage_reference = StorageWeakRef(harvest.activations.untyped_storage())
    del harvest
    assert storage_reference.expired()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("window", [None, 5])
def test_on_a_gpu(dtype, tolerance, window):
    model = build_tiny_model("mistral", sliding_window=window, initializer_range=0.05).to("cuda", dtype)
    engine, rows = (
        Engine(ModelSource(model, build_tiny_tokenizer())),
        to_token_ids(range(2, 140), [*range(2, 90), 4, 4], [7]),
    )
    assert engine.varlen_executor
    harvest = engine.harvest(rows, "embed,all", store_dtype="float32", params=SamplingParams(4), prefix=rows[0][:40])
    assert_matches_plain(engine, rows, harvest, tolerance)
