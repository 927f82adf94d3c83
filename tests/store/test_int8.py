"""Stores of one byte a value."""

from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import probestore as ps
from probestore.errors import InvalidInputError
from probestore.store import states
from testing.store_fixtures import shrink_parts
from testing.store_helpers import generate_reviews, is_bitwise_equal

PROMPTS = generate_reviews(40)
OPTIONS = {"layers": "1-2", "hook_points": "residual,mlp_hidden", "max_new_tokens": 3, "checkpoints": [1]}


@pytest.fixture(scope="module")
def stores(tiny_engine, tmp_path_factory):
    """The same harvest in int8 and in bfloat16."""
    with pytest.MonkeyPatch.context() as patch:
        shrink_parts(patch)
        return [
            ps.harvest(PROMPTS, tiny_engine, tmp_path_factory.mktemp(dtype) / "store", store_dtype=dtype, **OPTIONS)
            for dtype in ("int8", "bfloat16")
        ]


def compute_relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def sort_rows(tokens):
    bits = tokens.view(torch.int16).numpy()
    return bits[np.lexsort(bits.T)]


@pytest.mark.parametrize("hook_point", ["residual", "mlp_hidden"])
def test_readers_return_floats_near_the_unquantized_ones(stores, hook_point):
    for read_states in [
        lambda store: store.activations(5, [2, 1], hook_point=hook_point),
        lambda store: store.at(1, 2, own=True, hook_point=hook_point),
        lambda store: store.mean(2, [9, 0, 31], hook_point=hook_point),
        lambda store: store.mean(1, own=False, hook_point=hook_point),
        lambda store: torch.cat(list(store.token_batches(2, 50, shuffle=False, hook_point=hook_point))),
    ]:
        actual, expected = map(read_states, stores)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert 0 < compute_relative_error(actual, expected) < 0.015


def test_last_tokens_and_numbered_checkpoints_are_not_quantized(stores):
    rows = np.array([len(ids) > 1 for ids in stores[0].records["completion_ids"].to_pylist()])
    assert is_bitwise_equal(*(store.last([1, 2]) for store in stores))
    assert is_bitwise_equal(*(store.generated(1, 2, rows, hook_point="mlp_hidden") for store in stores))


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 20])
def test_shuffling_gives_each_token_its_own_statistics(stores, buffer_bytes):
    shuffled = torch.cat(list(stores[0].token_batches(2, 37, buffer_bytes=buffer_bytes)))
    ordered = torch.cat(list(stores[0].token_batches(2, 37, shuffle=False)))
    assert not torch.equal(shuffled, ordered)
    assert np.array_equal(sort_rows(shuffled), sort_rows(ordered))


@pytest.mark.parametrize("probe_count", [1, 40])
def test_scores_follow_from_the_files_without_dequantizing(stores, monkeypatch, probe_count):
    store, parts = stores[0], []
    for directory in sorted(Path(store.location).glob("part-*")):
        values, token_scales, statistics = (
            zarr.open_array(next(directory.glob(f"{'?' * 16}-{name}")))[1]
            for name in ("activations", "token_scales", "channel_statistics")
        )
        assert values.dtype == np.int8
        parts.append(values * token_scales.astype(np.float64) * statistics[1] + statistics[0])
    assert len(parts) > 1
    rng = np.random.default_rng(0)
    weights, bias = rng.normal(size=(probe_count, store.width)), rng.normal(size=probe_count)
    monkeypatch.delattr(states, "dequantize_rows")
    scores = store.score(weights, bias, 2, "all")
    np.testing.assert_allclose(scores.distinct, np.concatenate(parts) @ weights.T + bias, atol=1e-4, rtol=1e-4)
    quantiles, top_tokens = store.scan_scores(weights, bias, layer=2, quantiles=[0.5, 1], k=1)
    assert np.array_equal(quantiles, np.quantile(torch.cat(list(scores)), [0.5, 1], axis=0, method="inverted_cdf"))
    assert top_tokens["score"].to_pylist() == quantiles[1].tolist()
    assert store.mean(2).isfinite().all()


def test_last_tokens_alone_are_refused(tiny_engine, tmp_path):
    with pytest.raises(InvalidInputError, match="store_dtype='int8' needs tokens='all', not 'last'"):
        ps.harvest(PROMPTS, tiny_engine, tmp_path / "store", store_dtype="int8", tokens="last")
    with pytest.raises(InvalidInputError, match="compute_dtype must be one of"):
        ps.harvest(PROMPTS, tiny_engine, tmp_path / "store", compute_dtype="int8")
