"""Whatever changes a loaded model's outputs changes its fingerprint."""

import json
import subprocess
import sys
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import probestore as ps
from probestore.models.modifications import hash_modifications
from probestore.models.source import ModelSource
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

STEERING = {}


class Steering:
    def __init__(self, strength):
        self.vector = torch.full((32,), strength)

    def __call__(self, module, inputs, output):
        return output + self.vector


class SteeredBlock(torch.nn.Module):
    def __init__(self, block, strength):
        super().__init__()
        self.block, self.strength = block, strength

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs) + self.strength


def add_strength(module, inputs, output, strength):
    return output + strength


def hook_with_global(model, strength):
    STEERING["strength"] = strength
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output + STEERING["strength"])


def replace_forward(model, strength):
    original_forward = model.model.layers[0].mlp.forward
    model.model.layers[0].mlp.forward = wraps(original_forward)(lambda hidden: original_forward(hidden) + strength)


def wrap_block(model, strength):
    model.model.layers[0] = SteeredBlock(model.model.layers[0], strength)


MODIFICATIONS = {
    "closure": lambda model, strength: model.model.layers[0].register_forward_hook(lambda _, __, out: out + strength),
    "head": lambda model, strength: model.lm_head.register_forward_hook(partial(add_strength, strength=strength)),
    "object": lambda model, strength: model.model.norm.register_forward_hook(Steering(strength)),
    "global": hook_with_global,
    "pre-hook": lambda model, strength: model.lm_head.register_forward_pre_hook(
        lambda _, args, s=strength: args[0] + s
    ),
    "forward": replace_forward,
    "wrapper": wrap_block,
    "buffer": lambda model, strength: model.model.rotary_emb.inv_freq.mul_(1 + strength),
    "attribute": lambda model, strength: setattr(model.model.norm, "variance_epsilon", strength),
}


def hash_weights(model):
    return ModelSource(model, build_tiny_tokenizer()).identity.weights_hash


def hash_modified_model(name, strength):
    model = build_tiny_model()
    MODIFICATIONS[name](model, strength)
    return hash_weights(model)


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_hash_follows_a_modification_and_its_strength(name):
    weak_hash = hash_modified_model(name, 0.001)
    assert len({hash_weights(build_tiny_model()), weak_hash, hash_modified_model(name, 0.002)}) == 3
    assert hash_modified_model(name, 0.001) == weak_hash


@pytest.mark.slow
def test_hashes_are_equal_in_another_process():
    program = (
        "from tests.models.test_modifications import *; print(*(hash_modified_model(n, 0.5) for n in MODIFICATIONS))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True)
    assert output.split() == [hash_modified_model(name, 0.5) for name in MODIFICATIONS]


def test_class_patches_global_hooks_and_swapped_modules_count(monkeypatch):
    model = build_tiny_model()
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, output: output):
        assert list(hash_modifications(model)) == ["the global forward hooks"]
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    assert list(hash_modifications(model)) == ["the class of model.layers.1.mlp.act_fn"]
    monkeypatch.setattr(LlamaMLP, "forward", wraps(LlamaMLP.forward)(lambda self, hidden: hidden))
    assert "the forward of model.layers.0.mlp" in hash_modifications(model)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("gemma3_text", {"head_dim": 8}),
        ("gpt2", {}),
    ],
)
def test_inference_does_not_change_hash(kind, settings, tmp_path):
    build_tiny_model(kind, **settings).save_pretrained(tmp_path)
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16"),
        AutoModelForCausalLM.from_pretrained(tmp_path).half(),
    ):
        model(torch.arange(12)[None], output_hidden_states=True)
        model.enable_input_require_grads()
        model.config.pad_token_id = 0
        model.lm_head.register_forward_hook(Steering(1.0)).remove()
        random_state = torch.get_rng_state()
        assert hash_modifications(model) == {}
        assert torch.equal(torch.get_rng_state(), random_state)


def test_store_refuses_model_with_new_hook(tmp_path):
    model = build_tiny_model()
    harvest = partial(ps.harvest, ["Hello"], model, tmp_path / "store", tokenizer=build_tiny_tokenizer())
    harvest()
    with MODIFICATIONS["closure"](model, 3.0), pytest.raises(ps.ProbestoreError, match="the model's weights"):
        harvest()
    assert len(harvest()) == 1


def test_remote_code_and_its_imports_are_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    directory = tmp_path / "model"
    build_tiny_model().save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nfrom .constants import SCALE\n"
        "class Model(LlamaForCausalLM):\n    scale = SCALE\n"
    )

    def hash_after_writing(file_name, text):
        (directory / file_name).write_text(text)
        source = ModelSource(directory, trust_remote_code=True)
        return source.identity.weights_hash, hash_weights(source.load("float32", torch.device("cpu")))

    file_hash, loaded_hash = hash_after_writing("constants.py", "SCALE = 1\n")
    assert hash_after_writing("train.py", "EPOCHS = 3\n") == (file_hash, loaded_hash)
    assert not {file_hash, loaded_hash} & set(hash_after_writing("constants.py", "SCALE = 20\n"))
