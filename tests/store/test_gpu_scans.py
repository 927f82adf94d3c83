"""Scoring a store on a GPU. Without one, CPU tensors take the same Python path, from ordinary memory."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from probestore.errors import CorruptStoreError
from probestore.store import arrays, gpu_blocks
from probestore.store.parts import as_tensor
from testing.cuda_fixtures import to_gpu  # noqa: F401
from testing.scan_reference import generate_probes, scan_tokens, sort_tokens, write_branching_store
from testing.synthetic_stores import write_synthetic_store

PROBES = generate_probes()


@pytest.fixture
def buffers(to_gpu, monkeypatch):  # noqa: F811
    """Makes "auto" a GPU, and lists the pinned buffers that are allocated."""
    allocated_buffers, allocate_pinned = [], gpu_blocks.allocate_pinned
    if to_gpu is not torch.Tensor.cuda:
        allocate_pinned = partial(np.empty, dtype=np.uint8)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(gpu_blocks, "upload_array", lambda array, _: to_gpu(as_tensor(array.copy())))

    def record_allocation(byte_count):
        allocated_buffers.append(allocate_pinned(byte_count))
        return allocated_buffers[-1]

    monkeypatch.setattr(gpu_blocks, "allocate_pinned", record_allocation)
    monkeypatch.setattr(gpu_blocks, "MAX_READER_COUNT", 1)
    monkeypatch.setattr(gpu_blocks.GPU_SCORING, "is_enabled", {})
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 128)
    return allocated_buffers


@pytest.mark.parametrize(("dtype", "compress"), [("bfloat16", False), ("float16", True), ("float32", False)])
def test_results_equal_the_cpu_through_reused_buffers(buffers, tmp_path, monkeypatch, dtype, compress):
    store = write_branching_store(tmp_path, 3, dtype=dtype, compress=compress)
    assert torch.equal(store.score(*PROBES, 0), store.score(*PROBES, 0, device="cpu"))
    monkeypatch.setattr(gpu_blocks, "BUFFER_BYTES", 512)
    buffers.clear()
    actual, expected = (store.score(*PROBES, 0, "all", device=device).distinct for device in ("auto", "cpu"))
    assert torch.equal(actual, expected)
    assert len(buffers) == 2
    for own in (False, True):
        assert scan_tokens(store, PROBES, 0, 7, own=own) == sort_tokens(store, PROBES, 0, 7, own=own)
    assert list(gpu_blocks.GPU_SCORING.is_enabled.values()) == [True]


def test_int8_is_uploaded_as_bytes(buffers, tmp_path, monkeypatch):
    store, uploaded_dtypes, upload_array = (
        write_branching_store(tmp_path, 3, dtype="int8"),
        set(),
        gpu_blocks.upload_array,
    )
    store.score(*PROBES, 0, "all")  # The first use compares the route with the CPU, in larger buffers.
    monkeypatch.setattr(gpu_blocks, "BUFFER_BYTES", 256)
    monkeypatch.setattr(
        gpu_blocks,
        "upload_array",
        lambda array, device: uploaded_dtypes.add(array.dtype.name) or upload_array(array, device),
    )
    actual, expected = (store.score(*PROBES, 0, "all", device=device).distinct for device in ("auto", "cpu"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    assert uploaded_dtypes == {"int8", "float32"}
    assert list(gpu_blocks.GPU_SCORING.is_enabled.values()) == [True]


def test_checksums_are_verified_and_a_failure_keeps_the_route(buffers, tmp_path):
    store = write_branching_store(tmp_path, 3)
    (shard,) = Path(store.location).glob("part-000001/*-activations/c.*")
    shard.write_bytes(b"\x7f" + shard.read_bytes()[1:])
    with pytest.raises(CorruptStoreError, match=r"part-000001.*fails its checksum"):
        store.top_tokens(*PROBES, layer=0)
    assert list(gpu_blocks.GPU_SCORING.is_enabled.values()) == [True]


@pytest.mark.parametrize("fault", ["wrong values", "error during a scan"])
def test_a_faulty_gpu_is_replaced_by_the_cpu_with_one_log_line(buffers, tmp_path, monkeypatch, caplog, fault):
    store, upload_array, call_counter = write_branching_store(tmp_path, 3), gpu_blocks.upload_array, iter(range(10))

    def upload_with_fault(array, device):
        if fault == "wrong values":
            return upload_array(array, device) * 2
        if next(call_counter, None) is None:
            raise RuntimeError("CUDA error: unspecified launch failure")
        return upload_array(array, device)

    monkeypatch.setattr(gpu_blocks, "upload_array", upload_with_fault)
    for _ in range(2):
        assert scan_tokens(store, PROBES, 0, 7) == sort_tokens(store, PROBES, 0, 7)
    assert caplog.text.count("scoring a store on the GPU is disabled") == 1


@pytest.mark.gpu
def test_many_probes_equal_a_sort_of_the_same_device_scores(tmp_path):
    token_ids, weights = np.arange(64)[:, None].repeat(1024, 1), torch.randn(64, 576)
    rows_by_part = np.split(np.arange(64), 2)
    store = write_synthetic_store(tmp_path, token_ids, rows_by_part, lambda _: torch.randn(32_768, 576), 576)
    scores, cpu_scores = (store.score(weights, None, 0, "all", device=device).distinct for device in ("cuda", "cpu"))
    torch.testing.assert_close(scores, cpu_scores, rtol=0, atol=1e-3)
    quantiles, table = store.scan_scores(weights, layer=0, quantiles=0.5, device="cuda")
    assert torch.equal(quantiles, scores.kthvalue(32_768, 0).values)
    assert table["score"].to_pylist() == scores.T.topk(20).values.ravel().tolist()
    assert all(gpu_blocks.GPU_SCORING.is_enabled.values())
