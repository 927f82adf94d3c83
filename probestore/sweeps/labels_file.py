"""The format of a run's analysis/labels.parquet: its columns, and the keys of its metadata.

Version 2 has everything that a sweep needs, so a sweep that starts during a run cannot mix two runs' outputs.
Version 1 has no `version` key, and leaves some settings to the guard beside it.
"""

import io
import json
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from probestore.errors import InvalidInputError
from probestore.files import write_atomically
from probestore.guard import GuardArtifact
from probestore.store import Store
from probestore.sweeps.datasets import SweepDataset

LABELS_VERSION = 2
# A class is an index into `classes`, or -1 for none.
COLUMN_TYPES = {
    "row": pa.int64(),  # the index in the store
    "prompt": pa.int64(),  # the prompt's hash
    "split": pa.string(),
    "group": pa.int64(),  # the group's hash
    "independent": pa.bool_(),  # one random labeled row of each group
    "label": pa.int64(),
    "trainable": pa.bool_(),
    "paper": pa.bool_(),  # kept by the paper's filtered protocol
    "labeled": pa.bool_(),  # since version 2
    "failure": pa.bool_(),  # since version 2: the row counts towards an alarm's recall
    # The other columns are optional.
    "request_split": pa.string(),
    "gold": pa.int64(),
    "passes": pa.int64(),  # the completion's forward pass count
    "direct_label": pa.int64(),  # the class of the answer without reasoning
    "direct_score": pa.float64(),  # that answer's log probability
}
_METADATA_KEY = b"probestore"


def write_labels_file(path: Path, dataset: SweepDataset) -> None:
    metadata = {
        "version": LABELS_VERSION,
        "classes": dataset.classes,
        "positive": dataset.positive_class,
        "balance": dataset.is_balanced,
        "alarm": dataset.alarm_class,
        "certifies_recall": dataset.certifies_recall,
        "seed": dataset.split_seed,
        "layer": dataset.guard_layer,
    }
    fields = [(column, COLUMN_TYPES[column]) for column in dataset.table.column_names]
    schema = pa.schema(fields, {_METADATA_KEY: json.dumps(metadata)})
    pq.write_table(dataset.table.cast(schema), buffer := io.BytesIO())
    write_atomically(path, buffer.getvalue())


def read_labels_file(path: Path, name: str, store: Store, guard_directory: Path) -> SweepDataset:
    """Read the dataset `name`. `guard_directory` is read only for a version 1 file."""
    try:
        content = path.read_bytes()
        table = pq.read_table(pa.BufferReader(content))
        metadata = json.loads(table.schema.metadata[_METADATA_KEY])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInputError(f"cannot read {path} ({error}): repeat the run, which rewrites it") from None
    version = metadata.get("version", 1)
    if version > LABELS_VERSION:
        raise InvalidInputError(
            f"{path} has version {version}, and this probestore reads up to {LABELS_VERSION}: upgrade probestore"
        )
    dataset = SweepDataset(name, store, table, tuple(metadata["classes"]), metadata["positive"], metadata["balance"])
    if version == 1:
        guard = GuardArtifact.load(guard_directory)
        # A run deletes the labels before it replaces the guard, so unchanged labels belong to this guard.
        if not path.exists() or path.read_bytes() != content:
            raise InvalidInputError(f"a run replaced {path} while this sweep read it: start the sweep again")
        return _upgrade_version_1(dataset, guard)
    return replace(
        dataset,
        alarm_class=metadata["alarm"],
        certifies_recall=metadata["certifies_recall"],
        split_seed=metadata["seed"],
        guard_layer=metadata["layer"],
    )


def add_guard_settings(dataset: SweepDataset, guard: GuardArtifact) -> SweepDataset:
    return replace(
        dataset,
        alarm_class=guard.exit_heads[0].positive_class,
        certifies_recall=guard.certificate.metric == "recall",
        split_seed=guard.provenance.seed,
        guard_layer=guard.exit_heads[0].layer,
    )


def _upgrade_version_1(dataset: SweepDataset, guard: GuardArtifact) -> SweepDataset:
    dataset, behavior, targets = add_guard_settings(dataset, guard), guard.recipe.behavior, dataset["label"]
    columns = {
        # Version 1 does not distinguish an empty label from one that is no class.
        "labeled": (targets >= 0) | (behavior.source != "column"),
        "failure": (targets == dataset.alarm_class) & (dataset["trainable"] | behavior.counts_untrainable_failures),
    }
    return dataset.append_columns(**{column: values for column, values in columns.items() if column not in dataset})
