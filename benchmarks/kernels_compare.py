"""Builds a git revision, times its kernels in alternation with the installed ones, and marks changes beyond the noise.

python -m benchmarks.kernels_compare REVISION

It prints a Markdown table, and saves it as build/benchmarks/kernels-compare.md. No timing affects the exit status.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
OUTPUT_PATH = ROOT / "build/benchmarks/kernels-compare.md"

# Memory layout makes a process consistently faster or slower, so the unit of measurement is a new pair of processes.
PAIR_COUNT, ROUND_COUNT = 10, 10
T_QUANTILE = 4.781  # Student's t with PAIR_COUNT - 1 degrees of freedom, for a two-sided interval of 99.9%
MIN_MARKED_CHANGE = 0.05  # Code alignment alone moves a kernel's time by a few percent.


class Comparison(NamedTuple):
    ratio: float  # of the head's time to the base's
    noise: float  # the confidence interval's relative half-width
    verdict: str


def compare_times(base_seconds: Sequence[float], head_seconds: Sequence[float]) -> Comparison:
    log_ratios = [math.log(head / base) for base, head in zip(base_seconds, head_seconds, strict=True)]
    mean, half_width = statistics.mean(log_ratios), T_QUANTILE * statistics.stdev(log_ratios) / len(log_ratios) ** 0.5
    is_marked = abs(mean) > max(half_width, math.log1p(MIN_MARKED_CHANGE))
    return Comparison(math.exp(mean), math.expm1(half_width), ("**slower**" if mean > 0 else "faster") * is_marked)


def build_revision(commit: str) -> Path:
    """Installs the commit's package, without CUDA or dependencies, in a directory that later runs reuse."""
    package_directory = ROOT / "build/revisions" / commit
    if not package_directory.exists():
        with tempfile.TemporaryDirectory() as temporary_directory:
            archive_path, target = Path(temporary_directory, "source.tar.gz"), Path(temporary_directory, "site")
            subprocess.run(["git", "archive", "--prefix=source/", "-o", archive_path, commit], cwd=ROOT, check=True)
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
            subprocess.run([*command, "-Ccmake.define.PROBESTORE_CUDA=OFF", archive_path], check=True)
            shutil.move(target, package_directory)
    return package_directory


def start_worker(package_directory: Path | None) -> subprocess.Popen[str]:
    # -S keeps an editable install's import hook from overriding PYTHONPATH.
    options, paths = (["-S"], [str(package_directory), *sys.path]) if package_directory else ([], sys.path)
    environment = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", *options, str(ROOT / "benchmarks/kernels_cases.py")]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | environment)


def read_reply(worker: subprocess.Popen[str], request: str | None = None) -> str:
    assert worker.stdin and worker.stdout
    if request:
        print(request, file=worker.stdin, flush=True)
    if not (reply := worker.stdout.readline()):
        raise SystemExit(f"a benchmark worker exited with status {worker.wait()}")
    return reply.rstrip("\n")


def time_revisions(base_directory: Path) -> dict[str, tuple[list[float], list[float]]]:
    """For each case, the base's and the head's shortest seconds in each pair of processes."""
    seconds: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for pair_index in range(PAIR_COUNT):
        with start_worker(base_directory) as base, start_worker(None) as head:
            workers = base, head
            names, _ = (read_reply(worker).split("\t") for worker in workers)
            for name in names:
                best = [math.inf, math.inf]
                for step in range(pair_index, pair_index + 2 * ROUND_COUNT):
                    best[step % 2] = min(best[step % 2], float(read_reply(workers[step % 2], name)))
                for samples, value in zip(seconds[name], best, strict=True):
                    samples.append(value)
    return seconds


def format_table(commit: str, seconds: dict[str, tuple[list[float], list[float]]]) -> str:
    lines = [f"### Kernels against {commit[:7]}, on one thread", ""]
    lines += ["| Case | Base, ms | Head, ms | Change | Noise | Verdict |", "|---|--:|--:|--:|--:|---|"]
    for name, samples in seconds.items():
        ratio, noise, verdict = compare_times(*samples)
        base_ms, head_ms = (statistics.geometric_mean(values) * 1e3 for values in samples)
        lines.append(f"| {name} | {base_ms:.3g} | {head_ms:.3g} | {ratio - 1:+.1%} | ±{noise:.1%} | {verdict} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    revision = parser.parse_args().revision
    command = ["git", "rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    if not (commit := subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()):
        parser.error(f"revision must name a commit, not {revision!r}")
    table = format_table(commit, time_revisions(build_revision(commit)))
    print(table)
    OUTPUT_PATH.parent.mkdir(parents=True, exist_ok=True)
    OUTPUT_PATH.write_text(table)


if __name__ == "__main__":
    main()
