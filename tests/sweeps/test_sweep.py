import csv
import json

import numpy as np
import pytest
import torch

import probestore as ps
from probestore import ProbestoreError
from probestore.models.source import ModelSource
from probestore.probes import auroc
from probestore.sweeps import Trial, methods, text_methods
from probestore.training.splits import Splits
from testing.tiny_runs import fail_on_model_load, generate_tiny_rows


def harvest_labeled_store(model, store_path, seed=0, row_count=500):
    """The label is the last character, which only the last token's state encodes."""
    rows = [row | {"ending": row["text"][-1]} for row in generate_tiny_rows(row_count, seed)]
    return ps.harvest(rows, model, store_path, template="Opening: {{ text }}")


@pytest.fixture(scope="module")
def store(tiny_model_directory, tmp_path_factory):
    return harvest_labeled_store(tiny_model_directory, tmp_path_factory.mktemp("sweep") / "=1+1.zarr")


def index_rows(table, *names):
    return {tuple(row[name] for name in names): row for row in table.to_pylist()}


def test_only_probes_on_the_informative_token_predict_the_label(store, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", fail_on_model_load)
    trials = index_rows(
        ps.sweep(store, "ending", "position,baselines,probe", layer=0), "sweep", "method", "input", "position"
    )
    last_token_trial = trials["baselines", "linear", "last", None]
    assert (
        last_token_trial["consistency"] > 0.95 and last_token_trial["auroc"] > 0.98 and last_token_trial["seeds"] == 5
    )
    for same_token in (("relative", 1.0), ("from end", 1)):
        assert trials["position", "linear", *same_token]["consistency"] == last_token_trial["consistency"]
    uninformative_keys = [("position", "linear", "from end", 2), ("position", "linear", "relative", 0.0)]
    uninformative_keys += [
        ("baselines", "shuffled labels", "last", None),
        *(("baselines", method, None, None) for method in ("random", "majority")),
    ]
    assert all(
        trials[key]["consistency"] < 0.6 and trials[key]["certified_coverage"] == 0 for key in uninformative_keys
    )
    assert all(trials["probe", kind, "last", None]["consistency"] > 0.85 for kind in ("mean difference", "mlp"))
    assert 0.4 < trials["probe", "linear", "mean", None]["consistency"] <= last_token_trial["consistency"]


def test_consistency_rises_with_train_size_and_coverage_falls_with_target(tiny_run):
    table = ps.sweep(tiny_run, over="train-size,target", test=True)
    sizes, targets = ([row for row in table.to_pylist() if row["sweep"] == name] for name in ("train-size", "target"))
    assert (
        sizes[0]["train_rows"] < 60
        and sizes[0]["consistency"] < sizes[-1]["consistency"] > sizes[-1]["consistency_2sd"] > 0
    )
    assert targets[0]["certified_coverage"] == 1 and targets[-1]["certified_coverage"] < 0.5
    assert all(row["empirical_coverage"] >= row["certified_coverage"] for row in targets)


def test_held_out_rows_are_read_only_in_test_mode(store):
    labels = np.array(store.inputs["ending"].to_pylist())
    is_held_out = Splits.from_rows(store.inputs, store.prompt_hashes, 0).get_mask("calibrate", "test")
    corrupted_labels = np.where(is_held_out, "x", labels)
    assert ps.sweep(store, corrupted_labels).equals(ps.sweep(store, labels))
    assert max(ps.sweep(store, corrupted_labels, test=True)["consistency"].to_pylist()) < 0.6


def test_unlabeled_rows_are_excluded(store):
    labels = [label if index % 4 else None for index, label in enumerate(store.inputs["ending"].to_pylist())]
    assert ps.sweep(store, labels)["consistency"][0].as_py() > 0.95


def test_each_seed_of_the_shuffled_control_has_its_own_permutation():
    labels = np.arange(200) % 2
    states = torch.from_numpy(labels[:, None] + np.random.default_rng(0).normal(0, 0.1, (200, 1))).float()
    inputs = methods.FitInputs(labels, 2, [np.arange(150)] * 20, (1.0,), False)
    auroc_values = [auroc(logits[150:, 1], labels[150:]) for logits in methods.fit_shuffled_labels(inputs, states)[1.0]]
    assert 0.25 <= np.mean(auroc_values) <= 0.75 and min(auroc_values) < 0.1 and max(auroc_values) > 0.9


def test_sweep_resumes_from_the_cache_and_escapes_formulas(store, tmp_path, monkeypatch):
    expected = ps.sweep(store, "ending", "layer", out=tmp_path)
    next((tmp_path / "cells").iterdir()).unlink()
    executed_trials, run_trial = [], Trial.run
    monkeypatch.setattr(
        Trial, "run", lambda trial, device: (executed_trials.append(trial), run_trial(trial, device))[1]
    )
    assert ps.sweep(store, "ending", "layer", out=tmp_path).equals(expected) and len(executed_trials) == 1
    ps.sweep(store, [row % 2 for row in range(len(store))], "layer", out=tmp_path)
    assert len(executed_trials) == 4 and (tmp_path / "figures/layer.svg").exists()
    assert {row["data"] for row in csv.DictReader((tmp_path / "table.csv").read_text().splitlines())} == {"'=1+1"}


@pytest.mark.slow
def test_table_is_independent_of_worker_count(store):
    assert ps.sweep(store, "ending", "layer,target", workers=2).equals(ps.sweep(store, "ending", "layer,target"))


def test_transfer_is_marked_as_outside_the_guarantee(store, tiny_model_directory, tmp_path):
    permuted_rows = [
        row | {"ending": {"x": "y", "y": "z", "z": "x"}[row["text"][-1]]} for row in generate_tiny_rows(300, 2)
    ]
    permuted_store = ps.harvest(
        permuted_rows, tiny_model_directory, tmp_path / "swapped", template="Opening: {{ text }}"
    )
    matching_store = harvest_labeled_store(tiny_model_directory, tmp_path / "alike", seed=1)
    for second_store, low, high in ((matching_store, 0.9, 1), (permuted_store, 0, 0.1)):
        rows = ps.sweep([store, second_store], "ending", "transfer", layer=0).to_pylist()
        assert len(rows) == 2 and all(low <= row["consistency"] <= high and not row["in_guarantee"] for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": "endng"}, "nearest is 'ending'"),
        ({}, "needs labels"),
        ({"labels": [0, 1]}, "2 labels for the store's 500"),
        ({"labels": np.linspace(0, 1, 500)}, r"continuous \(500 distinct numbers from 0 to 1"),
        ({"labels": [str(index % 50 / 7) for index in range(500)]}, "continuous"),
        ({"labels": [[0, index % 2] for index in range(500)]}, r"row 0 .* \[0, 0\] .* per-token"),
        ({"labels": [f"[0, {index % 2}]" for index in range(500)]}, "per-token"),
        ({"labels": "ending", "over": "layers"}, "nearest is 'layer'"),
        ({"labels": "ending", "over": "correctness"}, "gold answers"),
        ({"labels": "ending", "over": "transfer"}, "another store"),
    ],
)
def test_invalid_arguments_raise_errors_that_name_the_cause(store, arguments, message):
    with pytest.raises(ProbestoreError, match=message):
        ps.sweep(store, **arguments)


def test_fine_tuned_text_classifier_learns_a_label_in_the_text(store, tiny_model_directory, monkeypatch):
    monkeypatch.setattr(text_methods, "_LEARNING_RATE", 1e-2)
    trials = index_rows(
        ps.sweep(store, "ending", "baselines", layer=0, seeds=1, text_models=[tiny_model_directory]), "method"
    )
    assert trials[tiny_model_directory,]["consistency"] > 0.9 > 0.6 > trials["majority",]["consistency"]


def test_text_classifier_never_runs_its_checkpoint_code(store, tmp_path, monkeypatch):
    checkpoint, marker_path = tmp_path / "checkpoint", tmp_path / "imported"
    checkpoint.mkdir()
    (checkpoint / "custom.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForSequenceClassification": "custom.Model"}
    (checkpoint / "config.json").write_text(json.dumps({"model_type": "unregistered", "auto_map": auto_map}))
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers prompts unless trust_remote_code is set
    with pytest.raises(ProbestoreError, match="cannot load the text model"):
        ps.sweep(store, "ending", "baselines", seeds=1, C=[1.0], text_models=[checkpoint])
    assert not marker_path.exists()
