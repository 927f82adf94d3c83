"""A guard refuses a model that was modified after calibration."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import probestore as ps
from tests.models.test_modifications import MODIFICATIONS, hash_weights


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_guard_refuses_a_modification_below_the_canary_tolerance(name, tiny_run, tiny_model_directory):
    model = AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    MODIFICATIONS[name](model, 1e-4)
    with pytest.raises(ps.ProbestoreError, match=r"differs in the (forward|class|buffers|attributes) "):
        ps.Guard.load(tiny_run / "guard", model=model)


def test_attached_guard_is_no_modification(tiny_run, tiny_model_directory):
    model = AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    expected_hash = hash_weights(model)
    with ps.Guard.load(tiny_run / "guard", lazy=True).attach(model):
        assert hash_weights(model) == expected_hash
        ps.Guard.load(tiny_run / "guard", model=model)


def test_guard_refuses_a_changed_persistent_buffer(tiny_run, tiny_model_directory):
    model = AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    model.register_buffer("router_bias", torch.ones(2))
    with pytest.raises(ps.ProbestoreError, match="differs in its buffers"):
        ps.Guard.load(tiny_run / "guard", model=model)
