"""Observes every state that a process which is killed can leave on disk."""

import os
import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def call_around_file_operations(callback):
    """Call `callback` before and after each rename and deletion, the only operations that change a published file."""
    is_in_callback = False

    def call_back():
        nonlocal is_in_callback
        if not is_in_callback:
            is_in_callback = True
            try:
                callback()
            finally:
                is_in_callback = False

    def wrap(operation):
        def wrapper(*arguments, **options):
            call_back()
            operation(*arguments, **options)
            call_back()

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, wrap(getattr(os, name)))
        yield


def snapshot_kill_states(action, directory, snapshot_root):
    """Run `action`, and copy `directory` at each file operation. Like SIGKILL, a copy sees no cleanup handler run."""
    snapshots = []

    def take_snapshot():
        snapshots.append(shutil.copytree(directory, snapshot_root / str(len(snapshots))))

    with call_around_file_operations(take_snapshot):
        action()
    return snapshots
