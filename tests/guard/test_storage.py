import os
from dataclasses import replace
from pathlib import Path

import pytest

from probestore import ProbestoreError
from probestore.files import lock_directory
from probestore.guard import GuardArtifact
from testing.fault_injection import snapshot_kill_states

GUARD_FILES = ["guard.json", "probe.safetensors"]


@pytest.fixture(scope="module")
def guards():
    """Three guards that differ in both files, as recalibration makes them."""
    guard = GuardArtifact.load(Path(__file__).parent / "fixtures/v1")
    return [
        replace(
            guard,
            certificate=replace(guard.certificate, threshold=float(index)),
            provenance=replace(guard.provenance, calibrated_hashes=guard.provenance.calibrated_hashes[index:]),
        )
        for index in range(3)
    ]


def load_id(directory):
    return GuardArtifact.load(directory).certificate_id


def test_any_two_consecutive_kills_leave_one_whole_guard(guards, tmp_path):
    first, second, third = guards
    first.save(directory := tmp_path / "guard")
    snapshots = snapshot_kill_states(lambda: second.save(directory), directory, tmp_path / "first-kill")
    assert set(map(load_id, snapshots)) == {first.certificate_id, second.certificate_id}
    for index, snapshot in enumerate(snapshots):
        expected = {load_id(snapshot), third.certificate_id}
        states = snapshot_kill_states(lambda path=snapshot: third.save(path), snapshot, tmp_path / f"kill-{index}")
        assert set(map(load_id, states)) == expected
        assert sorted(name for name in os.listdir(snapshot) if not name.startswith(".")) == GUARD_FILES


@pytest.mark.parametrize("read_index", [0, 1])
def test_a_reader_repeats_a_read_that_a_writer_overtakes(guards, tmp_path, monkeypatch, read_index):
    guards[0].save(tmp_path)
    read_bytes, paths = Path.read_bytes, []

    def save_then_read(path):
        paths.append(path)
        if len(paths) == read_index + 1:
            guards[1].save(tmp_path)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", save_then_read)
    assert load_id(tmp_path) == guards[1].certificate_id


def test_a_concurrent_writer_is_detected(guards, tmp_path):
    guards[0].save(tmp_path)
    with lock_directory(tmp_path), pytest.raises(ProbestoreError, match="another probestore command"):
        guards[1].save(tmp_path)
    guards[1].save(tmp_path, replaces=guards[0])
    with pytest.raises(ProbestoreError, match="replaced the guard"):
        guards[2].save(tmp_path, replaces=guards[0])
    assert load_id(tmp_path) == guards[1].certificate_id
