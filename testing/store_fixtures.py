"""The pytest fixtures of tests/store and tests/harvesting."""

import shutil

import pytest

import probestore as ps
from probestore.engine import Engine
from probestore.harvesting import partitioner
from probestore.store import arrays
from testing.store_helpers import generate_reviews


def shrink_parts(patch):
    """Parts of about 250 tokens and chunks of 2 KB, so that tiny stores have several of each."""
    patch.setattr(partitioner, "COMPUTED_TOKENS", 250)
    patch.setattr(arrays, "CHUNK_BYTES", 2048)


@pytest.fixture
def small_parts(monkeypatch):
    shrink_parts(monkeypatch)


@pytest.fixture(scope="session")
def tiny_engine(tiny_model_directory):
    return Engine(tiny_model_directory, "float32", "cpu")


@pytest.fixture
def computed_parts(tiny_engine, monkeypatch):
    """The rows of each part that the engine has computed."""
    calls, harvest = [], tiny_engine.harvest

    def record_and_harvest(*args):
        calls.append(args[6])
        return harvest(*args)

    monkeypatch.setattr(tiny_engine, "harvest", record_and_harvest)
    return calls


@pytest.fixture(scope="session")
def reference_store(tiny_engine, tmp_path_factory):
    """`generate_reviews(60)` in several small parts. Tests only read it."""
    with pytest.MonkeyPatch.context() as patch:
        shrink_parts(patch)
        return ps.harvest(generate_reviews(60), tiny_engine, tmp_path_factory.mktemp("reference") / "store")


@pytest.fixture
def store_copy(reference_store, tmp_path, small_parts):
    return shutil.copytree(reference_store.location, tmp_path / "copy")
