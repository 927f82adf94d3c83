"""Hook points inside blocks, every generated token, and int8."""

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForMaskedLM

from probestore import InvalidInputError
from probestore.engine import Engine, SamplingParams
from probestore.models.hook_points import find_blocks
from probestore.models.source import ModelSource
from probestore.models.sublayers import NAMED_HOOK_POINTS, get_hook_point_size
from testing.architectures import FALLBACK, PACKED
from testing.engine_reference import (
    build_tiny_engine,
    configure_scheduler,
    get_row_token_indices,
    run_plain_pass,
    to_token_ids,
)
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

ROWS = to_token_ids([5, 6, 7, 8, 9, 10, 11, 12, 13, 14], [5, 6, 7, 20, 21], [30, 31])
# The output projection of the attention and the MLP's down projection, where they are not named as in Llama.
PROJECTIONS = {
    "phi": ("self_attn.dense", "mlp.fc2"),
    "gpt2": ("attn.c_proj", "mlp.c_proj"),
    "gpt-neox": ("attention.dense", "mlp.dense_4h_to_h"),
    "starcoder2": ("self_attn.o_proj", "mlp.c_proj"),
    "lfm2": ("self_attn.out_proj", "feed_forward.w2"),
    **dict.fromkeys(["bloom", "falcon"], ("self_attention.dense", "mlp.dense_4h_to_h")),
    **dict.fromkeys(["mixtral", "qwen3-moe", "gpt-oss"], ("self_attn.o_proj", None)),
}


def record_plain_values(model, ids, modules):
    """The (input, output) of each module in a plain pass."""
    values = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, args, output, name=name: values.update({name: (args[0][0], output[0])}))
    run_plain_pass(model, ids)
    return values


def get_row_states(harvest, hook_point, row):
    return harvest.states[hook_point].activations[:, get_row_token_indices(harvest, row)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("name", [name for name in PACKED | FALLBACK if name != "mamba"])
def test_hook_points_match_plain_hooks_and_sum_to_the_block(name):
    kind, settings = (PACKED | FALLBACK)[name]
    engine = build_tiny_engine(kind, **settings)
    attention, mlp = PROJECTIONS.get(name, ("self_attn.o_proj", "mlp.down_proj"))
    hook_points = [hook_point for hook_point in NAMED_HOOK_POINTS if mlp or hook_point != "mlp_hidden"]
    harvest = engine.harvest(ROWS, [1], store_dtype="float32", prefix=ROWS[0][:2], hook_points=hook_points)
    block = find_blocks(engine.model)[1]
    modules = {"attention_heads": block.get_submodule(attention)} | (
        {"mlp_hidden": block.get_submodule(mlp)} if mlp else {}
    )
    if name.startswith("gemma4"):  # Its blocks add a third term, and then scale the sum.
        modules |= {"attention_output": block.post_attention_layernorm, "mlp_output": block.post_feedforward_layernorm}
    with torch.device("meta"):
        meta_model = build_tiny_model(kind, **settings)
    for hook_point in hook_points:
        assert get_hook_point_size(meta_model, hook_point, [1]) == harvest.states[hook_point].last.shape[-1]
    for row, ids in enumerate(ROWS):
        states = {hook_point: get_row_states(harvest, hook_point, row)[0] for hook_point in hook_points}
        for hook_point, (module_input, output) in record_plain_values(engine.model, ids, modules).items():
            assert_close(states[hook_point], output if hook_point.endswith("output") else module_input)
            assert torch.equal(harvest.states[hook_point].last[0, row], states[hook_point][-1])
        if not name.startswith("gemma4"):
            block_input = run_plain_pass(engine.model, ids)[0][1]
            assert_close(block_input + states["attention_output"] + states["mlp_output"], states["residual"])


def test_an_encoders_sublayers_are_what_it_adds_before_each_norm():
    config = BertConfig(
        vocab_size=260, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    engine = Engine(ModelSource(BertForMaskedLM(config).eval(), build_tiny_tokenizer()))
    harvest = engine.harvest(ROWS[:1], [1], store_dtype="float32", hook_points=NAMED_HOOK_POINTS)
    block, states = find_blocks(engine.model)[1], {name: value.activations[0] for name, value in harvest.states.items()}
    middle = block.attention.output.LayerNorm(run_plain_pass(engine.model, ROWS[0])[0][1] + states["attention_output"])
    assert_close(block.output.LayerNorm(middle + states["mlp_output"]).detach(), states["residual"])
    assert states["mlp_hidden"].shape[1] == 48


@pytest.mark.parametrize("path", ["mlp.up_proj", "mlp.act_fn", "input_layernorm"])
def test_a_module_path_gives_that_modules_output(path):
    engine, hook_point = build_tiny_engine(), f"model.layers.*.{path}"
    harvest = engine.harvest(ROWS, [0, 2], store_dtype="float32", hook_points=hook_point)
    modules = {index: engine.model.model.layers[layer].get_submodule(path) for index, layer in enumerate([0, 2])}
    for index, (_, output) in record_plain_values(engine.model, ROWS[1], modules).items():
        assert_close(get_row_states(harvest, hook_point, 1)[index], output)
    with torch.device("meta"):
        assert get_hook_point_size(build_tiny_model(), hook_point, [0, 2]) == output.shape[-1]


@pytest.mark.parametrize(
    ("name", "hook_point", "layers", "message"),
    [
        ("mamba", "attention_output", "all", "MambaForCausalLM has no hook point 'attention_output' in layer 0"),
        ("mamba", "mlp_output", "all", "MambaForCausalLM has no hook point 'mlp_output'"),
        ("lfm2", "attention_heads", "1,2", "Lfm2ForCausalLM has no hook point 'attention_heads' in layer 2"),
        ("mixtral", "mlp_hidden", "all", "MixtralForCausalLM has no hook point 'mlp_hidden'"),
        ("gemma4", "attention_heads", "all", "several widths"),
        ("qwen3", "model.layers.*.self_attn.q_norm", "all", "one vector for each token"),
        ("llama", "model.layers.*.nothing", "all", "has no hook point 'model.layers.\\*.nothing'"),
        ("llama", "mlp_output", "embed,0", "'embed' exists only for hook point 'residual'"),
        ("llama", "mlp", "all", "hook_points has 'mlp': use residual"),
    ],
)
def test_a_missing_hook_point_is_refused_by_name(name, hook_point, layers, message):
    kind, settings = (PACKED | FALLBACK)[name]
    with pytest.raises(InvalidInputError, match=message):
        build_tiny_engine(kind, **settings).harvest(ROWS, layers, hook_points=hook_point)


@pytest.mark.parametrize("path", ["packed", "small cache", "gpu stand-in", "fallback"])
def test_every_generated_token_is_kept_unpadded(path, request):
    if path == "gpu stand-in":
        request.getfixturevalue("gpu_path")
    model = build_tiny_model("bloom" if path == "fallback" else "llama")
    rows = [*ROWS, *to_token_ids(*([40 + row, 50] for row in range(6)))]
    first_tokens = [
        completion.ids
        for completion in Engine(ModelSource(model, build_tiny_tokenizer())).complete(rows, SamplingParams(3)).values()
    ]
    model.generation_config.eos_token_id = [first_tokens[0][0], first_tokens[1][2]]
    engine = Engine(ModelSource(model, build_tiny_tokenizer()))
    if path == "small cache":
        configure_scheduler(engine, slot_count=24, min_growth_slot_count=1)
    options = {
        "store_dtype": "float32",
        "params": SamplingParams(7, stop="[a-h]"),
        "hook_points": "residual,mlp_output",
    }
    harvest = engine.harvest(rows, "all", decode_steps="all", **options)
    assert {"eos", "length"} <= {completion.stop_reason for completion in harvest.completions}
    assert [completion.ids for completion in harvest.completions] == [
        completion.ids for completion in engine.harvest(rows, **options).completions
    ]
    assert (
        harvest.activations.shape[1]
        == len(harvest.token_ids)
        == len(engine.harvest(rows).token_ids) + harvest.completion_token_counts.sum()
    )
    for row, completion in enumerate(harvest.completions):
        ids = [*rows[row], *completion.ids[: -1 if completion.stop_reason == "eos" else None]]
        assert harvest.token_ids[get_row_token_indices(harvest, row)].tolist() == ids
        expected = run_plain_pass(engine.model, ids)[0][1:]
        assert_close(get_row_states(harvest, "residual", row), expected)
        assert_close(harvest.last[:, row], expected[:, len(rows[row]) - 1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_int8_is_close_to_bfloat16_and_last_tokens_keep_16_bits(device):
    engine = Engine(ModelSource(build_tiny_model().to(device), build_tiny_tokenizer()))
    rows = list(np.random.default_rng(0).integers(2, 260, (8, 30), dtype=np.int32))
    rows = [np.concatenate([rows[0][:9], ids]) for ids in rows]
    options = {
        "params": SamplingParams(4),
        "decode_steps": "all",
        "prefix": rows[0][:9],
        "hook_points": "residual,mlp_hidden",
    }
    quantized, expected = (engine.harvest(rows, store_dtype=dtype, **options) for dtype in ("int8", "bfloat16"))
    for hook_point, states in quantized.states.items():
        wide = expected.states[hook_point]
        error = (states.activations.dequantize() - wide.activations).norm(dim=-1) / wide.activations.float().norm(
            dim=-1
        )
        assert states.activations.values.dtype == torch.int8 and 0 < error.mean() < 0.015
        assert torch.equal(states.last, wide.last)
