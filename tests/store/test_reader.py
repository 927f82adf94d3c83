import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import probestore as ps
from probestore.cluster import open_cluster
from probestore.errors import InvalidInputError
from probestore.store.storage import LocalStorage
from testing.store_helpers import STATIC_PREFIX, compute_reference_states, generate_reviews, is_bitwise_equal

PROMPTS = generate_reviews(60)


@pytest.mark.parametrize("compress", [False, True])
def test_every_row_equals_a_plain_forward_pass(tiny_engine, tmp_path, small_parts, compress):
    prompts = [*generate_reviews(30), generate_reviews(30)[4], generate_reviews(30)[4][:-3], "x"]
    store = ps.harvest(prompts, tiny_engine, tmp_path / "s", store_dtype="float32", compress=compress)
    assert store.get_summary()["parts"] > 1
    last = store.last([0, 1, 2])
    for row, prompt in enumerate(prompts):
        ids = torch.tensor(tiny_engine.prompt_tokenizer.tokenizer(prompt)["input_ids"])
        states = compute_reference_states(tiny_engine, ids)
        assert torch.equal(store.token_ids(row), ids)
        torch.testing.assert_close(
            store.activations(row, [0, 1, -1]), states, rtol=1e-4, atol=1e-4 * states.abs().max()
        )
        assert torch.equal(last[:, row], store.activations(row, [0, 1, 2])[:, -1])
    assert store.records["prompt"].to_pylist() == store.inputs["text"].to_pylist() == prompts


def test_suffix_tokens_follow_shared_prefix(reference_store):
    # The opening's last space merges with some rows' first word.
    assert "".join(reference_store.token_texts(0)[: len(reference_store.prefix)]) == "<s>" + STATIC_PREFIX[:-1]
    all_activations, own = reference_store.activations(7, 1), reference_store.activations(7, 1, own=True)
    assert is_bitwise_equal(own, all_activations[len(reference_store.prefix) :])
    assert reference_store.lengths([7]).tolist() == [len(all_activations)]
    assert reference_store.lengths(own=True)[7] == reference_store.records["own_tokens"][7].as_py() == len(own)
    assert torch.equal(reference_store.mean(1)[7], own.float().mean(0))
    assert torch.equal(reference_store.mean(1, [7], own=False)[0], all_activations.float().mean(0))


@pytest.mark.parametrize(("position", "own"), [(0, False), (5, False), (2, True), (-1, False), (-3, True)])
def test_at_reads_any_position(reference_store, position, own):
    expected = torch.stack([reference_store.activations(row, 2, own)[position] for row in range(60)])
    assert is_bitwise_equal(reference_store.at(position, 2, own=own), expected)


def test_out_of_range_position_is_rejected(reference_store):
    lengths = reference_store.lengths(own=True)
    shortest_row = int(lengths.argmin())
    for position in (lengths.min(), -lengths.min() - 1):
        with pytest.raises(InvalidInputError, match=f"row {shortest_row} has no position {position}"):
            reference_store.at(position, 0, [int(lengths.argmax()), shortest_row], own=True)


@pytest.mark.parametrize(
    "rows", [slice(5, 50, 7), [59, 0, 0, -2], np.arange(60) % 3 == 0, torch.tensor([3, 1]), range(4), []]
)
def test_every_row_selector_type(reference_store, rows):
    assert is_bitwise_equal(
        reference_store.last(1, rows), reference_store.last(1)[list(rows) if isinstance(rows, range) else rows]
    )


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda store: store.last(3), "no layer 3"),
        (lambda store: store.last("embed"), "layer embed is not stored"),
        (lambda store: store.last(0, [60]), "no row 60"),
        (lambda store: store.activations(-61, 0), "no row -61"),
        (lambda store: store.last(0, [0.5]), "rows must be"),
        (lambda store: store.last(0, [True, False]), "mask of 60"),
        (lambda store: store.score(np.ones((1, 31)), np.ones(1), 0), "weights"),
        (lambda store: store.token_batches(0, batch_size=0), "batch_size"),
    ],
)
def test_invalid_arguments_are_named(reference_store, read, message):
    with pytest.raises(ps.ProbestoreError, match=message):
        read(reference_store)


def test_store_with_last_tokens_and_selected_layers(tiny_engine, reference_store, tmp_path, small_parts):
    store = ps.harvest(PROMPTS, tiny_engine, tmp_path / "s", tokens="last", layers=["embed", -1])
    assert store.layers == ("embed", 2)
    torch.testing.assert_close(store.last(-1), reference_store.last(2))
    assert torch.equal(store.token_ids(3), reference_store.token_ids(3))
    with pytest.raises(ps.ProbestoreError, match="only last tokens"):
        store.activations(0, 2)


def test_only_requested_layer_and_tokens_are_read(reference_store, monkeypatch):
    read, read_into = [], LocalStorage.read_into

    def record_and_read(storage, key, offset, buffers):
        read.append((key, sum(map(len, buffers))))
        return read_into(storage, key, offset, buffers)

    reference_store.last(0)
    monkeypatch.setattr(LocalStorage, "read_into", record_and_read)
    last = reference_store.last(1)
    assert all("-last/" in key for key, _ in read)
    assert sum(size for _, size in read) < 1.2 * last.nbytes
    read.clear()
    layer = torch.cat(list(reference_store.token_batches(1)))
    assert sum(size for _, size in read) < 1.2 * layer.nbytes


def test_scores_match_kernel_on_stored_activations(reference_store):
    weights, bias = torch.randn(3, 32, generator=torch.manual_seed(0), requires_grad=True), torch.arange(3.0)
    expected = ps.kernels.score(reference_store.last(1), weights.detach(), bias)
    assert torch.equal(reference_store.score(weights, bias, 1), expected)
    assert torch.equal(reference_store.score(weights, bias, 1, rows=[9, 2]), expected[[9, 2]])
    with open_cluster(1) as cluster:
        token_scores = pickle.loads(pickle.dumps(reference_store)).score(
            weights, bias, 1, tokens="all", cluster=cluster
        )
    assert token_scores.distinct.shape == (reference_store.get_summary()["distinct_tokens"], 3)
    assert len(token_scores) == 60
    for row, scores in enumerate(token_scores):
        assert torch.equal(scores, ps.kernels.score(reference_store.activations(row, 1), weights.detach(), bias))


def sort_token_bits(tokens):
    return sorted(map(tuple, tokens.view(torch.int16).tolist()))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(("shuffle", "size"), [(True, 50), (True, 700), (False, 50), (False, 700)])
def test_batches_yield_each_stored_token_once(reference_store, workers, shuffle, size):
    ordered_tokens = torch.cat(list(reference_store.token_batches(2, 50, shuffle=False)))
    assert len(ordered_tokens) == reference_store.get_summary()["distinct_tokens"]
    dataset = reference_store.token_batches(2, size, shuffle, seed=1, buffer_bytes=300 * 64)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    assert sum(len(batch) != size for batch in batches) <= max(1, workers)
    assert sort_token_bits(torch.cat(batches)) == sort_token_bits(ordered_tokens)


def test_shuffled_batch_samples_whole_store(reference_store):
    ordered_tokens = torch.cat(list(reference_store.token_batches(2, shuffle=False)))

    def read_first_batch(seed):
        return next(iter(reference_store.token_batches(2, 100, seed=seed, buffer_bytes=400 * 64)))

    storage_indices = (read_first_batch(0)[:, None] == ordered_tokens).all(-1).int().argmax(1)
    assert storage_indices.max() - storage_indices.min() > len(ordered_tokens) / 2
    assert (storage_indices.diff() == 1).sum() < 10
    assert torch.equal(read_first_batch(0), read_first_batch(0))
    assert not torch.equal(read_first_batch(0), read_first_batch(1))


def test_repr_describes_contents(reference_store):
    assert "60 rows, 3 layers of width 32, all tokens, bfloat16" in repr(reference_store)


def test_documented_examples_run(tiny_model_directory, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "store.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model_directory), namespace)
    assert namespace["batch"].shape == (namespace["store"].get_summary()["distinct_tokens"], 32)
