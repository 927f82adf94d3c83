"""Builds tests/kernels/native and runs it: the CUDA sources on CPU threads, NEON under qemu, and the sanitizers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from probestore import _core

ROOT = Path(__file__).resolve().parents[2]
SANITIZE = "-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"


def run(*command):
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    return process.stdout.split()


def require_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


def build_self_test(name, *options):
    """The build directory is kept, so only what has changed is compiled again."""
    require_programs("cmake")
    build_directory = ROOT / "build" / name
    run("cmake", "-S", ROOT, "-B", build_directory, "-DPROBESTORE_CUDA=OFF", "-DPROBESTORE_SELF_TEST=ON", *options)
    run("cmake", "--build", build_directory, "--parallel", str(os.cpu_count()))
    return build_directory / "tests/kernels/native/self_test"


def test_cuda_sources_on_cpu_threads():
    assert run(build_self_test("self-test"), "cuda") == ["cuda"]


@pytest.mark.slow
def test_neon_under_qemu():
    require_programs("aarch64-linux-gnu-g++", "qemu-aarch64")
    cross = [
        "SYSTEM_NAME=Linux",
        "SYSTEM_PROCESSOR=aarch64",
        "CXX_COMPILER=aarch64-linux-gnu-g++",
        "BUILD_TYPE=Release",
    ]
    program = build_self_test("self-test-aarch64", *(f"-DCMAKE_{setting}" for setting in cross))
    assert run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, "cpu") == ["neon", "baseline"]


@pytest.mark.slow
def test_built_by_clang():
    require_programs("clang++")
    program = build_self_test("self-test-clang", "-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_BUILD_TYPE=Release")
    assert run(program, "cpu") == _core.cpu_targets()


@pytest.mark.slow
def test_clean_under_sanitizers():
    program = build_self_test("self-test-sanitized", SANITIZE)
    assert run(program, "cpu") == _core.cpu_targets()
    assert run(program, "cuda") == ["cuda"]
