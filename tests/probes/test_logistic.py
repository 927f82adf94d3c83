import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from probestore.errors import InvalidInputError
from probestore.kernels import launch, lbfgs
from probestore.probes import LinearProbe, fit_probes
from testing.device_emulation import DEVICES, HostCopyLog, treat_tensors_as_cuda
from testing.logistic_reference import compute_objective, fit_scikit_learn_path, generate_synthetic_rows


def generate_constant_channels():
    x, y = generate_synthetic_rows(200, 24)
    x[:, 4], x[:, 5] = 0.0, 25_000.0
    x[:150, 6] = 3.0  # constant in the first mask alone
    return x, y


def generate_large_mean():
    x, y = generate_synthetic_rows(200, 24)
    return x.float() + 3000 * x.float().std(0), y


def generate_outlier_row():
    x, y = generate_synthetic_rows(200, 24)
    x[-1, 7] = 25_000.0
    return x, y


ILL_CONDITIONED_CASES = {
    "a large mean": generate_large_mean,
    "plain": lambda: generate_synthetic_rows(200, 24),
    "separable": lambda: generate_synthetic_rows(200, 8, noise=0),
    "constant channels": generate_constant_channels,
    "an outlier outside one mask": generate_outlier_row,
    "more channels than rows": lambda: generate_synthetic_rows(40, 300),
    "five classes": lambda: generate_synthetic_rows(200, 24, class_count=5),
    "separable classes": lambda: generate_synthetic_rows(60, 100, class_count=3),
}


def test_a_mapped_file_is_fitted_without_a_copy(tmp_path, monkeypatch):
    x, y = generate_synthetic_rows(300, 24)
    np.save(tmp_path / "x.npy", x.half().numpy())
    mapped, data_pointers, launch = np.load(tmp_path / "x.npy", mmap_mode="r"), set(), lbfgs.launch
    monkeypatch.setattr(
        lbfgs, "launch", lambda *arguments: data_pointers.add(arguments[1].data_ptr()) or launch(*arguments)
    )
    (probe,) = fit_probes(mapped, y)
    assert data_pointers == {mapped.ctypes.data}
    assert (probe.decide(x)[0] == y).mean() > 0.8


@pytest.mark.parametrize("classes", [2, 5])
def test_a_fit_does_not_depend_on_the_threads_or_the_order_of_c_values(classes, monkeypatch):
    x, y = generate_synthetic_rows(1500, 70, classes)
    masks = [np.arange(1500) % 3 > 0, np.arange(1500) < 700]
    expected = fit_probes(x, y, [0.01, 1.0], masks)
    for module in (lbfgs, launch):
        monkeypatch.setattr(module, "get_thread_count", lambda threads=None: 3)
    for probe, index in zip(fit_probes(x, y, [1.0, 0.01, 1.0], masks), [1, 0, 1, 3, 2, 3], strict=True):
        assert np.array_equal(probe.weights, expected[index].weights)


@pytest.mark.parametrize("name", ILL_CONDITIONED_CASES)
def test_reaches_the_optimum_for_each_mask_and_c_value(name, cpu_target):
    x, y = ILL_CONDITIONED_CASES[name]()
    order = np.arange(len(x))
    masks, c_values = [order < 0.75 * len(x), order % 3 > 0], (0.001, 1.0, 1000.0)
    probes = iter(fit_probes(x, y, c_values, masks))
    for mask in masks:
        rows = x.double().numpy()[mask], y[mask]
        for C, reference in zip(
            c_values, fit_scikit_learn_path(*rows, c_values, solver="newton-cg", tol=1e-9), strict=True
        ):
            assert compute_objective(next(probes), *rows, C) == pytest.approx(
                compute_objective(reference, *rows, C), rel=1e-4
            )


def test_a_long_regularization_path_converges_on_separable_rows():
    (x, y), c_values = generate_synthetic_rows(1500, 32, noise=0), (0.01, 0.03, 0.1, 1.0, 100.0, 1e4)
    rows = x.double().numpy(), y
    reference = fit_scikit_learn_path(*rows, c_values, solver="newton-cg", tol=1e-10)
    for actual, expected, C in zip(fit_probes(x, y, c_values), reference, c_values, strict=True):
        assert compute_objective(actual, *rows, C) == pytest.approx(compute_objective(expected, *rows, C), rel=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_balancing_matches_scikit_learn(classes):
    x, y = generate_synthetic_rows(300, 10, classes)
    mask = (y > 0) | (np.arange(300) < 60)
    (actual,) = fit_probes(x, y, 0.1, [mask], balanced=True)
    (expected,) = fit_scikit_learn_path(x.double().numpy()[mask], y[mask], (0.1,), class_weight="balanced", tol=1e-9)
    np.testing.assert_allclose(actual.probabilities(x), expected.probabilities(x), atol=1e-3)


def test_rows_outside_the_masks_are_not_read():
    x, y = generate_synthetic_rows(100, 12)
    mask, corrupted, labels = np.arange(100) < 70, x.clone(), y.astype(object)
    corrupted[70:], labels[70:] = torch.nan, None
    (unmasked,), (masked,) = fit_probes(x[:70], y[:70]), fit_probes(corrupted, labels, masks=[mask])
    assert np.array_equal(unmasked.weights, masked.weights)
    assert np.array_equal(unmasked.bias, masked.bias)


def test_each_probe_has_the_classes_of_its_mask():
    x, y = generate_synthetic_rows(120, 12, class_count=3)
    names = np.array(["a", "b", "c"])[y]
    probes = fit_probes(x, names, [1.0, 0.1], [y != 1, y >= 0, y != 1])
    assert [probe.classes for probe in probes[::2]] == [("a", "c"), ("a", "b", "c"), ("a", "c")]


def test_a_channel_of_rounding_noise_gets_no_weight():
    x, y = generate_synthetic_rows(100, 6)
    x = x.double().numpy()
    x[:, 3] = np.where(y == 1, 0.1 + 0.2, 0.3)
    x[:, 4] = np.where(y == 1, 1000, np.nextafter(np.float32(1000), np.float32(0)))
    assert not fit_probes(x, y)[0].weights[0, 3:5].any()


def test_constant_features_give_the_class_frequencies():
    (probe,) = fit_probes(np.ones((10, 3)), [0] * 8 + [1] * 2)
    np.testing.assert_allclose(probe.probabilities(np.ones((1, 3))), [[0.8, 0.2]], atol=1e-3)


def test_any_layout_is_accepted_and_not_modified():
    x, y = generate_synthetic_rows(60, 8)
    array = x.float().numpy()
    (expected,) = fit_probes(x, y)
    frozen = np.broadcast_to(array, array.shape)
    for features in (frozen, np.asfortranarray(array), array.astype(">f8"), array.tolist(), x.float().requires_grad_()):
        with torch.autocast("cpu"):
            (probe,) = fit_probes(features, torch.from_numpy(y))
        np.testing.assert_allclose(probe.logits(features), expected.logits(x), atol=1e-3)
    assert np.array_equal(array, x.float().numpy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.array([[0.0], [1.0], [np.nan], [2.0]])}, "row 2"),
        ({"x": np.array([[0.0], [np.inf], [1.0], [2.0]])}, "row 1"),
        ({"x": np.zeros(4)}, r"\[rows, width\]"),
        ({"x": [["a"]] * 4}, "numbers"),
        ({"y": [0, 1]}, "each of the 4 rows"),
        ({"y": [1, 1, 1, 1]}, "two classes"),
        ({"y": [0, 1, np.nan, 1]}, "no label"),
        ({"y": np.array([0, "a", 0, "a"], dtype=object)}, "mixes"),
        ({"C": [1.0, 0.0]}, "C must"),
        ({"masks": [[0, 1, 2, 3]]}, "boolean"),
        ({"masks": [[True, False, True, False]]}, "mask 0"),
    ],
)
def test_invalid_input_is_named(change, message):
    with pytest.raises(InvalidInputError, match=message):
        fit_probes(**{"x": np.arange(4.0)[:, None], "y": [0, 1, 0, 1]} | change)


def test_margins_are_logit_differences():
    x = np.array([[3.0, 1.0, 0.0], [0.0, 40.0, 90.0]], dtype=np.float32)
    multiclass_probe = LinearProbe(np.eye(3), np.zeros(3), ("a", "b", "c"))
    assert np.array_equal(multiclass_probe.decide(x), [[0, 2], [2, 50]])
    assert multiclass_probe.margin_for(x, 1).tolist() == [-2, -50]
    binary_probe = LinearProbe([[-1, 1, 0]], [0], ("no", "yes"))
    assert np.array_equal(binary_probe.decide(torch.tensor(x).bfloat16()), [[0, 1], [2, 40]])
    assert binary_probe.margin_for(x, 0).tolist() == [2, -40]


def test_a_probe_owns_its_arrays_even_after_pickling():
    weights = np.ones((1, 2), dtype=np.float32)
    probe = LinearProbe(weights, np.zeros(1), np.array([0, 1]))
    weights[:] = 5
    for copy in (probe, pickle.loads(pickle.dumps(probe))):
        assert copy.weights.tolist() == [[1, 1]]
        assert not copy.weights.flags.writeable


@pytest.mark.parametrize("parts", [([[1.0]], [0], "abc"), ([[np.nan]], [0], "ab"), ([[1.0]], [0], "aa")])
def test_a_malformed_probe_is_refused(parts):
    with pytest.raises(InvalidInputError):
        LinearProbe(*parts)


def test_slow_libraries_are_not_imported():
    script = "import sys; from probestore.probes import calibrate, fit_probes, operating_point\n"
    script += "assert not {'sklearn', 'scipy.stats', 'ray', 'zarr'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [2, 4])
def test_a_gpu_finds_the_same_probe(classes):
    x, y = generate_synthetic_rows(500, 64, classes)
    (on_cpu,), (on_gpu,) = fit_probes(x, y, 0.1), fit_probes(x.cuda(), y, 0.1)
    np.testing.assert_allclose(on_gpu.probabilities(x.cuda()), on_cpu.probabilities(x), atol=5e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("class_count", [2, 4])
def test_results_stay_on_the_device_on_request(device, class_count, monkeypatch):
    x, y = generate_synthetic_rows(200, 64, class_count)
    (probe,) = fit_probes(x, y, 0.1)

    def call_methods(x, **options):
        results = probe.logits(x, **options), probe.margin_for(x, 1, **options), probe.probabilities(x, **options)
        return [*probe.decide(x, **options), *results]

    expected, features = call_methods(x), x.to(device)
    if device == "cpu":
        treat_tensors_as_cuda(monkeypatch)
    arrays = call_methods(features)
    with HostCopyLog() as log:
        tensors = call_methods(features, on_device=True)
    assert log.sizes == [] and {tensor.device for tensor in tensors} == {features.device}
    for tensor, array, expected_array in zip(tensors, arrays, expected, strict=True):
        assert isinstance(array, np.ndarray)
        np.testing.assert_allclose(tensor.cpu().numpy(), array, rtol=1e-9)
        np.testing.assert_allclose(array, expected_array, atol=1e-3)
