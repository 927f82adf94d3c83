import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import probestore as ps
from probestore.guard import GuardArtifact, Result
from probestore.guard.monitor_file import write_monitor_state
from probestore.guard.outcomes import encode_result

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_guard_written_in_version_1_still_decides_the_same():
    guard, expected = ps.Guard.load(FIXTURES / "v1", lazy=True), json.loads((FIXTURES / "v1.json").read_text())
    decisions = guard.decide(torch.tensor(expected["states"]))
    assert [[decision.exited, decision.label] for decision in decisions] == expected["decisions"]
    assert {decision.exited for decision in decisions} == {True, False}
    np.testing.assert_allclose([decision.score for decision in decisions], expected["scores"], atol=1e-4)
    assert guard.certificate.to_dict() == expected["certificate"]


def test_saving_a_version_1_guard_loses_nothing(tmp_path):
    ps.Guard.load(FIXTURES / "v1", lazy=True).saved.save(tmp_path)
    assert json.loads((tmp_path / "guard.json").read_text()) == json.loads((FIXTURES / "v1/guard.json").read_text())


@pytest.mark.parametrize("is_version_1", [False, True])
def test_the_manual_lists_every_key(is_version_1, tiny_run):
    key_table = (Path(__file__).parents[2] / "docs/guard.md").read_text().partition("## The files")[2]
    directory = FIXTURES / "v1" if is_version_1 else tiny_run / "guard"
    assert re.findall(r"^\| `(\w+)` \|", key_table, re.MULTILINE) == list(
        json.loads((directory / "guard.json").read_text())
    )


def test_a_new_guard_has_the_keys_of_format_2_and_round_trips(tiny_run, tmp_path):
    GuardArtifact.load(tiny_run / "guard").save(tmp_path)
    for name in ("guard.json", "probe.safetensors"):
        assert (tmp_path / name).read_bytes() == (tiny_run / "guard" / name).read_bytes()
    metadata, version_1 = (json.loads((path / "guard.json").read_text()) for path in (tmp_path, FIXTURES / "v1"))
    added_keys = {
        "model": ["state_hashes", "split_special_tokens"],
        "splits": ["covers_requests"],
        "seals": ["rendering"],
    }
    for section in ("certificate", "model", "splits", "seals"):
        assert list(metadata[section]) == [*version_1[section], *added_keys.get(section, [])]
    assert list(metadata["looks"][0]) == list(version_1["looks"][0]) and metadata["version"] == 2
    tensor_names = {"prefix", "canary_states", "fitted", "calibrated", "weights.0", "bias.0"}
    assert safetensors.numpy.load_file(tmp_path / "probe.safetensors").keys() == tensor_names


def test_the_monitor_file_and_a_result_line_have_fixed_keys(tmp_path):
    write_monitor_state(tmp_path / "state.json", ps.DriftMonitor(0.9, certificate_id="id"))
    assert (tmp_path / "state.json").read_text() == (
        '{"format": "probestore-monitor", "target": 0.9, "alpha": 0.05, "certificate_id": "id", "audits": 0, '
        '"errors": 0, "drifted_at": null, "bets": [0.0, 0.0, 0.0, 0.0, 0.0]}'
    )
    assert encode_result(Result("a\n", False, None, -np.inf, 2)) == (
        '{"text": "a\\n", "exited": false, "label": null, "score": null, "tokens_generated": 2}'
    )
