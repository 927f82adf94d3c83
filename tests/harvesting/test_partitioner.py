import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import probestore as ps
from probestore.harvesting import partitioner
from probestore.harvesting.api import plan_harvest
from probestore.models.description import ModelDescription
from probestore.store import HarvestSettings
from testing.store_helpers import snapshot_directory

SMALL_MODEL, LARGE_MODEL = (
    ModelDescription("135M", None, "", "", 30, 576),
    ModelDescription("8B", None, "", "", 32, 4096),
)


def partition_rows(row_count, suffix_length, prefix_length, model=SMALL_MODEL, **settings):
    """The rows in each part, for rows with about `suffix_length` tokens after a shared prefix."""
    default_settings = HarvestSettings("", "", tuple(range(model.layer_count)), "all", "float32", "bfloat16", 0, None)
    rng = np.random.default_rng(0)
    unique_counts, shared_counts = (
        rng.integers(suffix_length // 2, suffix_length * 3 // 2 + 1, row_count).clip(1),
        prefix_length + rng.integers(0, 3, row_count),
    )
    unique_counts[0], shared_counts[0] = unique_counts[0] + prefix_length, 0
    starts = partitioner.find_part_boundaries(
        unique_counts, shared_counts, prefix_length, replace(default_settings, **settings), model
    )
    return (
        np.diff([*starts, row_count]),
        np.add.reduceat(unique_counts, starts) + shared_counts[starts],
        unique_counts.sum(),
    )


@pytest.mark.parametrize("row_count", [256, 300, 1000, 20_000])
@pytest.mark.parametrize("suffix_length", [30, 40, 50])
@pytest.mark.parametrize("max_new_tokens", [0, 64])
def test_copies_of_the_prefix_cost_under_a_tenth(row_count, suffix_length, max_new_tokens):
    _, stored_counts, distinct_count = partition_rows(row_count, suffix_length, 300, max_new_tokens=max_new_tokens)
    assert stored_counts.sum() < 1.09 * distinct_count


@pytest.mark.parametrize("row_count", [256, 600, 2000])
def test_generation_parts_are_balanced_for_two_workers(row_count):
    part_sizes, _, _ = partition_rows(row_count, 35, 300, max_new_tokens=64)
    assert len(part_sizes) % 2 == 0
    assert part_sizes.min() >= 110
    assert part_sizes.max() <= 1.25 * part_sizes.min()


def test_ten_thousand_rows_of_four_layers_take_under_100_files(reference_store):
    part_sizes, _, _ = partition_rows(10_000, 25, 0, layers=(0, 10, 20, 29))
    file_keys = snapshot_directory(reference_store.location)
    files_per_part = sum(key.startswith("part-000000/") for key in file_keys)
    other_file_count = sum(not key.startswith("part-") for key in file_keys)
    assert other_file_count + files_per_part * len(part_sizes) < 100


def test_a_small_job_has_several_parts():
    assert len(partition_rows(103, 25, 0)[0]) >= 4


@given(
    row_count=st.integers(1, 5000),
    suffix_length=st.integers(1, 3000),
    prefix_length=st.sampled_from([0, 300, 5000]),
    model=st.sampled_from([SMALL_MODEL, LARGE_MODEL]),
    max_new_tokens=st.sampled_from([0, 16, 2000]),
    tokens=st.sampled_from(["all", "last"]),
)
def test_parts_are_bounded(row_count, suffix_length, prefix_length, model, max_new_tokens, tokens):
    part_sizes, stored_counts, _ = partition_rows(
        row_count, suffix_length, prefix_length, model, max_new_tokens=max_new_tokens, tokens=tokens
    )
    counts_without_two_rows = stored_counts - 2 * (prefix_length + 2 * suffix_length)
    assert part_sizes.min() >= 1
    assert (counts_without_two_rows + (part_sizes - 2) * max_new_tokens).max() <= 1.25 * partitioner.COMPUTED_TOKENS
    states = counts_without_two_rows if tokens == "all" else part_sizes - 2
    assert states.max() * model.layer_count * model.hidden_size * 2 <= 1.25 * partitioner.PART_BYTES[1]


def test_rows_that_share_a_passage_share_a_part_in_any_order(tiny_engine, tmp_path, monkeypatch, computed_parts):
    monkeypatch.setattr(partitioner, "COMPUTED_TOKENS", 2000)
    rng = random.Random(0)
    passages = ["".join(rng.choices("abcdefgh ", k=150)) for _ in range(40)]
    prompts = [f"Read this. {passage} Question {index}?" for passage in passages for index in range(4)]
    rng.shuffle(prompts)
    ps.harvest(prompts, tiny_engine, tmp_path)
    assert len(computed_parts) > 2
    assert sum(len({prompts[row][:160] for row in part}) for part in computed_parts) == len(passages)


def test_plan_is_independent_of_batch_sizes(tiny_engine, tmp_path, monkeypatch):
    prompts = [f"{prefix} {index * 7919 % 1000}" for prefix in ("One start", "One stop") for index in range(200)]
    expected = plan_harvest(prompts, tiny_engine, tmp_path).estimate()
    monkeypatch.setattr("probestore.harvesting.planner.TOKENIZER_BATCH_LIMITS", (7, 60))
    monkeypatch.setattr("probestore.harvesting.prompt_texts.RENDER_BATCH_ROWS", 50)
    store = ps.harvest(prompts, tiny_engine, tmp_path)
    assert store.records["prompt"].to_pylist() == prompts
    assert (store.get_summary()["parts"], store.get_summary()["distinct_tokens"]) == (
        expected.part_count,
        expected.distinct_token_count,
    )
