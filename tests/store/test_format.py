import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

import probestore as ps
from probestore.kernels.quantization import HookPointStates
from probestore.store import arrays
from probestore.store.format import PartSpec, PartText, SamplingSettings
from probestore.store.integrity import verify_store
from probestore.store.parts import PartData, TokenIndex, as_tensor, commit_part
from probestore.store.storage import LocalStorage
from testing.store_helpers import generate_reviews, is_bitwise_equal

FORMAT_DOCUMENT = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"


def load_documented_reader():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", FORMAT_DOCUMENT, re.DOTALL)[1], namespace)
    return namespace["read_row"]


def parse_documented_keys(heading, table="Attribute"):
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", FORMAT_DOCUMENT, re.DOTALL | re.MULTILINE)[1]
    rows = re.search(rf"^\| {table} \|.*\n((?:\|.*\n)+)", section, re.MULTILINE)[1]
    return set(re.findall(r"^\| `(\w+)`", rows, re.MULTILINE))


@pytest.mark.parametrize(("dtype", "compress"), [("bfloat16", False), ("float16", True), ("float32", False)])
def test_documented_zarr_reader_reads_any_row(tiny_engine, tmp_path, small_parts, dtype, compress):
    prompts, options = generate_reviews(30), {"layers": [0, 2], "store_dtype": dtype, "compress": compress}
    ps.harvest(prompts[:10], tiny_engine, tmp_path, **options)
    store = ps.harvest(prompts, tiny_engine, tmp_path, **options)
    for row in (0, 9, 10, 29):
        prompt, ids, states = load_documented_reader()(tmp_path, row, layer=2)
        assert (prompt, ids.tolist()) == (prompts[row], store.token_ids(row).tolist())
        assert np.array_equal(states, store.activations(row, 2).float().numpy())


def test_documented_zarr_reader_reads_int8_and_generated_tokens(tiny_engine, tmp_path):
    store = ps.harvest(
        generate_reviews(5), tiny_engine, tmp_path, store_dtype="int8", max_new_tokens=3, checkpoints="all"
    )
    _, ids, states = load_documented_reader()(tmp_path, 4, layer=2)
    assert ids.tolist() == store.token_ids(4).tolist()
    np.testing.assert_allclose(store.activations(4, 2).float(), states, rtol=2**-8, atol=1e-7)


def test_documented_keys_equal_written_keys(tiny_engine, tmp_path):
    for rows in (generate_reviews(6), {"text": generate_reviews(6), "label": range(6)}):
        ps.harvest(rows, tiny_engine, tmp_path, max_new_tokens=2, checkpoints=[1])
    root = zarr.open_group(tmp_path, mode="r")
    assert set(root.attrs) == parse_documented_keys("Header")
    assert set(root.attrs["settings"]) == parse_documented_keys("Settings")
    assert set(SamplingSettings().to_json()) == parse_documented_keys("Sampling")
    for kind in ("Batch", "Columns", "Part"):
        manifest = root[f"{kind.lower()}-000000"].attrs
        assert set(manifest) == parse_documented_keys(kind) | parse_documented_keys("Every record")
        assert set(manifest["arrays"]) == parse_documented_keys(kind, "Array")
        assert all(set(array) == parse_documented_keys("Every array") for array in manifest["arrays"].values())
    with warnings.catch_warnings(action="error"):  # Zarr warns of any file that is not part of a hierarchy
        assert len(root.members(max_depth=None)) > 10


@given(
    shape=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    dtype=st.sampled_from(["uint8", "uint16", "float32", "int64"]),
    chunk_bytes=st.sampled_from([700, 4096, 1 << 19]),
    is_compressed=st.booleans(),
    is_all_zero=st.booleans(),
)
def test_layer_reader_matches_zarr(tmp_path_factory, shape, dtype, chunk_bytes, is_compressed, is_all_zero):
    rng, storage = np.random.default_rng(0), LocalStorage(tmp_path_factory.mktemp("array"))
    shape[0] = min(shape[0], 3) if len(shape) == 3 else shape[0]
    values = (rng.integers(0, 200, shape) * (not is_all_zero)).astype(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "CHUNK_BYTES", chunk_bytes)
        array = arrays.write_array(storage, "a", values, is_compressed, {})
    assert np.array_equal(zarr.open_array(f"{storage.location}/a")[:], values)
    arrays.verify_chunks(storage, array)
    assert not arrays.find_restorable_faults(storage, array)
    layer_index, expected = (len(values) - 1, values[-1]) if len(shape) == 3 else (0, values)
    reader, rows = arrays.LayerReader(storage, array, layer_index), rng.integers(0, len(expected), 5)
    assert np.array_equal(reader.read_all(), expected)
    assert np.array_equal(np.concatenate([block.copy() for _, block in reader.iterate_blocks()]), expected)
    assert np.array_equal(reader.read_rows(rows), expected[rows])


def test_bfloat16_keeps_its_range_and_its_negative_zero(tmp_path):
    states = torch.tensor([[[1e5, 1e-20, -0.0, 3e38]]], dtype=torch.bfloat16)
    index = TokenIndex(np.array([7]), np.array([0]), np.array([0, 1]), np.array([[0, 1]]))
    manifest = commit_part(
        LocalStorage(tmp_path),
        PartSpec(0, 1, 1, ""),
        PartData(index, PartText(["a"], {}), {"residual": HookPointStates(None, states)}),
        compress=False,
    )
    assert is_bitwise_equal(as_tensor(manifest.open_layer("last").read_all()), states[0])
    assert zarr.open_array(tmp_path / manifest.arrays["last"].path).attrs["dtype"] == "bfloat16"


def test_format_1_store_is_readable():
    store, expected = ps.open(FIXTURES_DIRECTORY / "v1.zarr"), json.loads((FIXTURES_DIRECTORY / "v1.json").read_text())
    assert verify_store(LocalStorage(store.location)) == []
    assert store.inputs.to_pydict() == expected["inputs"]
    assert store.records["completion_ids"].to_pylist() == expected["completion_ids"]
    assert store.last(2).tolist() == expected["last"]
    assert store.activations(3, "embed", own=True).tolist() == expected["own_tokens_of_row_3"]
    assert load_documented_reader()(store.location, 3, 2)[2][-1].tolist() == expected["last"][3]


def test_newer_format_version_is_rejected(tmp_path):
    metadata_path = shutil.copytree(FIXTURES_DIRECTORY / "v1.zarr", tmp_path / "s") / "zarr.json"
    metadata_path.write_text(metadata_path.read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(ps.ProbestoreError, match=r"format version 3, and this probestore reads up to 2: upgrade"):
        ps.open(tmp_path / "s")
