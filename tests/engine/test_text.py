"""Tokenising, stopping and loading."""

import pickle

import pytest
import torch

from probestore import ProbestoreError
from probestore.engine import Engine, SamplingParams
from probestore.engine.completion import CompletionBuilder, Detokenizer
from probestore.models.devices import resolve_dtype
from probestore.models.source import ModelSource
from probestore.models.tokenizer import PromptTokenizer
from testing.engine_reference import assert_matches_plain
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer, save_tiny_model

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def encoder():
    return PromptTokenizer(build_tiny_tokenizer(), max_tokens=100)


def test_a_chat_has_one_bos_as_messages_and_as_text(encoder):
    expected = encoder.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    as_messages, as_text, raw = encoder.encode([CHAT, encoder.render_prompt(CHAT), "Hello"])
    assert as_messages.tolist() == as_text.tolist() == expected and expected.count(0) == 1
    assert raw.tolist() == encoder.tokenizer("Hello")["input_ids"]


def test_long_prompts_are_refused_by_row_or_lose_their_start(encoder):
    prompts = ["short", "x" * 100 + "end"]
    with pytest.raises(ProbestoreError, match=r"too long in row 1 .*104 tokens.* the limit is 32"):
        encoder.encode(prompts, max_new_tokens=68)
    ids = encoder.encode(prompts, max_new_tokens=68, truncate=True)[1]
    assert encoder.decode(ids.tolist()) == "<s>" + "x" * 28 + "end"


@pytest.mark.parametrize(
    ("prompt", "generated_text", "expected_text"),
    [
        ("Q:", " é Answer: yes, and", " é Answer: yes"),
        ("Q:", "<think>Answer: no</think> Answer: yes, and", "<think>Answer: no</think> Answer: yes"),
        ("Q:<think>\n", "Answer: no</think>Answer: yes, and", "Answer: no</think>Answer: yes"),
        ("東京", "東京 Answer: no.", "東京 Answer: no"),
    ],
)
def test_the_stop_pattern_waits_for_thinking_to_end(encoder, prompt, generated_text, expected_text):
    builder = CompletionBuilder(
        encoder.encode([prompt])[0], SamplingParams(99, "Answer: (yes|no)"), Detokenizer(encoder, frozenset({1}))
    )
    for token in encoder.tokenize([generated_text], chats=True)[0].tolist():
        if builder.completion is None:
            builder.append(token, -0.5)
    assert (builder.completion.text, builder.completion.stop_reason, builder.completion.mean_logprob) == (
        expected_text,
        "stop",
        -0.5,
    )


def test_identity_follows_contents_and_not_place(tmp_path, tiny_model_directory):
    identity = ModelSource(tiny_model_directory).identity
    copy = pickle.loads(pickle.dumps(ModelSource(save_tiny_model(tmp_path / "copy")))).identity
    assert (copy.weights_hash, copy.tokenizer_hash, copy.layer_count, copy.hidden_size) == (
        identity.weights_hash,
        identity.tokenizer_hash,
        3,
        32,
    )
    assert ModelSource(save_tiny_model(tmp_path / "seed", seed=1)).identity.weights_hash != identity.weights_hash
    assert (
        ModelSource(save_tiny_model(tmp_path / "eps", rms_norm_eps=0.1)).identity.weights_hash != identity.weights_hash
    )
    model = build_tiny_model()
    before = ModelSource(model, build_tiny_tokenizer()).identity.weights_hash
    model.lm_head.weight.data[3, 3] += 1e-3
    assert ModelSource(model, build_tiny_tokenizer()).identity.weights_hash != before


def test_adapters_apply_loaded_or_from_a_directory(tmp_path, tiny_model_directory):
    peft = pytest.importorskip("peft")
    base = Engine(tiny_model_directory)
    rows = base.prompt_tokenizer.encode(["one prompt", "one more"])
    settings = {"layers": "embed,all", "store_dtype": "float32", "params": SamplingParams(3)}
    without = base.harvest(rows, **settings)
    adapted = peft.get_peft_model(base.model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    for source in (ModelSource(adapted), ModelSource(tmp_path)):
        engine = Engine(source)
        harvest = engine.harvest(rows, **settings)
        assert engine.varlen_executor and not torch.allclose(harvest.last, without.last, atol=1e-2)
        assert_matches_plain(Engine(adapted), rows, harvest)
        assert source.identity.weights_hash != ModelSource(tiny_model_directory).identity.weights_hash


def test_what_is_not_a_model_gets_one_line(tmp_path):
    with pytest.raises(ProbestoreError, match="no such directory"):
        Engine(tmp_path / "absent")
    with pytest.raises(ProbestoreError, match=r"no config\.json"):
        Engine(tmp_path)
    build_tiny_model().model.save_pretrained(tmp_path)
    build_tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ProbestoreError, match=r"lacks lm_head\.weight"):
        Engine(tmp_path)


def test_remote_code_needs_the_flag(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ProbestoreError, match="custom code"):
        Engine(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("features", "expected"), [({"avx512_bf16": True}, "bfloat16"), ({"avx2": True}, "float32")])
def test_auto_dtype_follows_the_hardware(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert resolve_dtype("auto", "bfloat16", "cpu") == expected
