"""The cache of finished trials. A file is named by a hash of the trial's inputs, and holds `checksum` and `rows`."""

import hashlib
import json
from pathlib import Path
from typing import Any

from probestore.files import write_atomically
from probestore.sweeps.metrics import METRIC_COLUMNS
from probestore.sweeps.trials import Trial

# Increase it whenever the same inputs would give other rows.
CACHE_VERSION = 4


def get_cache_path(directory: Path, trial: Trial) -> Path:
    config = trial.config
    key = {
        "version": CACHE_VERSION,
        "metrics": METRIC_COLUMNS,
        "sweep": config.sweep,
        "method": config.method,
        "layer": config.layer,
        "input": config.input,
        "position": config.position,
        "train_size": config.train_size,
        "targets": config.targets,
        "seeds": trial.seed_count,
        "C": trial.c_values,
        "confidence": trial.confidence,
        "datasets": [dataset.fingerprint for dataset in (trial.dataset, *trial.source_datasets)],
    }
    return directory / f"{_hash_json(key)[:24]}.json"


def write_cached_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    write_atomically(path, json.dumps({"checksum": _hash_json(rows), "rows": rows}).encode())


def read_cached_rows(path: Path) -> list[dict[str, Any]] | None:
    """None if the file is missing or corrupt, so that its trial runs again."""
    try:
        entry = json.loads(path.read_bytes())
        return entry["rows"] if entry["checksum"] == _hash_json(entry["rows"]) else None
    except OSError, ValueError, KeyError, TypeError:
        return None


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
