"""What makes the GPU path fast, and what makes it safe, over its CPU stand-in."""

import pytest
import torch

from probestore.engine import EarlyExitHook, Engine, SamplingParams
from probestore.engine.attention import flash
from probestore.models.source import ModelSource
from testing import gpu_mock
from testing.engine_reference import assert_matches_plain, build_tiny_engine, to_token_ids
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

SAMPLED = SamplingParams(9, temperature=0.7, top_p=0.9, top_k=20, min_p=0.01, repetition_penalty=1.2)


def assert_harvest_matches_plain(engine, tolerance=1e-4):
    rows = to_token_ids([*range(2, 90), 7, 8], [*range(2, 90), 7, 9, 9], [7])
    harvest = engine.harvest(rows, "embed,all", store_dtype="float32", params=SamplingParams(6), prefix=rows[0][:80])
    assert_matches_plain(engine, rows, harvest, tolerance)


def log_decode_step(engine, prefix_length):
    for token in range(2, 7):
        engine.add_request(to_token_ids([prefix_length // 100] * prefix_length + [token] * 3)[0], SAMPLED, seed=token)
    for _ in range(5):
        engine.step()
    replay_count = gpu_mock.GraphRecorder.replay_count
    with gpu_mock.OperatorLog() as log:
        assert len(engine.step()) == 5
    assert gpu_mock.GraphRecorder.replay_count == replay_count + 1
    while engine.has_unfinished_requests:
        engine.step()
    return log.calls


def test_a_decode_step_is_a_replay_whose_bytes_do_not_grow_with_the_context(gpu_path):
    engine = build_tiny_engine()

    def count_created_bytes(calls):
        """Views and in-place results, such as the cache itself, alias an argument."""
        return sum(
            result.nbytes
            for operator, _, _, result in calls
            if isinstance(result, torch.Tensor)
            and not any(returned.alias_info for returned in operator._schema.returns)
        )

    short, long = (log_decode_step(engine, prefix_length) for prefix_length in (100, 900))
    assert count_created_bytes(short) == count_created_bytes(long) > 0
    assert not {operator.name().partition("::")[2] for operator, *_ in long} & gpu_mock.SYNCHRONIZING_OPERATORS


def test_hooks_see_the_states_of_replayed_steps(gpu_path):
    engine, rows, states = build_tiny_engine(), to_token_ids([5, 6, 7], [5, 6, 9, 9]), {}

    def decide(decode_step, indices, hidden):
        states[decode_step] = hidden[indices.index(1)].clone()
        return [index == 0 for index in indices]

    completions = engine.complete(rows, SamplingParams(9), hook=EarlyExitHook({5: 1, 7: 2}, decide))
    assert list(completions) == [1]
    for decode_step, layer in ((5, 1), (7, 2)):
        expected = engine.harvest(
            to_token_ids([*rows[1], *completions[1].ids[:decode_step]]), layer, "last", "float32"
        ).last
        torch.testing.assert_close(states[decode_step], expected[0, 0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fault", ["raises", "ignores lengths", "ignores windows"])
def test_a_faulty_operator_is_turned_off_with_one_log_line(gpu_path, monkeypatch, caplog, fault):
    def attend_varlen(*arguments):
        arguments = list(arguments)
        if arguments[5] is not None:
            if fault == "raises":
                raise RuntimeError("no kernel image")
            index, value = (5, arguments[5].clamp_max(2)) if fault == "ignores lengths" else (9, None)
            arguments[index] = value
        return gpu_mock.attend_varlen(*arguments)

    monkeypatch.setattr(flash, "attend_varlen", attend_varlen)
    engine = build_tiny_engine("mistral", sliding_window=40)
    assert not engine.varlen_executor.runner.cascade_windows
    assert len(caplog.messages) == 1 and "copies its keys" in caplog.text
    assert_harvest_matches_plain(engine)


def test_a_model_that_synchronizes_decodes_without_graphs(gpu_path, caplog):
    model = build_tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, output: output * (output.abs().max().item() > 0))
    engine = Engine(ModelSource(model, build_tiny_tokenizer()))
    assert len(caplog.messages) == 1 and "without CUDA graphs" in caplog.text
    assert_harvest_matches_plain(engine)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow), "failing"])
def test_compiled_blocks_share_one_compilation_and_match_a_plain_pass(gpu_path, monkeypatch, caplog, backend):
    graphs, compile_function = [], torch.compile

    def count_graphs(graph, _):
        graphs.append(graph)
        return graph.forward if backend == "eager" else 1 / 0

    if backend != "inductor":
        monkeypatch.setattr(
            torch, "compile", lambda forward, **_: compile_function(forward, backend=count_graphs, fullgraph=True)
        )
    torch._dynamo.reset()
    engine = build_tiny_engine()
    engine.varlen_executor.runner.graphs = None  # The compiler does not run under a dispatch mode.
    engine.compile()
    assert_harvest_matches_plain(engine)
    assert ("run uncompiled" in caplog.text) == (backend == "failing")
    assert len(graphs) <= 2  # several tokens, and one


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_graphs_and_compiled_blocks_on_a_gpu(kind, caplog):
    torch._dynamo.reset()
    model = build_tiny_model(kind, initializer_range=0.05, hidden_size=256).to("cuda", torch.float16)
    engine = Engine(ModelSource(model, build_tiny_tokenizer()))
    assert_harvest_matches_plain(engine, 2e-2)
    engine.compile()
    assert_harvest_matches_plain(engine, 2e-2)
    assert engine.varlen_executor.runner.graphs.is_enabled and not caplog.messages
    rows = to_token_ids([5, 6, 7], [5, 8])
    assert engine.complete(rows, SAMPLED, seed=1)[1].ids == engine.complete(rows, SAMPLED, seed=1)[1].ids
