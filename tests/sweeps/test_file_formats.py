"""labels.parquet and the trial cache."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import probestore as ps
from probestore.guard import GuardArtifact
from probestore.sweeps.labels_file import COLUMN_TYPES, read_labels_file
from probestore.sweeps.metrics import METRIC_COLUMNS
from probestore.workflows.outputs import LABELS_FILE

FORMAT_1_RUN = Path(__file__).parents[1] / "compatibility" / "format1" / "run"


def read_dataset(directory):
    return read_labels_file(directory / LABELS_FILE, "run", ps.open(directory / "store.zarr"), directory / "guard")


def test_labels_file_has_the_specified_columns_and_keys(tiny_run):
    schema = pq.read_schema(tiny_run / LABELS_FILE)
    assert {field.name: field.type for field in schema}.items() <= COLUMN_TYPES.items()
    assert set(COLUMN_TYPES) - set(schema.names) == {"gold", "direct_label", "direct_score"}
    assert json.loads(schema.metadata[b"probestore"]) == {
        "version": 2,
        "classes": ["no match", "match"],
        "positive": 1,
        "balance": False,
        "alarm": None,
        "certifies_recall": False,
        "seed": 0,
        "layer": json.loads((tiny_run / "results.json").read_text())["layer"],
    }


def test_sweep_is_independent_of_a_concurrently_replaced_guard(tiny_run, tmp_path):
    directory = shutil.copytree(tiny_run, tmp_path / tiny_run.name, ignore=shutil.ignore_patterns("guard"))
    options = {"over": "target", "seeds": 1, "C": [1.0], "test": True}
    assert ps.sweep(directory, **options).equals(ps.sweep(tiny_run, **options))


def test_version_1_labels_take_the_settings_of_their_guard_unless_a_run_replaces_it(tmp_path, monkeypatch):
    directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    dataset, load_guard = read_dataset(directory), GuardArtifact.load
    assert dataset.guard_layer == json.loads((directory / "results.json").read_text())["layer"]
    assert {field.name: field.type for field in dataset.table.schema}.items() <= COLUMN_TYPES.items()
    assert dataset["labeled"].all()
    monkeypatch.setattr(GuardArtifact, "load", lambda path: (directory / LABELS_FILE).unlink() or load_guard(path))
    with pytest.raises(ps.InvalidInputError, match="a run replaced"):
        read_dataset(directory)


def test_truncated_or_newer_labels_file_is_refused(tiny_run, tmp_path):
    directory = shutil.copytree(tiny_run, tmp_path / "run")
    path = directory / LABELS_FILE
    pq.write_table(pq.read_table(path).replace_schema_metadata({"probestore": '{"version": 3}'}), path)
    with pytest.raises(ps.InvalidInputError, match="has version 3"):
        ps.sweep(directory)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ps.InvalidInputError, match=r"cannot read .*labels\.parquet"):
        ps.sweep(directory)


def test_cache_entries_have_the_specified_keys(tiny_run):
    entry = json.loads(next((tiny_run / "analysis" / "cells").iterdir()).read_text())
    setting_columns = "data model sweep method layer input position target C seeds in_guarantee train_rows judged_rows"
    gold_columns = {"correlation_with_correctness", "certified_accuracy_loss", "empirical_accuracy_loss"}
    metric_columns = [name + suffix for name in METRIC_COLUMNS if name not in gold_columns for suffix in ("", "_2sd")]
    assert list(entry) == ["checksum", "rows"]
    assert list(entry["rows"][0]) == setting_columns.split() + metric_columns
