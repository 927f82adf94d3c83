import numpy as np
import pytest
import torch

import probestore as ps
from probestore.guard import ExitHead
from probestore.probes import LinearProbe
from testing.device_emulation import DEVICES, HostCopyLog, treat_tensors_as_cuda
from testing.tiny_runs import generate_tiny_rows

HEADS = [((0, 1), None), ((0, 2, 3), None), ((-1, 0, 1), None), ((0, 1), 1), ((-1, 0, 1, 2), 1), ((-1, 1), 1)]


def predict_by_definition(head, states):
    """Each row's likeliest class other than -1 and the positive one, and the margin of the asserted class."""
    for logits in head.probe.logits(states.bfloat16()):
        logit_by_class = dict(zip(head.probe.classes, logits.tolist(), strict=True))
        candidates = [label for label in logit_by_class if label not in (-1, head.positive_class)]
        predicted = max(candidates, key=logit_by_class.get, default=0)
        logit = logit_by_class.pop(predicted if head.positive_class is None else head.positive_class)
        yield predicted, (logit - max(logit_by_class.values())) * head.scale + head.offset


@pytest.mark.parametrize("device", [None, *DEVICES])
@pytest.mark.parametrize(("classes", "positive_class"), HEADS)
def test_states_are_scored_on_their_device_with_one_copy(classes, positive_class, device, monkeypatch):
    rng, logit_count = np.random.default_rng(0), 1 if len(classes) == 2 else len(classes)
    probe = LinearProbe(rng.normal(size=(logit_count, 48)), rng.normal(size=logit_count), classes)
    head = ExitHead(probe, 0, "bfloat16", positive_class, scale=1.5, offset=-0.25)
    states = torch.tensor(rng.normal(size=(50, 48)), dtype=torch.float32)
    expected_classes, expected_scores = zip(*predict_by_definition(head, states[1:]), strict=True)
    states[0, 0] = torch.nan
    if device == "cpu":
        treat_tensors_as_cuda(monkeypatch)
    head.predict_states(states := states.to(device or "cpu"))  # A GPU kernel may check itself on first use.
    with HostCopyLog() as log:
        predicted, scores = head.predict_states(states)
        device_results = head.score_on_device(states)
    assert device is None or (log.sizes == [100] and {result.device for result in device_results} == {states.device})
    assert predicted[1:].tolist() == list(expected_classes) and scores.dtype == np.float32
    np.testing.assert_allclose(scores, [-np.inf, *expected_scores], atol=1e-3)
    assert [result.tolist() for result in device_results] == [result.tolist() for result in head.score_states(states)]
    assert device_results[0].tolist() == (predicted.tolist() if positive_class is None else [positive_class] * 50)
    assert [head.score_states(state[None])[1][0] for state in states] == scores.tolist()


@pytest.mark.gpu
def test_a_guard_on_a_gpu_makes_the_decisions_of_the_cpu(tiny_run):
    rows = generate_tiny_rows(100, seed=4)
    expected, actual = (ps.Guard.load(tiny_run / "guard", device=device).generate(rows) for device in ("cpu", "cuda"))
    np.testing.assert_allclose([result.score for result in actual], [result.score for result in expected], atol=0.1)
    assert sum(first.exited != second.exited for first, second in zip(actual, expected, strict=True)) <= 2
