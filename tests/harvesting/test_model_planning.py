"""What a harvest decides from the model's config: prefix sharing and compilation."""

import shutil

import pytest
from transformers import BertConfig, BertForMaskedLM

import probestore as ps
from probestore.config import HarvestConfig
from probestore.harvesting import worker
from probestore.harvesting.api import plan_harvest
from probestore.models.source import ModelSource
from testing.store_helpers import generate_reviews
from testing.tiny_models import build_tiny_tokenizer
from testing.tiny_runs import fail_on_model_load


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder")
    config = BertConfig(
        vocab_size=260, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    BertForMaskedLM(config).save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    return directory


@pytest.mark.parametrize("template", [None, "Rate this. {{ text }}"])
def test_masked_language_model_plans_every_token(encoder_directory, tmp_path, template):
    estimate = plan_harvest(generate_reviews(20), encoder_directory, tmp_path, template=template).estimate()
    store = ps.harvest(generate_reviews(20), encoder_directory, tmp_path, template=template)
    assert estimate.distinct_token_count == store.get_summary()["distinct_tokens"] == store.lengths().sum()
    assert len(store.prefix) == 0


def test_masked_language_model_cannot_generate(encoder_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", fail_on_model_load)
    with pytest.raises(ps.InvalidInputError, match=r"masked language model.*max_new_tokens must be 0, not 4"):
        ps.harvest(["A prompt"], encoder_directory, tmp_path / "store", max_new_tokens=4)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("margin", "expected"), [(-1, 1), (0, 0)])
def test_whole_store_decides_compilation(tiny_engine, tmp_path, small_parts, monkeypatch, margin, expected):
    prompts, calls = generate_reviews(30), []
    ps.harvest(prompts, tiny_engine, tmp_path / "store", max_new_tokens=4)
    job = plan_harvest(prompts, tiny_engine, tmp_path / "new", harvest_config=HarvestConfig(max_new_tokens=4))
    operation_count = 24 * 3 * 32**2 * (job.estimate().distinct_token_count + 30 * 4)
    monkeypatch.setattr(worker, "MIN_COMPILED_OPERATIONS", operation_count + margin)
    monkeypatch.setattr(tiny_engine, "compile", lambda: calls.append(None))
    shutil.rmtree(tmp_path / "store/part-000001")
    for name in ("new", "store"):
        calls.clear()
        ps.harvest(prompts, tiny_engine, tmp_path / name, max_new_tokens=4)
        assert len(calls) == expected
