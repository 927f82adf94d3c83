import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import probestore as ps
from probestore.store import gpu_blocks, token_batches, token_blocks
from probestore.store.parts import as_tensor
from testing.store_fixtures import shrink_parts
from testing.store_helpers import generate_reviews

ROWS = [41, 3, 17, 18, 59, 30]


@pytest.fixture(scope="module", params=["float32", "int8"])
def store(request, tiny_engine, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shrink_parts(patch)
        options = {"hook_points": ["residual", "mlp_hidden"], "store_dtype": request.param}
        return ps.harvest(generate_reviews(60), tiny_engine, tmp_path_factory.mktemp("batches") / "store", **options)


def read_batches(batches):
    activations, indices = zip(*batches, strict=True)
    return torch.cat(activations, -2), torch.cat(indices)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("rows", "skip_first", "worker_count"), [(None, 0, 0), (ROWS, 2, 0), (ROWS, 0, 2)])
def test_indices_locate_each_selected_token_once(store, shuffle, rows, skip_first, worker_count):
    options = {"rows": rows, "skip_first": skip_first, "return_indices": True, "hook_point": "mlp_hidden"}
    dataset = store.token_batches([2, 0], 37, shuffle, buffer_bytes=20_000, **options)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=worker_count))
    assert sum(activations.shape != (2, 37, 48) for activations, _ in batches) <= max(1, worker_count)
    activations, indices = read_batches(batches)
    assert len(indices.unique(dim=0)) == len(indices)
    for row in indices[:, 0].unique().tolist():
        expected = store.activations(row, [2, 0], hook_point="mlp_hidden")[:, indices[indices[:, 0] == row, 1]]
        assert torch.equal(activations[:, indices[:, 0] == row], expected)
    token_ids = {row: tuple(store.token_ids(row).tolist()) for row in rows or range(60)}
    assert {token_ids[row][: position + 1] for row, position in indices.tolist()} == {
        ids[: position + 1] for ids in token_ids.values() for position in range(skip_first, len(ids))
    }
    assert rows or len(indices) == store.get_summary()["distinct_tokens"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_indices_do_not_change_batches(store, shuffle):
    expected, _ = read_batches(store.token_batches(1, 50, shuffle, return_indices=True))
    assert torch.equal(torch.cat(list(store.token_batches(1, 50, shuffle))), expected)


def test_shuffle_bounds_open_parts_and_yields_all_tokens(store, monkeypatch):
    monkeypatch.setattr(token_blocks, "MAX_OPEN_PART_BYTES", 6000)
    opened_parts, open_part = [], token_blocks.open_part
    monkeypatch.setattr(token_blocks, "open_part", lambda *args: opened_parts.append(args) or open_part(*args))
    batches = iter(store.token_batches(1, 10, return_indices=True))
    first_batch = next(batches)
    assert len(opened_parts) <= store.get_summary()["parts"] / 2
    assert len(read_batches([first_batch, *batches])[1].unique(dim=0)) == store.get_summary()["distinct_tokens"]
    assert len(opened_parts) == store.get_summary()["parts"]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("options", [{"rows": []}, {"skip_first": 10_000}])
def test_empty_selection_yields_nothing(store, shuffle, options):
    assert list(store.token_batches(1, shuffle=shuffle, **options)) == []


@pytest.mark.parametrize(("name", "value"), [("skip_first", -1), ("layer", []), ("device", "abacus"), ("seed", 0.5)])
def test_invalid_argument_is_named(store, name, value):
    with pytest.raises(ps.InvalidInputError, match=name):
        store.token_batches(**{"layer": 1, name: value})


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_prefetched_batches_equal_those_on_cpu(store, monkeypatch, is_real):
    dataset, pinned_buffers, thread_names = store.token_batches([0, 1], 50, return_indices=True), [], set()
    expected = read_batches(dataset)

    def upload_array(array, device):
        thread_names.add(threading.current_thread().name)
        assert array.dtype == np.int64 or array.shape[1] < 50 or np.shares_memory(array, pinned_buffers[0])
        return as_tensor(array.copy())

    if not is_real:
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(device=device))
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        monkeypatch.setattr(gpu_blocks, "upload_array", upload_array)
        monkeypatch.setattr(
            gpu_blocks, "allocate_pinned", lambda size: pinned_buffers.append(np.empty(size, "u1")) or pinned_buffers[0]
        )
    dataset.device = torch.device("cuda")
    for actual, expected_tensor in zip(read_batches(dataset), expected, strict=True):
        assert actual.is_cuda == is_real and torch.equal(actual.cpu(), expected_tensor)
    assert is_real or (len(pinned_buffers), thread_names) == (1, {"probestore-prefetch_0"})


def test_device_is_refused_in_loader_workers(store, monkeypatch):
    monkeypatch.setattr(token_batches, "get_worker_info", lambda: SimpleNamespace(id=0, num_workers=2))
    with pytest.raises(ps.InvalidInputError, match="pin_memory=True"):
        iter(store.token_batches(1, device="meta"))
