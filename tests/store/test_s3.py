"""Against a real S3 server, SeaweedFS, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import probestore as ps
from probestore.store.integrity import repair_store, verify_store
from probestore.store.manifests import ArrayPayload, commit_manifest, load_manifests, roll_back_commit
from probestore.store.storage import open_storage
from testing.store_helpers import generate_reviews, is_bitwise_equal
from tests.store.test_format import load_documented_reader

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")]
ACCESS_KEY, SECRET_KEY = "probestore-test", "only-for-loopback"


def build_server_command(directory):
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in names]
    user = {"name": "test", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}], "actions": ["Admin"]}
    (directory / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = dict(zip(names, ports, strict=True)) | {
        "dir": directory,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 512,
        "volume.max": 30,
        "s3.port.iceberg": 0,
        "s3.config": directory / "users.json",
        "s3.localSocket": directory / "s3.sock",
        "filer.localSocket": directory / "filer.sock",
    }
    return ["weed", "server", "-s3", *(f"-{flag}={value}" for flag, value in flags.items())], ports[0]


@pytest.fixture(scope="module")
def s3_client(tmp_path_factory):
    """A client for a server that has the bucket "acts". The credentials are in ~/.aws, and nowhere else."""
    from s3fs import S3FileSystem

    home = tmp_path_factory.mktemp("s3")
    command, port = build_server_command(home)
    # Ray reads its token once in a process, so this home must have the one that other tests use.
    (Path.home() / ".ray").mkdir(exist_ok=True)
    (home / ".ray").symlink_to(Path.home() / ".ray")
    (home / ".aws").mkdir()
    (home / ".aws/credentials").write_text(
        f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
    )
    with pytest.MonkeyPatch.context() as patch, (home / "log").open("w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, cwd=home, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while True:
                with socket.socket() as probe_socket:
                    if probe_socket.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.2)
            client = S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
            client.mkdir("acts")
            yield client
        finally:
            server.kill()
            server.wait()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("compress", [False, True])
def test_s3_store_equals_local_store(s3_client, tiny_engine, reference_store, small_parts, compress):
    store = ps.harvest(generate_reviews(60), tiny_engine, f"s3://acts/same-{compress}.zarr", compress=compress)
    assert is_bitwise_equal(store.last([0, 2]), reference_store.last([0, 2]))
    assert is_bitwise_equal(store.activations(5, 1), reference_store.activations(5, 1))
    assert store.records.equals(reference_store.records)
    assert np.array_equal(load_documented_reader()(store.location, 5, 1)[2], reference_store.activations(5, 1).float())
    # Not the fork server, which may have started before the environment named our S3 server.
    for start_method in ("fork", "spawn"):
        loader = partial(DataLoader, batch_size=None, num_workers=2, multiprocessing_context=start_method)
        assert is_bitwise_equal(
            *(torch.cat(list(loader(source_store.token_batches(1)))) for source_store in (store, reference_store))
        )


def test_ray_workers_write_to_s3_and_the_store_grows(
    s3_client, tiny_model_directory, tiny_engine, reference_store, small_parts
):
    store = ps.harvest(generate_reviews(60), tiny_model_directory, "s3://acts/ray.zarr", workers=2, device="cpu")
    torch.testing.assert_close(store.last(1), reference_store.last(1), rtol=2e-2, atol=1e-2)
    store = ps.harvest({"text": generate_reviews(70), "label": range(70)}, tiny_engine, store.location)
    assert store.inputs["label"].to_pylist() == list(range(70))
    assert len(s3_client.find("acts/ray.zarr")) == store.get_summary()["files"]


def test_one_concurrent_commit_succeeds(s3_client):
    storage = open_storage("s3://acts/race")

    def commit_value(value):
        return commit_manifest(storage, "part-000000", {}, {"last": ArrayPayload(np.full(3, value))})

    with ThreadPoolExecutor(8) as pool:
        manifests = list(pool.map(commit_value, range(8)))
    (winner,) = [value for value, manifest in enumerate(manifests) if manifest.is_committed_attempt]
    assert {manifest.open_layer("last").read_all()[0] for manifest in manifests} == {winner}
    assert len(s3_client.find("acts/race")) == 3


def test_deletion_takes_keys_literally(s3_client):
    for root in ("run[1]", "run1"):
        attempt = commit_manifest(
            open_storage(f"s3://acts/{root}"), "part-000000", {}, {"last": ArrayPayload(np.ones(3))}
        )
    roll_back_commit(open_storage("s3://acts/run[1]"), "part-000000")
    assert load_manifests(open_storage("s3://acts/run[1]"), ["part-000000"]) == [None]
    assert load_manifests(attempt.storage, ["part-000000"])[0].open_layer("last").read_all().tolist() == [1, 1, 1]


def test_corruption_is_detected_and_repaired(s3_client, tiny_engine, reference_store, small_parts, computed_parts):
    store = ps.harvest(generate_reviews(60), tiny_engine, "s3://acts/damaged.zarr")
    deleted, truncated, emptied = sorted(s3_client.glob("acts/damaged.zarr/part-*/*-last/c.0.0.0"))[:3]
    s3_client.rm(deleted)
    s3_client.pipe(truncated, s3_client.cat(truncated)[:100])
    s3_client.pipe(emptied, b"")
    s3_client.pipe("acts/damaged.zarr/part-000003/0123456789abcdef-last/c.0.0.0", b"left by a killed worker")
    with pytest.raises(ps.ProbestoreError, match="damaged: part-000000"):
        store.last(0)
    storage = open_storage(store.location)
    issues = verify_store(storage)
    assert [issue.name for issue in issues] == ["part-000000", "part-000001", "part-000002"]
    repair_store(storage, issues)
    computed_parts.clear()
    store = ps.harvest(generate_reviews(60), tiny_engine, store.location)
    assert len(computed_parts) == 3
    assert is_bitwise_equal(store.last(0), reference_store.last(0))
    assert len(s3_client.find("acts/damaged.zarr")) == store.get_summary()["files"]


def test_large_shard_uses_multipart_upload(s3_client):
    values = np.random.default_rng(0).integers(0, 1 << 16, (2, 30_000, 1024), np.uint16)
    manifest = commit_manifest(open_storage("s3://acts/large"), "part-000000", {}, {"last": ArrayPayload(values)})
    assert np.array_equal(manifest.open_layer("last", 1).read_all(), values[1])


def test_bucket_errors_name_their_cause(s3_client, tiny_engine, monkeypatch):
    s3_client.pipe("acts/theirs/notes.txt", b"mine")
    with pytest.raises(ps.ProbestoreError, match="is not a store"):
        ps.harvest(generate_reviews(2), tiny_engine, "s3://acts/theirs")
    with pytest.raises(ps.ProbestoreError, match="there is no store at"):
        ps.open("s3://acts/their")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    with pytest.raises(ps.ProbestoreError, match=r"cannot read a store at s3://acts/locked: .*credentials"):
        ps.open("s3://acts/locked")
