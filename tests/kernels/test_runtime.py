import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from probestore import ProbestoreError, _core, kernels
from probestore.kernels.runtime import get_thread_count
from tests.kernels.references import DISTRIBUTIONS


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)


def test_arrays_never_import_torch_and_the_target_can_be_chosen():
    process = run_python(
        """
import sys, numpy as np
from probestore import kernels
print(kernels.score(np.full((1, 2), 0x3F80, np.uint16), [[1, 2]], [4])[0, 0], kernels.conformal_quantile([5], 0.5))
print(kernels.get_backends()[0], "torch" in sys.modules)
""",
        PROBESTORE_CPU_TARGET="baseline",
    )
    assert process.stdout.split() == ["7.0", "5.0", "baseline", "False"], process.stderr


def test_an_unknown_target_is_refused():
    with pytest.raises(ProbestoreError, match=r"CPU target must be one of .*baseline.*not 'sse9'"):
        _core.set_cpu_target("sse9")


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    process = run_python(
        """
import os, signal, numpy as np
from probestore import kernels
work = lambda: kernels.score(np.ones((4000, 256), "f4"), np.ones((1, 256)), [0]).sum()
work()
if os.fork() == 0:
    signal.alarm(60)
    print(work(), flush=True)
    os._exit(0)
os.wait()
""",
        OMP_NUM_THREADS="2",
    )
    assert float(process.stdout) == 4000 * 256, process.stderr


def test_results_are_the_same_at_any_of_torchs_thread_counts():
    scores, correct = DISTRIBUTIONS["normal"](np.random.default_rng(0), 300_000)
    acts, weights, bias = scores.astype(np.float32).reshape(1000, 300), scores[:3000].reshape(10, 300), scores[:10]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            assert get_thread_count() == threads
            results.append(
                [
                    kernels.score(acts, weights, bias),
                    kernels.classify(acts, weights, bias),
                    kernels.lowest_threshold(scores, correct, 0.9),
                    kernels.kth_highest(scores, correct, range(1, 300_000, 999)),
                ]
            )
    finally:
        torch.set_num_threads(before)
    np.testing.assert_equal(results[1:], [results[0]] * 2)
    np.testing.assert_equal(kernels.score(acts, weights, bias, threads=3), results[0][0])
    with pytest.raises(ProbestoreError, match="threads must be a whole number"):
        kernels.score(acts, weights, bias, threads=0)
