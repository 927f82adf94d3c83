"""Tensors on a GPU against the CPU kernels.

Without a GPU, a CPU tensor that says it is on one takes the same Python path, down to the torch operations that
serve a build without CUDA.
"""

import numpy as np
import pytest
import torch

from probestore import ProbestoreError, kernels
from probestore.kernels import gpu_scoring, gpu_search
from tests.kernels.references import DISTRIBUTIONS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("rows", "width", "probes", "classes"),
    [(0, 8, 1, 1), (1, 576, 1, 1), (50_001, 36, 1, 3), (67, 4096, 8, 1), (130, 1027, 3, 5), (19, 64, 128, 2)],
)
def test_scores_match_the_cpu(to_gpu, dtype, rows, width, probes, classes):
    # Small whole numbers add exactly in any order, so even ties between classes must agree.
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, width + 4), (probes, classes, width), (probes, classes)
    acts, weights, bias = (torch.randint(-4, 5, shape, generator=generator).to(dtype) for shape in shapes)
    acts[3:4, 5] = torch.nan
    for columns, indices in ((slice(width), None), (slice(1, width + 1), torch.arange(rows).flip(0)[::2])):
        cpu_acts, on_device = acts[:, columns], to_gpu(acts)[:, columns]
        flat = weights.flatten(0, 1), bias.flatten()
        actual = [
            kernels.score(on_device, *map(to_gpu, flat), indices),
            *kernels.classify(on_device, weights, bias, indices),
        ]
        expected = [kernels.score(cpu_acts, *flat, indices), *kernels.classify(cpu_acts, weights, bias, indices)]
        assert all(result.is_cuda for result in actual)
        np.testing.assert_equal([result.cpu().numpy() for result in actual], [result.numpy() for result in expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("distribution", "rows"), [*((name, 100_001) for name in DISTRIBUTIONS), ("normal", 0)])
def test_searches_match_the_cpu(to_gpu, distribution, rows, dtype):
    scores, correct = DISTRIBUTIONS[distribution](np.random.default_rng(0), rows)
    scores = scores.astype(dtype)
    on_device = to_gpu(torch.from_numpy(scores)), to_gpu(torch.from_numpy(correct))
    np.testing.assert_equal(kernels.conformal_quantile(on_device[0], 0.1), kernels.conformal_quantile(scores, 0.1))
    for search, levels in [
        (kernels.lowest_threshold, [0.8, 0.9]),
        (kernels.kth_highest, np.arange(1, rows, 999)),
        (kernels.counts_at, scores[:50]),
    ]:
        np.testing.assert_equal(search(*on_device, levels), search(scores, correct, levels))


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (500, 2), (3000, 7)])
def test_columns_match_the_cpu(to_gpu, monkeypatch, rows, columns, is_sorted):
    monkeypatch.setattr(gpu_search, "MAX_BATCH_SCORES", 10_000)
    monkeypatch.setattr(gpu_search, "MAX_SORTED_ROWS", rows if is_sorted else 0)
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(rows, columns)).astype(np.float32).round(2)
    device_scores, labels = to_gpu(torch.from_numpy(scores)), rng.normal(size=scores.shape) < scores
    alphas = [0, 0.1, 0.6]
    np.testing.assert_equal(
        kernels.conformal_quantile(device_scores, alphas), kernels.conformal_quantile(scores, alphas)
    )
    for correct in (labels, labels[:, 0]):
        for search, levels in [
            (kernels.lowest_threshold, [0, 0.8, 1]),
            (kernels.kth_highest, [rows, 1]),
            (kernels.counts_at, scores[:5]),
            (kernels.counts_at, [0.1, -np.inf, 1e300]),
        ]:
            np.testing.assert_equal(search(device_scores, correct, levels), search(scores, correct, levels))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_matrix_products_have_float32_accuracy_at_any_scale(to_gpu, monkeypatch, dtype):
    monkeypatch.setattr(gpu_scoring, "MIN_PRODUCTS", 1)
    monkeypatch.setattr(gpu_scoring, "MAX_BLOCK_ELEMENTS", 10_000)
    generator, scales = torch.Generator().manual_seed(0), torch.logspace(-20, 20, 21)
    acts, weights, bias = (torch.randn(shape, generator=generator) for shape in [(400, 100), (21, 100), (21,)])
    acts, weights, bias = acts.to(dtype), weights * scales[:, None] / 10, bias * scales
    expected, arguments = acts.double() @ weights.double().T + bias, (to_gpu(acts), to_gpu(weights), to_gpu(bias))
    kernels.score(*arguments, batch_invariant=True)
    assert not gpu_scoring.MATMUL_SCORING.is_enabled
    for rows in (None, torch.arange(400).flip(0)):
        actual = kernels.score(*arguments, rows).cpu()
        assert ((actual - (expected if rows is None else expected[rows])).abs() / scales).max() < 3e-6
    assert list(gpu_scoring.MATMUL_SCORING.is_enabled.values()) == [True]
    with pytest.raises(ProbestoreError, match="weights must have shape"):
        kernels.score(acts, weights[:, 1:], bias)


@pytest.mark.parametrize("has_sample", [False, True])
def test_quantiles_and_top_scores_match_a_sort(to_gpu, has_sample):
    scores = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32)
    scores[:, 1], scores[:2, 2] = scores[:, 1].round(), [np.inf, -np.inf]
    batches = to_gpu(torch.from_numpy(scores)).split(1300)
    sample = batches[0] if has_sample else None
    actual = kernels.compute_quantiles(lambda summarize: [summarize(batches)], [0, 0.5, 0.99, 1], 3, sample=sample)
    np.testing.assert_equal(actual, np.sort(scores, 0)[[0, 2499, 4949, 4999]])
    top = kernels.TopScores(20, 3)
    for index, batch in enumerate(batches):
        top.add(batch, 1300 * index)
    np.testing.assert_equal(top.indices, np.argsort(-scores, 0, kind="stable")[:20].T)
    with_nan = to_gpu(torch.tensor([[1, -torch.nan, 2]]))
    with pytest.raises(ProbestoreError, match="NaN, but 1 of 3"):
        kernels.compute_quantiles(lambda summarize: [summarize([with_nan])], 0.5, 3)
    with pytest.raises(ProbestoreError, match="NaN, but 1 of 3"):
        top.add(with_nan, 0)


def test_nan_and_mixed_devices_are_errors(to_gpu):
    for nan in (torch.nan, -torch.nan):
        for shape in [(2,), (9000,), (9000, 3)]:
            scores = torch.ones(shape)
            scores.view(-1)[1] = nan
            with pytest.raises(ProbestoreError, match="scores must not be NaN, but 1 of"):
                kernels.conformal_quantile(to_gpu(scores), 0.5)
    with pytest.raises(ProbestoreError, match="weights must be on cpu"):
        kernels.score(torch.ones(1, 2), to_gpu(torch.ones(1, 2)), [0])


@pytest.mark.gpu
def test_a_score_depends_on_its_row_and_probe_alone():
    acts, weights, bias = torch.randn(99, 4096).bfloat16().cuda(), torch.randn(20, 4096), torch.randn(20)
    whole = kernels.score(acts, weights, bias)
    torch.testing.assert_close(whole.cpu(), kernels.score(acts.cpu(), weights, bias), rtol=0, atol=1e-3)
    for probes in (1, 3):
        assert torch.equal(kernels.score(acts[7:8], weights[:probes], bias[:probes]), whole[7:8, :probes])


@pytest.mark.gpu
def test_work_is_queued_on_the_callers_stream_and_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    acts, weights, bias = (torch.zeros(shape, device=device) for shape in [(1000, 64), (1, 64), (1,)])
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(200_000_000)  # A kernel on any other stream would overtake this and see zeros.
        assert (kernels.score(acts.add_(1), weights.add_(1), bias) == 64).all()
    assert (kernels.score(acts, weights, bias) == 64).all()
