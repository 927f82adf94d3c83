import json

import numpy as np
import pytest

from probestore import DriftMonitor, ProbestoreError
from testing.simulated_exits import find_first_alarm


def test_evidence_is_a_martingale_at_the_target():
    monitor = DriftMonitor(0.9)
    for is_correct in np.random.default_rng(0).random(300) < 0.88:
        successors = [DriftMonitor.from_dict(monitor.to_dict()) for _ in range(2)]
        successors[0].update(True)
        successors[1].update(False)
        assert 0.9 * successors[0].evidence + 0.1 * successors[1].evidence == pytest.approx(monitor.evidence)
        monitor.update(is_correct)


def test_false_alarms_are_rare_and_detection_is_fast():
    rng = np.random.default_rng(0)
    assert sum(find_first_alarm(rng, (0.9, 2000)) is not None for _ in range(60)) <= 6
    assert 4500 < np.median([find_first_alarm(rng, (0.93, 4500), (0.75, 2000)) for _ in range(21)]) <= 4650


def test_a_restored_monitor_equals_an_uninterrupted_one():
    audits = (np.random.default_rng(0).random(600) < 0.75).tolist()
    uninterrupted, restored = DriftMonitor(0.9), DriftMonitor(0.9)
    for is_correct in audits:
        uninterrupted.update(is_correct)
        restored = DriftMonitor.from_dict(json.loads(json.dumps(restored.to_dict())))
        restored.update(is_correct)
    assert uninterrupted.drifted and restored.to_dict() == uninterrupted.to_dict()
    with pytest.raises(ProbestoreError, match="not a saved drift monitor"):
        DriftMonitor.from_dict({"target": 0.9})
