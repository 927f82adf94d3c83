"""Commits on a file system without hard links."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from probestore.errors import InvalidInputError
from probestore.store import exclusive_rename
from probestore.store.manifests import ArrayPayload, commit_manifest
from probestore.store.storage import LocalStorage


def raise_unsupported(source_path, target_path):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.fixture(autouse=True)
def without_hard_links(monkeypatch):
    monkeypatch.setattr(os, "link", raise_unsupported)


def commit_value(directory, value):
    return commit_manifest(LocalStorage(directory), "part-000000", {}, {"last": ArrayPayload(np.array([value]))})


@pytest.mark.skipif(sys.platform != "linux", reason="renameat2 is Linux's")
def test_one_concurrent_commit_succeeds(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        manifests = list(pool.map(commit_value, [tmp_path] * 8, range(8)))
    (committed_value,) = (value for value, manifest in enumerate(manifests) if manifest.is_committed_attempt)
    assert {manifest.open_layer("last").read_all().item() for manifest in manifests} == {committed_value}
    assert len(os.listdir(tmp_path / "part-000000")) == 2


def test_error_names_the_remedy_without_exclusive_renames(tmp_path, monkeypatch):
    monkeypatch.setattr(exclusive_rename, "_rename_without_replacing", raise_unsupported)
    with pytest.raises(InvalidInputError, match=r"neither hard links nor exclusive renames.*s3://"):
        commit_value(tmp_path, 1)
    assert not (tmp_path / "part-000000" / "zarr.json").exists()
