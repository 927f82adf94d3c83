"""The writer API, without a model."""

import errno
import hashlib
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from probestore.errors import InvalidInputError, ModelMismatchError, ProbestoreError, TransientStorageError
from probestore.kernels.quantization import HookPointStates
from probestore.models.description import ModelDescription
from probestore.store.append import RowGroupPlan
from probestore.store.format import HarvestSettings, PartText, SamplingSettings
from probestore.store.parts import PartData, TokenIndex
from probestore.store.storage import LocalStorage
from probestore.store.writer import StoreWriter

MODEL = ModelDescription("tiny", None, "weights-hash", "tokenizer-hash", layer_count=1, hidden_size=2)
GREEDY_SETTINGS = HarvestSettings("weights-hash", "tokenizer-hash", (0,), "last", "float32", "float32", 4, None)
SAMPLING_SETTINGS = replace(GREEDY_SETTINGS, sampling=SamplingSettings(temperature=1, top_k=5, seed=3))


def create_writer(location, settings=GREEDY_SETTINGS):
    writer = StoreWriter(location)
    assert writer.create(settings, MODEL, [])
    return writer


def append_row_group(writer, prompt_hashes):
    """Plan one part that holds the rows in reverse order, and return it."""
    prompt_hashes, inputs = np.array(prompt_hashes), pa.table({"label": prompt_hashes})
    plan = RowGroupPlan.build(prompt_hashes, inputs, [np.arange(len(inputs))[::-1]], [len(inputs)])
    (pending_part,) = writer.add_row_group(plan)
    return pending_part


def build_part_data(row_indices):
    """Each row has one token, whose activation is filled with the row's entry in `row_indices`."""
    count = len(row_indices)
    spans = np.column_stack([np.arange(count), np.ones(count)])
    index = TokenIndex(np.arange(count), np.zeros(count), np.arange(count + 1), spans)
    activations = torch.tensor(row_indices.tolist(), dtype=torch.float32)[None, :, None].repeat(1, 1, 2)
    return PartData(index, PartText(["prompt"] * count, {}), {"residual": HookPointStates(None, activations)})


def test_pending_parts_map_input_rows_to_store_rows(tmp_path):
    writer = create_writer(tmp_path)
    pending_parts = [append_row_group(writer, [10, 11, 12]), append_row_group(writer, [20, 21])]
    assert pending_parts[1].input_row_indices.tolist() == [1, 0]
    assert pending_parts[1].store_row_indices.tolist() == [4, 3]
    part_writer = writer.create_part_writer()
    for part in pending_parts:
        assert not part_writer.is_committed(part.spec)
        part_writer.commit_part(part.spec, build_part_data(part.store_row_indices))
    store = writer.finish()
    assert store.last(0)[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert store.inputs["label"].to_pylist() == [10, 11, 12, 20, 21]
    assert store.model == MODEL


def test_greedy_fingerprint_has_only_the_keys_of_format_1():
    document = {"weights": "weights-hash", "tokenizer": "tokenizer-hash", "layers": [0], "tokens": "last"}
    document |= {"compute_dtype": "float32", "store_dtype": "float32", "max_new_tokens": 4, "stop": None}
    document |= {"tap": "residual", "generated_positions": []}
    assert GREEDY_SETTINGS.fingerprint == hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def test_sampling_settings_are_stored_and_fingerprinted(tmp_path):
    assert create_writer(tmp_path, SAMPLING_SETTINGS).metadata.settings == SAMPLING_SETTINGS
    fingerprints = [
        replace(SAMPLING_SETTINGS, sampling=replace(SAMPLING_SETTINGS.sampling, **changes)).fingerprint
        for changes in ({"temperature": 1.0}, {"seed": 4})
    ]
    assert SAMPLING_SETTINGS.fingerprint == fingerprints[0] != fingerprints[1] != GREEDY_SETTINGS.fingerprint


@pytest.mark.parametrize(
    ("changes", "error_type", "message"),
    [
        ({"sampling": None}, InvalidInputError, r"differs: sampling \(.*'top_k': 5.* then, 'greedy' now\)$"),
        ({"sampling": SamplingSettings(top_k=5, seed=4)}, InvalidInputError, r"differs: seed \(3 then, 4 now\)$"),
        ({"weights_hash": "other"}, ModelMismatchError, "differs: the model's weights$"),
    ],
)
def test_different_settings_are_named(tmp_path, changes, error_type, message):
    with pytest.raises(error_type, match=message):
        create_writer(tmp_path, SAMPLING_SETTINGS).validate_settings(replace(SAMPLING_SETTINGS, **changes))


@pytest.mark.parametrize(
    ("error_number", "error_type"),
    [(errno.ESTALE, TransientStorageError), (errno.EACCES, InvalidInputError), (errno.ENOSPC, ProbestoreError)],
)
def test_write_errors_have_a_type_for_their_errno(tmp_path, monkeypatch, error_number, error_type):
    def raise_os_error(*arguments):
        raise OSError(error_number, "injected")

    writer = create_writer(tmp_path)
    part = append_row_group(writer, [1])
    monkeypatch.setattr(LocalStorage, "write", raise_os_error)
    with pytest.raises(ProbestoreError, match=r"cannot write part-000000 .*injected") as raised:
        writer.create_part_writer().commit_part(part.spec, build_part_data(part.store_row_indices))
    assert raised.type is error_type
