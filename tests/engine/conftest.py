import pytest

from testing import gpu_mock


@pytest.fixture
def gpu_path(monkeypatch):
    """Engines that are created in the test take the GPU path, on a CPU."""
    gpu_mock.install(monkeypatch)
