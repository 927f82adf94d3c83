import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import probestore as ps
from probestore.guard import GuardArtifact, Result
from testing.tiny_runs import generate_tiny_rows, write_rows

FIXTURE = Path(__file__).parent / "fixtures/v1"


@pytest.fixture
def drifted_state():
    monitor = ps.Guard.load(FIXTURE, lazy=True).monitor
    while not monitor.update(False):
        pass
    return json.loads(json.dumps(monitor.to_dict()))


def test_a_state_stays_with_its_certificate(drifted_state):
    assert ps.Guard.load(FIXTURE, lazy=True, monitor=drifted_state).monitor.to_dict() == drifted_state


@pytest.mark.parametrize("change", [{"threshold": 9.0}, {"target": 0.5}])
def test_a_recalibrated_guard_discards_the_state(drifted_state, change, caplog):
    saved = GuardArtifact.load(FIXTURE)
    guard = ps.Guard(replace(saved, certificate=replace(saved.certificate, **change)), monitor=drifted_state)
    assert not guard.monitor.drifted and guard.monitor.audits == 0 and "another certificate" in caplog.text


def test_a_state_without_a_certificate_id_is_adopted(drifted_state):
    earlier_state = {key: value for key, value in drifted_state.items() if key != "certificate_id"}
    assert ps.Guard.load(FIXTURE, lazy=True, monitor=earlier_state).monitor.to_dict() == drifted_state


def test_the_state_is_saved_before_each_result_and_on_sigterm(cli, tmp_path, monkeypatch):
    state_path, saved_audit_counts = tmp_path / "state.json", []

    def stream(guard, *_, **__):
        for _ in range(2):
            guard.monitor.update(True)
            yield Result("", False, None, 0.0, 0)
            saved_audit_counts.append(json.loads(state_path.read_text())["audits"])
        guard.monitor.update(True)
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ps.Guard, "stream", stream)
    rows_path, handler = write_rows(tmp_path / "rows.jsonl", generate_tiny_rows(3)), signal.getsignal(signal.SIGTERM)
    code, output, _ = cli("generate", FIXTURE, rows_path, "--monitor", state_path)
    assert (code, len(output.splitlines()), saved_audit_counts) == (143, 2, [1, 2])
    assert json.loads(state_path.read_text())["audits"] == 3 and signal.getsignal(signal.SIGTERM) == handler


def test_a_corrupt_state_file_is_named_and_kept(cli, tmp_path):
    (state_path := tmp_path / "state.json").write_text(text := '{"format": "probestore-monitor", "tar')
    code, _, errors = cli(
        "generate", FIXTURE, write_rows(tmp_path / "rows.jsonl", generate_tiny_rows(3)), "--monitor", state_path
    )
    assert code == 1 and "state.json" in errors and state_path.read_text() == text
