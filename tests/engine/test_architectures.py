"""Every architecture gives the states and tokens of a plain pass, whichever path it takes."""

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForMaskedLM

from probestore import ProbestoreError
from probestore.engine import Engine, SamplingParams
from probestore.engine.fallback_executor import FALLBACK_MODES
from probestore.models.source import ModelSource
from testing.architectures import FALLBACK, OWN_HEADS, PACKED
from testing.engine_reference import assert_matches_plain, build_tiny_engine, configure_scheduler, to_token_ids
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

# Soft-capping keeps the gathering back end, and dynamic rotary embeddings read the positions on the host.
WITHOUT_GRAPHS = {"gemma2", "dynamic-rope"}


def draw_nested_prompts(rng, prefix_length):
    """Branches on a prefix, a duplicate, a row that is the start of another, and one that shares nothing."""
    draw_tokens = lambda count: rng.integers(2, 260, count).tolist()  # noqa: E731
    prefix = draw_tokens(prefix_length)
    rows = [prefix + draw_tokens(3)]
    for _ in range(3):
        parent = rows[rng.integers(len(rows))]
        rows.append(parent[: rng.integers(prefix_length, len(parent) + 1)] + draw_tokens(rng.integers(1, 12)))
    rows += [rows[1], rows[2][:-1], prefix[:3], draw_tokens(rng.integers(1, 14))]
    return to_token_ids(*(rows[index] for index in rng.permutation(len(rows)))), to_token_ids(prefix)[0]


def assert_engine_matches_plain(engine, prefix_lengths, tolerance=1e-4):
    rng = np.random.default_rng(0)
    for prefix_length in prefix_lengths:
        rows, prefix = draw_nested_prompts(rng, prefix_length)
        if getattr(engine.model.config, "original_max_position_embeddings", None) == 20:
            # LongRoPE's own cache goes stale when a generation crosses its switch, so none does here.
            rows = [row for row in rows if not 16 < len(row) <= 20]
        harvest = engine.harvest(rows, "embed,all", store_dtype="float32", params=SamplingParams(4), prefix=prefix)
        assert_matches_plain(engine, rows, harvest, tolerance)
        if engine.varlen_executor:
            configure_scheduler(engine, token_count=prefix_length, sequence_count=3, min_growth_slot_count=1)


@pytest.mark.parametrize("name", PACKED)
def test_the_packed_path_matches_a_plain_pass(name, caplog):
    engine = build_tiny_engine(PACKED[name][0], **PACKED[name][1])
    assert engine.varlen_executor, caplog.text
    assert_engine_matches_plain(engine, (7, 8, 9, 20))


@pytest.mark.parametrize("name", PACKED)
def test_the_gpu_path_matches_a_plain_pass_over_its_stand_in(name, gpu_path, caplog):
    engine = build_tiny_engine(PACKED[name][0], **PACKED[name][1])
    runner = engine.varlen_executor.runner
    assert bool(runner.cascade_windows) == (name != "gemma2"), caplog.text  # The operator has no soft-capping.
    assert_engine_matches_plain(engine, (6, 9))
    assert bool(runner.graphs and runner.graphs.is_enabled) == (name not in WITHOUT_GRAPHS), caplog.text


@pytest.mark.parametrize("name", FALLBACK)
def test_the_fallback_runs_in_batches_and_matches_a_plain_pass(name, caplog):
    engine = build_tiny_engine(FALLBACK[name][0], **FALLBACK[name][1])
    assert engine.varlen_executor is None and "runs in padded batches" in caplog.text
    assert engine.fallback_executor.mode == FALLBACK_MODES[0]
    assert_engine_matches_plain(engine, (9,))
    rows, prefix = draw_nested_prompts(np.random.default_rng(1), 30)
    assert_matches_plain(engine, rows, engine.harvest(rows, "embed,all", store_dtype="float32", prefix=prefix))

    batch_sizes, embeddings = [], engine.fallback_executor.model.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    rows = to_token_ids(*(range(2 + row, 30 + 2 * row) for row in range(12)))
    harvest = engine.harvest(rows, "embed,all", store_dtype="float32", params=SamplingParams(6, stop="[A-Za-z]"))
    assert batch_sizes[0] == 12 > batch_sizes[-1] and len(batch_sizes) <= 6
    assert_matches_plain(engine, rows, harvest)


@pytest.mark.parametrize("mode", FALLBACK_MODES[1:])
def test_the_slower_fallback_modes_match_a_plain_pass(mode):
    engine = build_tiny_engine("bloom", **OWN_HEADS)
    engine.fallback_executor.mode = mode
    assert_engine_matches_plain(engine, (9,))


def test_a_bidirectional_encoder_shares_nothing_and_cannot_generate():
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=260, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    engine = Engine(ModelSource(BertForMaskedLM(config).eval(), build_tiny_tokenizer()))
    rows, prefix = draw_nested_prompts(np.random.default_rng(0), 30)
    harvest = engine.harvest(rows, "embed,all", store_dtype="float32", prefix=prefix)
    assert len(harvest.token_ids) == sum(map(len, rows))
    assert_matches_plain(engine, rows, harvest, tolerance=1e-5)
    with pytest.raises(ProbestoreError, match="bidirectional encoder, so it cannot generate"):
        engine.complete(rows, SamplingParams(2))


def test_a_hook_that_steers_the_last_token_gives_each_row_its_own_states(caplog):
    model = build_tiny_model()
    model.model.layers[0].register_forward_hook(
        lambda _, __, output: torch.cat([output[:, :-1], output[:, -1:] + 3], 1)
    )
    engine, rows = Engine(ModelSource(model, build_tiny_tokenizer())), to_token_ids([5, 6], [5, 6, 7], [5, 6, 7, 8, 9])
    assert_matches_plain(engine, rows, engine.harvest(rows, "embed,all", store_dtype="float32", prefix=rows[0]))
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=5)[0, 2:].tolist()
    assert list(engine.complete(rows, SamplingParams(5))[0].ids) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", PACKED | FALLBACK)
def test_matches_a_plain_pass_on_a_gpu(name, caplog):
    kind, settings = (PACKED | FALLBACK)[name]
    model = build_tiny_model(kind, **settings, initializer_range=0.05).to("cuda", torch.float16)
    engine = Engine(ModelSource(model, build_tiny_tokenizer()))
    assert bool(engine.varlen_executor) == (name in PACKED), caplog.text
    assert "copies its keys" not in caplog.text
    assert_engine_matches_plain(engine, (6, 9, 90), tolerance=2e-2)
    print(name, caplog.messages)
