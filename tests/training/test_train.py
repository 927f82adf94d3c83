"""`train_guard` on its own, and the searches of selection and sweeps on a device."""

import json

import numpy as np
import pytest

import probestore as ps
from probestore.cluster import open_cluster
from probestore.data import read_rows
from probestore.guard import GuardArtifact
from probestore.kernels.arrays import is_tensor
from probestore.training import guarantee_spec
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.splits import Splits
from probestore.training.train import train_guard
from testing.device_emulation import DEVICES, treat_tensors_as_cuda
from testing.tiny_runs import generate_labeled_rows, generate_tiny_rows


def train_on_run_store(run_directory, device):
    guard, store = GuardArtifact.load(run_directory / "guard"), ps.open(run_directory / "store.zarr")
    table = read_rows(generate_tiny_rows(len(store)))
    splits, spec = Splits.from_rows(table, store.prompt_hashes, 0), GuaranteeSpec(guard.certificate.target)
    with open_cluster(1) as cluster:
        return train_guard(guard.recipe, table, store, splits, spec, guard.model, cluster, device=device)


def record_searches(monkeypatch, device):
    """Return a list that receives the function name and the scores of each search. "cpu" takes the CUDA branches."""
    searches = []
    for name in ("estimate_coverage", "calibrate_columns"):

        def search(scores, *arguments, name=name, function=getattr(guarantee_spec, name)):  # noqa: B008
            searches.append((name, scores))
            return function(scores, *arguments)

        monkeypatch.setattr(guarantee_spec, name, search)
    if device == "cpu":
        treat_tensors_as_cuda(monkeypatch)
    return searches


def test_train_guard_alone_gives_the_results_of_a_run(tiny_run):
    expected = json.loads((tiny_run / "results.json").read_text())
    results = train_on_run_store(tiny_run, "cpu").compute_results()
    assert results.items() <= expected.items()
    assert expected.keys() - results.keys() == {"format", "version", "sweeps", "command"}


@pytest.mark.parametrize("device", DEVICES)
def test_selection_searches_every_c_in_one_call_on_the_device(tiny_run, monkeypatch, device):
    expected_layers = json.loads((tiny_run / "results.json").read_text())["layers"]
    searches = record_searches(monkeypatch, device)
    candidates = train_on_run_store(tiny_run, device).layer_candidates
    merit_scores = [scores for name, scores in searches if name == "estimate_coverage"]
    assert [(scores.device.type, len(scores)) for scores in merit_scores] == [(device, 7)] * 3
    expected_merits = [layer["select_merit"] for layer in expected_layers]
    tolerance = 0.03 if device == "cuda" else 1e-3  # the solver's products round differently on a GPU
    assert [candidate.merit for candidate in candidates] == pytest.approx(expected_merits, abs=tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_sweep_searches_every_c_and_every_seed_in_one_call_on_the_device(
    tiny_model_directory, tmp_path, monkeypatch, device
):
    rows = list({row["text"]: row for row in generate_labeled_rows(800)}.values())
    store = ps.harvest(rows, tiny_model_directory, tmp_path / "store", template="{{ text }}", tokens="last", workers=1)
    options = {"labels": "judged", "seeds": 3, "C": [0.01, 1.0], "workers": 1}
    expected = ps.sweep(store, device="cpu", **options)
    searches = record_searches(monkeypatch, device)
    table = ps.sweep(store, device=device, **options)
    assert all(is_tensor(scores) and scores.device.type == device for _, scores in searches)
    layer_searches = [("estimate_coverage", 2), ("calibrate_columns", 3), ("calibrate_columns", 3)]
    assert [(name, len(scores)) for name, scores in searches] == layer_searches * 3
    for name in ("consistency", "auroc", "empirical_coverage"):
        np.testing.assert_allclose(table[name], expected[name], atol=0.05 if device == "cuda" else 1e-3)
