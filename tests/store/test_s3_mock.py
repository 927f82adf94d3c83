"""The S3 layer against a loopback mock, which can fail on demand."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import probestore as ps
from probestore import s3
from probestore.data import read_rows
from probestore.errors import InvalidInputError, TransientStorageError
from probestore.store import arrays, manifests, s3_storage
from probestore.store.integrity import repair_store, verify_store
from probestore.store.leases import hold_lease
from probestore.store.manifests import ArrayPayload, commit_manifest, roll_back_commit
from probestore.store.storage import open_storage
from testing.s3_mock import TRUNCATED_BODY, serve_bucket
from testing.store_helpers import generate_reviews


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(s3, "BASE_BACKOFF_SECONDS", 0)
    with serve_bucket(monkeypatch) as server:
        yield server
    s3._create_client.cache_clear()


def commit_values(location, values):
    return commit_manifest(open_storage(location), "part-000000", {}, {"last": ArrayPayload(values)})


@pytest.mark.parametrize("root", ["run[1]", "run*", "run?", "run"])
def test_deletion_takes_keys_literally(server, root):
    commit_values("s3://acts/run1", np.ones(3))
    expected = dict(server.objects)
    roll_back_commit(commit_values(f"s3://acts/{root}", np.ones(3)).storage, "part-000000")
    assert server.objects == expected


def test_transient_errors_are_retried(server):
    failures = [(409, "ConditionalRequestConflict"), (503, "SlowDown"), (500, "InternalError"), (400, "RequestTimeout")]
    server.failures["PUT", "run/part-000000/zarr.json"] = failures
    server.failures["GET", "run/part-000000/zarr.json"] = [TRUNCATED_BODY, (503, "SlowDown")]
    manifest = commit_values("s3://acts/run", np.ones(3))
    assert (manifest.is_committed_attempt, manifest.open_layer("last").read_all().tolist()) == (True, [1, 1, 1])
    assert not any(server.failures.values())
    assert not commit_values("s3://acts/run", np.zeros(3)).is_committed_attempt


@pytest.mark.parametrize(
    ("failure", "attempt_count", "error_type"),
    [((503, "SlowDown"), s3.MAX_ATTEMPTS, TransientStorageError), ((403, "AccessDenied"), 1, InvalidInputError)],
)
def test_retries_are_bounded(server, failure, attempt_count, error_type):
    remaining = server.failures["PUT", "run/part-000000/zarr.json"] = [failure] * 50
    with pytest.raises(error_type, match=f"cannot write part-000000 .*{failure[1]}"):
        commit_values("s3://acts/run", np.ones(3))
    assert len(remaining) == 50 - attempt_count


def test_multipart_upload_at_the_bucket_root(server, monkeypatch):
    monkeypatch.setattr(s3_storage, "UPLOAD_PART_BYTES", 100)
    manifest = commit_values("s3://acts", np.arange(150))
    assert manifest.open_layer("last").read_all().tolist() == list(range(150))
    assert manifest.storage.list_names([""]) == [["part-000000"]]


def test_input_files_are_read(server):
    pq.write_table(pa.table({"text": ["a", "b"]}), parquet := io.BytesIO())
    lines = b'{"text": "a"}\n{"text": "b"}\n'
    server.objects |= {"rows[1].jsonl": lines, "rows.jsonl.gz": gzip.compress(lines), "rows.pq": parquet.getvalue()}
    for key in server.objects:
        assert read_rows(f"s3://acts/{key}")["text"].to_pylist() == ["a", "b"]
    with pytest.raises(ps.ProbestoreError, match="no such file"):
        read_rows("s3://acts/absent.csv")


def test_repair_is_rejected_during_a_write(server, tiny_engine):
    store = ps.harvest(generate_reviews(3), tiny_engine, "s3://acts/run")
    assert len(server.objects) == store.get_summary()["files"]
    server.objects[next(key for key in server.objects if key.endswith("-last/c.0.0.0"))] = b""
    storage, expected = open_storage(store.location), dict(server.objects)
    issues = verify_store(storage)
    with hold_lease(storage, "writer"), pytest.raises(ps.ProbestoreError, match="in use by a harvest"):
        repair_store(storage, issues)
    assert server.objects == expected
    assert repair_store(storage, issues) == (set(), {"part-000000"})


def test_int8_hook_points_in_several_shards(server, tiny_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "SHARD_BYTES", 2048)
    monkeypatch.setattr(manifests, "MIN_THREADED_WRITE_BYTES", 0)
    monkeypatch.setattr(manifests, "get_thread_count", lambda: 3)
    options = {"hook_points": "model.layers.*.mlp", "store_dtype": "int8", "max_new_tokens": 2, "checkpoints": "all"}
    stores = [ps.harvest(generate_reviews(4), tiny_engine, out, **options) for out in ("s3://acts/run", tmp_path)]
    actual, expected = (store.mean(-1, hook_point="model.layers.*.mlp") for store in stores)
    assert actual.equal(expected)
    assert verify_store(open_storage("s3://acts/run")) == []
    for suffix in ("activations/c.1.0.0", "token_scales/c.0.0.0", "channel_statistics/c.0.0.0"):
        del server.objects[next(key for key in server.objects if key.endswith(suffix))]
    assert len(verify_store(open_storage("s3://acts/run"))) == 3
