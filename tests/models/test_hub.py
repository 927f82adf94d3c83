"""Requests to a hub on loopback, counted."""

import hashlib
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers

import probestore as ps
from probestore.models.source import ModelSource
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer, save_tiny_model
from tests.models.test_checkpoints import assert_harvest_matches, build_adapter, save_checkpoint


def read_repository(directory):
    files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
    return hashlib.sha1(b"".join(files[name] for name in sorted(files))).hexdigest(), files


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.repositories`, directories by name, to this process, and lists the paths in `hub.requests`."""
    state = SimpleNamespace(repositories={}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.requests.append(self.path)
            owner, repository, *route = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/")
            name, body, error_code, commit = f"{owner}/{repository}", None, "RepoNotFound", ""
            if name in state.repositories:
                commit, files = read_repository(state.repositories[name])
                info = {"id": name, "sha": commit, "siblings": [{"rfilename": file_name} for file_name in files]}
                bodies = {"resolve": files.get("/".join(route[2:])), "tree": b"[]"}
                body, error_code = bodies.get(route[0] if route else "", json.dumps(info).encode()), "EntryNotFound"
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header(*(("ETag", hashlib.sha256(body).hexdigest()) if body else ("X-Error-Code", error_code)))
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        yield state
        server.shutdown()


def count_requests(hub, source):
    """Of everything that a driver or a worker does with a model."""
    hub.requests.clear()
    assert source.identity.layer_count == 3
    source.load("float32", torch.device("cpu"))
    return len(hub.requests)


def test_cached_model_needs_one_request_and_a_commit_or_a_worker_none(hub, tiny_model_directory, monkeypatch):
    hub.repositories["local/tiny"] = tiny_model_directory
    identity = ModelSource("local/tiny").identity
    assert identity.weights_hash == ModelSource(tiny_model_directory).identity.weights_hash
    source = ModelSource("local/tiny")
    assert count_requests(hub, source) == 1
    assert count_requests(hub, pickle.loads(pickle.dumps(source))) == 0
    assert count_requests(hub, ModelSource("local/tiny", revision=identity.revision)) == 0
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert count_requests(hub, source := ModelSource("local/tiny")) == 0
    assert source.identity == identity


def test_model_that_another_program_cached_works_offline_and_needs_one_request(hub, tiny_model_directory, monkeypatch):
    hub.repositories["local/tiny"] = tiny_model_directory
    for path in Path(tiny_model_directory).iterdir():
        huggingface_hub.hf_hub_download("local/tiny", path.name)
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert count_requests(hub, ModelSource("local/tiny")) == 0
    assert count_requests(hub, ModelSource("local/tiny")) == 1


def test_new_commit_and_a_partial_cache_are_downloaded(hub, tiny_model_directory, tmp_path):
    hub.repositories["local/tiny"] = tiny_model_directory
    first_identity = ModelSource("local/tiny").identity
    next((tmp_path / "cache").glob("*/snapshots/*/chat_template.jinja")).unlink()
    assert ModelSource("local/tiny").identity == first_identity
    hub.repositories["local/tiny"] = save_tiny_model(tmp_path / "retrained", seed=1)
    assert ModelSource("local/tiny").identity.weights_hash == ModelSource(tmp_path / "retrained").identity.weights_hash


def test_adapter_loads_by_hub_name(hub, tiny_model_directory, tmp_path):
    model = build_adapter(tiny_model_directory)
    model.peft_config["default"].base_model_name_or_path = "local/tiny"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    build_tiny_tokenizer().save_pretrained(tmp_path / "adapter")
    hub.repositories |= {"local/tiny": tiny_model_directory, "local/adapter": tmp_path / "adapter"}
    assert_harvest_matches("local/adapter", model, tmp_path / "store")
    source = ModelSource("local/adapter")
    assert count_requests(hub, source) == 2  # one for each repository
    assert count_requests(hub, pickle.loads(pickle.dumps(source))) == 0


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("gemma3n_text", "4 residual streams"), ("t5", "encoder-decoder"), ("vit", "not a language model")],
)
def test_unsupported_models_are_refused_before_weights_are_downloaded(model_type, message, hub, tmp_path):
    hub.repositories["local/other"] = directory = save_checkpoint(tmp_path / "model", build_tiny_model())
    transformers.AutoConfig.for_model(model_type).save_pretrained(directory)
    with pytest.raises(ps.ProbestoreError, match=message):
        ps.harvest(["Hello"], "local/other", tmp_path / "store")
    assert not [path for path in hub.requests if "safetensors" in path]


def test_unknown_name_is_refused(hub):
    with pytest.raises(ps.ProbestoreError, match="does not know this name"):
        _ = ModelSource("local/absent").identity
