from pathlib import Path

import numpy as np
import pytest
import torch
import xarray

import probestore as ps
from probestore.store import exporting
from testing.store_helpers import generate_reviews

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(exporting, "CHUNK_BYTES", 32 * 4 * 23)
    monkeypatch.setattr(exporting, "CHUNKS_PER_BLOCK", 2)


def test_last_tokens_open_in_xarray(reference_store, tmp_path):
    dataset = xarray.open_zarr(ps.export(reference_store, tmp_path / "flat.zarr", tokens="last"), chunks=None)
    assert dict(dataset.activations.sizes) == {"layer": 3, "row": 60, "channel": 32}
    assert dataset.activations.dtype == np.float32
    assert np.array_equal(dataset.activations, reference_store.last([0, 1, 2]).float())
    assert np.array_equal(dataset.activations.sel(layer=2, row=7), reference_store.last(2)[7].float())


@pytest.mark.parametrize("store_dtype", ["float16", "int8"])
def test_all_tokens_have_coordinates(tiny_engine, small_parts, tmp_path, store_dtype):
    options = {"layers": "embed,1,2", "store_dtype": store_dtype, "max_new_tokens": 2, "checkpoints": "all"}
    store = ps.harvest(generate_reviews(12), tiny_engine, tmp_path / "store", **options)
    activations = xarray.open_zarr(ps.export(store, tmp_path / "flat", layers="embed,2"), chunks=None).activations
    assert activations.layer.values.tolist() == [-1, 2]
    assert activations.row.values.tolist() == np.arange(12).repeat(store.lengths()).tolist()
    assert activations.position.values.tolist() == [position for n in store.lengths() for position in range(n)]
    assert np.array_equal(activations.token_id, torch.cat([store.token_ids(row) for row in range(12)]))
    expected = torch.cat([store.activations(row, ["embed", 2]) for row in range(12)], 1)
    assert torch.equal(torch.from_numpy(activations.values).to(expected.dtype), expected)


def test_failed_export_leaves_no_files(store_copy, tmp_path):
    next(Path(store_copy).glob("part-000001/*-last/c.*")).unlink()
    with pytest.raises(ps.CorruptStoreError, match="part-000001"):
        ps.export(store_copy, tmp_path / "flat", tokens="last")
    assert list((tmp_path / "flat").iterdir()) == []
