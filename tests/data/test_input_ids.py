import numpy as np
import pytest
import torch
import zarr

import probestore as ps
from probestore.data import read_rows
from probestore.data.prompts import get_raw_prompts
from probestore.errors import InvalidInputError, ProbestoreError
from probestore.prompt_types import TokenPrompt
from probestore.store.append import hash_prompt
from probestore.store.integrity import repair_store, verify_store
from probestore.store.storage import LocalStorage
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

CHAT = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 9, 2]},
        {"Input IDs": "[5, 9, 2]"},
        {"input_ids": np.array([5, 9, 2], np.uint16)},
        {"input_ids": torch.tensor([5, 9, 2])},
        {"input_ids": [0, 5, 9, 2, 0], "attention_mask": [0, 1, 1, 1, 0]},
        {"input_ids": [5, 9, 2], "text": None},
        {"text": [5, 9, 2]},
    ],
)
def test_row_gives_token_prompt(row):
    (prompt,) = get_raw_prompts(read_rows([row]))
    assert isinstance(prompt, TokenPrompt) and prompt == [5, 9, 2]


def test_text_and_chats_have_priority_over_input_ids():
    rows = [{"text": "a", "input_ids": "unused"}, {"messages": CHAT, "input_ids": [1]}, {"input_ids": [7]}]
    assert get_raw_prompts(read_rows(rows)) == ["a", CHAT, [7]]
    assert get_raw_prompts(read_rows([{"messages": CHAT, "text": None, "input_ids": None}])) == [CHAT]


@pytest.mark.parametrize("cell", [[5, 9], "[5, 9]"])
def test_alias_selects_input_ids(cell):
    rows = read_rows([{"text": "a", "prompt": "b", "input_ids": cell}], columns=["text=input_ids"])
    assert get_raw_prompts(rows) == [[5, 9]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": []}, "nothing in 'input_ids'"),
        ({"input_ids": [1, 2.5]}, "not a list of integers"),
        ({"input_ids": [1, True]}, "not a list of integers"),
        ({"input_ids": [[1, 2]]}, "not a list of integers"),
        ({"input_ids": "1 2"}, "not a list of integers"),
        ({"input_ids": [1, -100]}, "-100 in 'input_ids'"),
        ({"input_ids": [2**32 + 5]}, "not a token id"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "each of its 2 token ids"),
    ],
)
def test_invalid_input_ids_error_names_row(row, message):
    with pytest.raises(InvalidInputError, match=f"row 11 .*{message}"):
        get_raw_prompts(read_rows([{"input_ids": [1]}, row]), first_row=10)


def test_hash_depends_on_ids_and_not_on_text():
    hashes = [hash_prompt("a", False, (), token_ids) for token_ids in (None, np.array([1]), np.array([1, 2]))]
    assert len(set(hashes)) == 3
    assert hash_prompt("b", False, (), np.array([1], np.int32)) == hashes[1]


def test_harvest_uses_ids_unchanged(tmp_path):
    model, tokenizer = build_tiny_model(), build_tiny_tokenizer()

    def harvest(rows, name="acts.zarr"):
        return ps.harvest(rows, model, tmp_path / name, tokenizer=tokenizer, store_dtype="float32")

    store = harvest([{"input_ids": [5, 9, 2]}, {"text": "good"}])
    assert store.token_ids(row=0).tolist() == [5, 9, 2]
    with torch.no_grad():
        expected = model(torch.tensor([[5, 9, 2]]), output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(store.activations(row=0, layer=0), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ProbestoreError, match="row 0"):
        harvest([{"input_ids": [5, 9, 3]}, {"text": "good"}])
    with pytest.raises(InvalidInputError, match=r"row 1 .*vocab_size"):
        harvest([{"input_ids": [5]}, {"input_ids": [10**6]}], "invalid.zarr")


def test_command_takes_several_paths_and_its_store_can_be_repaired(cli, tiny_model_directory, tmp_path):
    for name, token_id in [("b.jsonl", 7), ("a-1.jsonl", 8), ("a-2.jsonl", 9)]:
        (tmp_path / name).write_text(f'{{"input_ids": [5, {token_id}]}}')
    out = tmp_path / "acts.zarr"
    paths = f"file://{tmp_path}/b.jsonl", tmp_path / "a-*.jsonl"
    assert cli("harvest", *paths, "--model", tiny_model_directory, "--out", out, "--workers", 1)[0] == 0
    zarr.open_group(out / "part-000000", mode="r+").attrs.put({})
    assert repair_store(LocalStorage(out), verify_store(LocalStorage(out))) == ({"part-000000"}, set())
    assert [ps.open(out).token_ids(row=row).tolist() for row in range(3)] == [[5, 7], [5, 8], [5, 9]]
