"""Stores of every generated token."""

import numpy as np
import pytest
import torch

import probestore as ps
from probestore.errors import InvalidInputError
from testing.store_fixtures import shrink_parts
from testing.store_helpers import compute_reference_states, generate_reviews

PROMPTS = generate_reviews(16)
# The stop pattern ends the sampled completions at different lengths.
OPTIONS = {"layers": [2], "max_new_tokens": 6, "checkpoints": "all", "temperature": 5.0, "stop": "[a-f]"}


@pytest.fixture(scope="module")
def store(tiny_engine, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shrink_parts(patch)
        location = tmp_path_factory.mktemp("completions") / "store"
        return ps.harvest(PROMPTS, tiny_engine, location, store_dtype="float32", **OPTIONS)


def test_rows_end_with_their_generated_tokens(store, tiny_engine):
    weights, records = torch.randn(2, store.width, generator=torch.manual_seed(0)), store.records.to_pylist()
    scores, generated_counts = store.score(weights, None, 2, "all"), []
    for row, (record, prompt_ids) in enumerate(zip(records, tiny_engine.prompt_tokenizer.encode(PROMPTS), strict=True)):
        generated_ids = record["completion_ids"][: -1 if record["stop_reason"] == "eos" else None]
        token_ids, prompt_length = store.token_ids(row), len(prompt_ids)
        assert token_ids.tolist() == [*prompt_ids, *generated_ids]
        assert (record["prompt_tokens"], record["own_tokens"]) == (prompt_length, prompt_length - len(store.prefix))
        assert store.lengths([row]) == len(token_ids) == len(store.token_texts(row))
        expected = compute_reference_states(tiny_engine, token_ids)[2]
        pairs = [
            (store.activations(row, 2), expected),
            (store.last(2, [row])[0], expected[prompt_length - 1]),
            (store.at(-1, 2, [row])[0], expected[-1]),
            (store.mean(2, [row])[0], expected[len(store.prefix) :].mean(0)),
            (scores[row], expected @ weights.T),
        ]
        for step, state in enumerate(expected[prompt_length:], 1):
            pairs.append((store.generated(step, 2, [row])[0], state))
        for actual, reference in pairs:
            torch.testing.assert_close(actual, reference, atol=1e-4, rtol=1e-4)
        with pytest.raises(InvalidInputError, match=f"row {row} has no state after {len(generated_ids) + 1} generated"):
            store.generated(len(generated_ids) + 1, 2, [row])
        generated_counts.append(len(generated_ids))
    assert len(set(generated_counts)) > 1
    assert store.get_summary()["prompt_tokens"] == store.lengths().sum() - sum(generated_counts)


def test_no_padding_is_stored(store):
    tokens = torch.cat(list(store.token_batches(2)))
    row_tokens = torch.cat([store.activations(row, 2) for row in range(len(store))])
    assert np.array_equal(np.unique(tokens, axis=0), np.unique(row_tokens, axis=0))


def test_invalid_requests_are_refused(store, tiny_engine, tmp_path):
    with pytest.raises(InvalidInputError, match="from 1, so it cannot be 0"):
        store.generated(0, 2)
    with pytest.raises(InvalidInputError, match=r"generated_positions \('all' then, \(2,\) now\)"):
        ps.harvest(PROMPTS, tiny_engine, store.location, store_dtype="float32", **OPTIONS | {"checkpoints": [2]})
    with pytest.raises(InvalidInputError, match="checkpoints='all' needs tokens='all', not 'last'"):
        ps.harvest(PROMPTS, tiny_engine, tmp_path / "store", tokens="last", **OPTIONS)
    with pytest.raises(InvalidInputError, match=r"checkpoints='all' .* max_new_tokens is 0"):
        ps.harvest(PROMPTS, tiny_engine, tmp_path / "store", checkpoints="all")
    with pytest.raises(InvalidInputError, match=r"exit points, so they must be numbers.* not 'all'"):
        ps.run("cot-sentiment", PROMPTS, tiny_engine, tmp_path / "run", checkpoints="all")
    assert not any(tmp_path.iterdir())
