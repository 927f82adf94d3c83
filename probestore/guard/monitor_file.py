"""The JSON file that keeps a drift monitor's state between processes, and every key of it."""

import json
from pathlib import Path
from typing import Any

from probestore.calibration.drift import DriftMonitor
from probestore.errors import InvalidInputError
from probestore.files import check_overwritable, write_atomically

_MONITOR_FORMAT = "probestore-monitor"
_STATE_KEYS = ("target", "alpha", "certificate_id", "audits", "errors", "drifted_at", "bets")


def read_monitor_state(path: Path) -> dict[str, Any] | None:
    """None if `path` does not exist. A file written before `certificate_id` existed lacks that key."""
    check_overwritable(path, _MONITOR_FORMAT)
    if not path.exists():
        return None
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read the monitor state {path}: {error}") from None


def write_monitor_state(path: Path, monitor: DriftMonitor) -> None:
    state = monitor.to_dict()
    write_atomically(path, json.dumps({"format": _MONITOR_FORMAT} | {key: state[key] for key in _STATE_KEYS}).encode())
