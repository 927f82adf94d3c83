"""Roles and offsets, from harvest to reader."""

from pathlib import Path

import numpy as np
import pytest
import torch

import probestore as ps
from probestore.engine import Engine
from probestore.store import integrity
from probestore.store.storage import open_storage
from testing.store_helpers import generate_reviews
from testing.tiny_models import save_tiny_model

ROLES = ("system", "user", "assistant", "tool")
CONTENTS = [("Brief.", text, "Yes, 東京", "</s>1") for text in generate_reviews(8)]


@pytest.fixture(scope="module")
def chat_store(tiny_engine, tmp_path_factory):
    chats = [[{"role": role, "content": text} for role, text in zip(ROLES, row, strict=True)] for row in CONTENTS]
    rows = [{"messages": chat} for chat in chats]
    return ps.harvest(rows, tiny_engine, tmp_path_factory.mktemp("chats") / "s", max_new_tokens=3, checkpoints="all")


def test_roles_select_each_message(chat_store):
    for row, (contents, record) in enumerate(zip(CONTENTS, chat_store.records.to_pylist(), strict=True)):
        roles, offsets = np.array(chat_store.token_roles(row)), chat_store.token_offsets(row)
        for role, content in zip(ROLES, contents, strict=True):
            assert record["prompt"][offsets[roles == role].min() : offsets[roles == role].max()] == content
            expected = chat_store.activations(row, [0, 2])[:, roles == role]
            assert torch.equal(chat_store.activations(row, [0, 2], role=role), expected)
            torch.testing.assert_close(chat_store.mean(2, [row], role=role)[0], expected[1].float().mean(0))
        assert np.flatnonzero(roles == "completion").tolist() == list(range(record["prompt_tokens"], len(roles)))
        assert (offsets[roles == "completion"] == len(record["prompt"])).all()
    assert chat_store.activations(0, 1, role="completion").shape == (3, 32)
    assert chat_store.activations(0, 1, own=True, role="system").shape == (0, 32)
    assert chat_store.token_roles(0, own=True) == chat_store.token_roles(0)[len(chat_store.prefix) :]


def test_plain_text_has_no_role(reference_store):
    assert set(reference_store.token_roles(3)) == {None}
    with pytest.raises(ps.InvalidInputError, match="row 3 has no token with role 'user'"):
        reference_store.mean(1, [3], role="user")
    with pytest.raises(ps.InvalidInputError, match="role must be one of"):
        reference_store.activations(3, 1, role="human")


def test_shared_tokens_keep_each_rows_offsets(tmp_path):
    engine = Engine(save_tiny_model(tmp_path / "model", max_position_embeddings=8), "float32", "cpu")
    store = ps.harvest(["abcdefg", "xxxabcdefh", "é" * 9 + "abcdefg"], engine, tmp_path / "store", truncate=True)
    assert store.get_summary()["distinct_tokens"] <= 10
    for copied in (store, ps.copy(store, tmp_path / "copy")):
        for row, first_start in enumerate([0, 3, 9]):
            expected = [[0, 0], *([start, start + 1] for start in range(first_start, first_start + 7))]
            assert copied.token_offsets(row).tolist() == expected


def test_windows_have_offsets_in_their_own_text(tiny_engine, tmp_path):
    store = ps.harvest(["a tide that turns twice"], tiny_engine, tmp_path / "store", window=8)
    for row, prompt in enumerate(store.records["prompt"].to_pylist()):
        assert [prompt[start:end] for start, end in store.token_offsets(row)] == ["", *store.token_texts(row)[1:]]


def test_repair_keeps_annotations(store_copy, reference_store):
    (store_copy / "part-000000" / "zarr.json").write_text("{}")
    storage = open_storage(store_copy)
    integrity.repair_store(storage, list(integrity.verify_store(storage)))
    repaired = ps.open(store_copy)
    assert all(np.array_equal(repaired.token_offsets(row), reference_store.token_offsets(row)) for row in range(60))


def test_format_1_store_has_clear_error():
    store = ps.open(Path(__file__).parent / "fixtures" / "v1.zarr")
    for read in (store.token_roles, store.token_offsets, lambda row: store.mean(store.layers[0], role="user")):
        with pytest.raises(ps.InvalidInputError, match="no token roles or offsets, because it was written in store"):
            read(0)
