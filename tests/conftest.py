import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from probestore import _core
from probestore.cli import main

# A process that finds no S3 credentials would otherwise ask the cloud's metadata address, which is off loopback.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the evaluation data is not beside the checkout")
    return directory


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    """A saved tiny Llama: 3 layers of width 32."""
    from testing.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_run(tiny_model_directory, tmp_path_factory):
    """The directory of a finished early-exit run on `generate_tiny_rows(1200)`. Copy it before changing it."""
    import probestore as ps
    from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows

    out = tmp_path_factory.mktemp("tiny-run")
    ps.run(
        build_tiny_recipe(), generate_tiny_rows(1200), tiny_model_directory, out, target=0.93, workers=1, device="cpu"
    )
    return out


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["probestore", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="module", params=_core.cpu_targets())
def cpu_target(request):
    """Runs a module's tests once for each instruction set that this machine has."""
    before = _core.cpu_target()
    _core.set_cpu_target(request.param)
    yield request.param
    _core.set_cpu_target(before)
