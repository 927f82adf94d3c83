"""Checkpoints give the states of transformers' own forward pass, or a one-line error."""

import json

import peft
import pytest
import torch
import transformers

import probestore as ps
from probestore.models.source import ModelSource
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer, save_tiny_model

TEXT_CONFIG = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "head_dim": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "eos_token_id": 1,
}
VISION_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
CPU = torch.device("cpu")


def save_checkpoint(directory, model, tokenizer=None):
    model.save_pretrained(directory)
    (tokenizer or build_tiny_tokenizer()).save_pretrained(directory)
    return directory


def assert_harvest_matches(name, model, store_path, prompts=("The film was good", "The film was long"), **options):
    store = ps.harvest(list(prompts), name, store_path, store_dtype="float32", workers=1, device="cpu", **options)
    for row in range(len(prompts)):
        ids = store.token_ids(row=row).long()[None]
        with torch.no_grad():
            output = model.eval()(input_ids=ids, output_hidden_states=True)
        torch.testing.assert_close(
            store.activations(row=row, layer=1), output.hidden_states[2][0], rtol=1e-3, atol=1e-3
        )
        if options.get("max_new_tokens"):
            assert store.records["completion_ids"][row][0].as_py() == output.logits[0, -1].argmax()


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def build_adapter(base_directory, seed=0, **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(str(base_directory)), config)


@pytest.mark.parametrize(
    ("model_type", "text_config", "vision_config"),
    [
        ("mistral3", {"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 8}),
        ("llava", {"model_type": "llama"}, {"model_type": "clip_vision_model"}),
        ("gemma3", {}, {}),
        ("smolvlm", {"model_type": "llama", "pad_token_id": 1}, {}),
        (
            "qwen2_5_vl",
            {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            {"depth": 3, "num_heads": 4, "out_hidden_size": 32},
        ),
    ],
)
def test_multimodal_wrappers_harvest_text(model_type, text_config, vision_config, tmp_path):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT_CONFIG | text_config, vision_config=VISION_CONFIG | vision_config
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    assert_harvest_matches(save_checkpoint(tmp_path / "model", model), model, tmp_path / "store", max_new_tokens=2)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta"])
def test_encoders_load_without_a_head(model_type, tmp_path):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **TEXT_CONFIG))
    assert_harvest_matches(save_checkpoint(tmp_path / "model", model), model, tmp_path / "store", ["One row"])


def test_dora_adapter(tiny_model_directory, tmp_path):
    model = build_adapter(tiny_model_directory, use_dora=True, task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "adapter")
    assert_harvest_matches(tmp_path / "adapter", model, tmp_path / "store", max_new_tokens=2)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"trainable_token_indices": [260]},
    ],
)
def test_adapter_with_added_tokens(settings, tiny_model_directory, tmp_path):
    tokenizer, base_model = (
        build_tiny_tokenizer(),
        transformers.AutoModelForCausalLM.from_pretrained(tiny_model_directory),
    )
    tokenizer.add_tokens(["<new>"])
    base_model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    config = peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | settings)
    model = peft.get_peft_model(base_model, config)
    directory = save_checkpoint(tmp_path / "adapter", model, tokenizer)
    assert_harvest_matches(directory, model, tmp_path / "store", ["A <new> token"])


def test_adapter_beside_a_whole_model_is_applied_and_hashed(tmp_path):
    directory = tmp_path / "model"
    hashes = {ModelSource(save_tiny_model(directory)).identity.weights_hash}
    for seed, model in enumerate([build_adapter(directory, seed) for seed in range(2)]):
        model.save_pretrained(directory)
        hashes.add(ModelSource(directory).identity.weights_hash)
        assert_harvest_matches(directory, model, tmp_path / f"store-{seed}")
    assert len(hashes) == 3


def test_adapter_beside_only_a_config_uses_its_base_model(tiny_model_directory, tmp_path):
    model = build_adapter(tiny_model_directory)
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    model.config.save_pretrained(tmp_path / "adapter")
    assert_harvest_matches(tmp_path / "adapter", model, tmp_path / "store")


def test_adapter_with_missing_weights_is_refused(tiny_model_directory, tmp_path):
    model = build_adapter(tiny_model_directory)
    model.peft_config["default"].target_modules.add("v_proj")
    model.save_pretrained(tmp_path)
    with pytest.raises(ps.ProbestoreError, match=r"missing adapter keys.*v_proj"):
        ModelSource(tmp_path).load("float32", CPU)


def test_missing_shard_is_named(tmp_path):
    build_tiny_model().save_pretrained(tmp_path, max_shard_size="40KB")
    build_tiny_tokenizer().save_pretrained(tmp_path)
    shard = max(tmp_path.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(ps.ProbestoreError, match=f"{shard.name} is missing"):
        ps.harvest(["Hello"], tmp_path, tmp_path / "store")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2"])
def test_directory_without_a_tokenizer_is_refused(kind, tmp_path):
    build_tiny_model(kind).save_pretrained(tmp_path)
    for model in (tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        with pytest.raises(ps.ProbestoreError, match="no tokenizer files"):
            ps.harvest(["Hello"], model, tmp_path / "store")
    assert ModelSource(tmp_path, build_tiny_tokenizer()).identity.layer_count == 3


@pytest.mark.parametrize(
    ("rope_parameters", "expected_length"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}, 16),
        ({"rope_type": "yarn", "factor": 2.5}, 40),
        ({"rope_type": "linear", "factor": 2.0}, 32),
        ({"rope_type": "dynamic", "factor": 2.0}, 16),
    ],
)
def test_context_length_follows_rope_scaling(rope_parameters, expected_length, tmp_path):
    model = build_tiny_model(max_position_embeddings=16, rope_parameters=rope_parameters)
    directory = save_checkpoint(tmp_path / "model", model)
    assert_harvest_matches(directory, model, tmp_path / "store", ["x" * (expected_length - 1)])
    with pytest.raises(ps.ProbestoreError, match="too long"):
        ps.harvest(["x" * expected_length], directory, tmp_path / "long")


def test_offloaded_model_is_refused(tiny_model_directory, tmp_path):
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    device_map["model.layers"] = "disk"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_model_directory, device_map=device_map, offload_folder=tmp_path
    )
    with pytest.raises(ps.ProbestoreError, match=r"offloaded.*model\.layers\.0"):
        ps.harvest(["Hello"], model, tmp_path / "store")


def test_hub_kernels_are_disabled_for_any_config(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save_tiny_model(tmp_path)
    update_config(tmp_path, attn_implementation="kernels-community/flash-attn2")
    model = ModelSource(tmp_path).load("float32", CPU)
    assert (model.use_kernels, model.config._attn_implementation) == (False, "sdpa")
