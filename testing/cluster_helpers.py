import os
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user"]


def require_command(*command):
    """Skip the test unless the command exists and is allowed to run."""
    try:
        subprocess.run(command, check=True, capture_output=True)
    except OSError, subprocess.CalledProcessError:
        pytest.skip(f"cannot run `{shlex.join(command)}` here")


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)


def is_first_call(marker_path):
    """True for exactly one caller, in any process."""
    try:
        Path(marker_path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@dataclass
class ScriptedWorker:
    """A worker that calls the given functions for their effects, and reports each item with its process."""

    on_compute: object = id
    on_finish: object = id

    def compute(self, item):
        self.on_compute(item)
        return item

    def finish(self, item):
        self.on_finish(item)
        return item, os.getpid()
