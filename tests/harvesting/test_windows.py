import json
import random
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch

import probestore as ps
from probestore.data import row_groups
from probestore.data.cells import iterate_records
from probestore.harvesting.windows import WindowCutter
from probestore.prompt_types import TokenizedPrompt
from probestore.store.integrity import repair_store, verify_store
from probestore.store.storage import LocalStorage
from probestore.sweeps import SweepDataset
from testing.store_helpers import compute_reference_states, read_shards

RNG = random.Random(0)
DOCUMENTS = ["".join(RNG.choices("abc def\n", k=length)) + "." for length in (0, 14, 15, 29, 700, 3, 90)]


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch, small_parts):
    monkeypatch.setattr(row_groups, "MAX_GROUP_ROWS", 3)


@pytest.mark.parametrize("is_pretokenized", [False, True])
def test_windows_reassemble_to_their_documents(tiny_engine, tmp_path, is_pretokenized):
    tokenizer = tiny_engine.prompt_tokenizer
    expected_ids = [ids[1:].tolist() for ids in tokenizer.tokenize(DOCUMENTS)]
    rows = [{"input_ids": ids} for ids in expected_ids] if is_pretokenized else DOCUMENTS
    store = ps.harvest(rows, tiny_engine, tmp_path, window=16, store_dtype="float32")
    all_ids, texts = [[] for _ in DOCUMENTS], [""] * len(DOCUMENTS)
    for row, record in enumerate(store.records.to_pylist()):
        bos_id, *ids = store.token_ids(row).tolist()
        assert (bos_id, record["window_start"]) == (
            tokenizer.tokenizer.bos_token_id,
            len(all_ids[record["document_index"]]),
        )
        all_ids[record["document_index"]] += ids
        texts[record["document_index"]] += record["prompt"]
    assert (all_ids, texts) == (expected_ids, DOCUMENTS)
    assert (len(store), store.lengths().max(), store.prefix.tolist()) == (61, 16, [bos_id])
    expected_states = compute_reference_states(tiny_engine, store.token_ids(20))[1]
    torch.testing.assert_close(store.activations(20, 1), expected_states, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("special_ids", "document", "expected"),
    [
        (([], []), [5, 6, 7, 8, 9], [[5, 6, 7, 8], [9]]),
        (([1], []), [1], [[1]]),
        (([1], []), [5, 6, 7, 1, 9], [[1, 5, 6, 7], [1, 1, 9]]),
        (([1], [2]), [1, 5, 6, 7, 2], [[1, 5, 6, 2], [1, 7, 2]]),
    ],
)
def test_special_ids_surround_each_window(special_ids, document, expected):
    cutter = WindowCutter(4, *(np.array(ids, np.int32) for ids in special_ids))
    offsets = np.arange(len(document), dtype=np.int32)[:, None] + [0, 1]
    tokens = TokenizedPrompt(np.array(document, np.int32), offsets, np.zeros(len(document), np.uint8))
    assert [window.ids.tolist() for *_, window in cutter.cut_document("x" * len(document), tokens)] == expected


def test_character_split_between_windows_is_in_both(tiny_engine, tmp_path):
    store = ps.harvest(["ab日c"], tiny_engine, tmp_path, window=4)
    assert store.records["prompt"].to_pylist() == ["ab日", "日c"]


def test_inputs_have_a_row_for_each_window_and_one_copy_of_each_document(tiny_engine, tmp_path):
    rows = [
        {"text": text, "label": index, "tags": ["a"] * index, "mixed": [1, "x", {"k": 1}][index % 3]}
        | ({"rare": "yes"} if index == 4 else {})
        for index, text in enumerate(DOCUMENTS)
    ]
    store = ps.harvest(rows, tiny_engine, tmp_path, window=16, tokens="last")
    assert list(iterate_records(store.inputs)) == [rows[index] for index in store.records["document_index"].to_pylist()]
    assert store.inputs["text"].nbytes < 2 * sum(map(len, DOCUMENTS))


def test_windows_resume_grow_and_repair(tiny_engine, tmp_path):
    path, options = tmp_path / "rows.jsonl", {"window": 16, "out": tmp_path / "store"}
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    expected_shards = read_shards(ps.harvest(path, tiny_engine, limit=6, **options))
    shutil.rmtree(tmp_path / "store/part-000002")
    (tmp_path / "store/part-000003/zarr.json").write_text("{}")
    storage = LocalStorage(tmp_path / "store")
    assert repair_store(storage, verify_store(storage)) == ({"part-000003"}, set())
    assert expected_shards.items() < read_shards(ps.harvest(path, tiny_engine, **options)).items()
    store = ps.harvest(["One more document, of two windows"[:20]], tiny_engine, append=True, **options)
    assert store.records["document_index"].to_pylist()[-3:] == [6, 7, 7]
    with pytest.raises(ps.InvalidInputError, match=r"prompt of row 4 \(counted"):
        ps.harvest([*DOCUMENTS[:4], DOCUMENTS[4] + "!"], tiny_engine, **options)
    with pytest.raises(ps.InvalidInputError, match=r"window \(16 then, None now\)"):
        ps.harvest(path, tiny_engine, tmp_path / "store")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 10**6}, "window=1000000 exceeds the model's context length"),
        ({"window": 1}, "window=1 leaves no token"),
        ({"window": 0}, "window must be a positive integer, not 0"),
        ({"window": 4, "prompts": [{"input_ids": [5] * 9 + [10**6]}]}, "token that the model lacks in row 0"),
    ],
)
def test_invalid_window_is_refused(tiny_engine, tmp_path, options, message):
    with pytest.raises(ps.InvalidInputError, match=message):
        ps.harvest(**{"prompts": DOCUMENTS, "model": tiny_engine, "out": tmp_path} | options)
    assert not any(tmp_path.iterdir())


def test_offsets_and_roles_refer_to_the_window(tiny_engine, tmp_path):
    store = ps.harvest([[{"role": "user", "content": "0123456789" * 3}]], tiny_engine, tmp_path, window=16)
    prompts = store.records["prompt"].to_pylist()
    assert "".join(prompts) == f"<s>[user] {'0123456789' * 3}\n[assistant]"
    for row, prompt in enumerate(prompts):
        texts = [prompt[start:stop] for start, stop in store.token_offsets(row)]
        assert texts == ["" if row else "<s>", *store.token_texts(row)[1:]]
    assert [len(store.activations(row, 0, role="user")) for row in range(3)] == [8, 15, 7]


def test_sweep_keeps_a_document_in_one_split(tiny_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "MAX_GROUP_ROWS", 100)
    rng = random.Random(0)
    rows = [{"text": "".join(rng.choices("abcdefgh", k=30)), "label": index % 2} for index in range(60)]
    store = ps.harvest(rows, tiny_engine, tmp_path / "store", window=11, layers=0, tokens="last")
    with patch.object(SweepDataset, "from_activations", wraps=SweepDataset.from_activations) as spy:
        ps.sweep(store.location, labels="label", over="layer", seeds=1, workers=1, out=tmp_path / "sweep")
    splits = spy.call_args.args[2].names.reshape(60, 3)
    assert (splits == splits[:, :1]).all()
    assert len(set(splits[:, 0])) > 1
