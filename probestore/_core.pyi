"""The compiled kernels. Arrays are NumPy arrays or DLPack capsules; probestore.kernels is the public face."""

import numpy as np
from numpy.typing import NDArray

openmp: bool
cuda: bool

def openmp_threads() -> int: ...
def cpu_targets() -> list[str]: ...
def cpu_target() -> str: ...
def set_cpu_target(name: str, /) -> None: ...
def score(
    acts: object,
    weights: object,
    bias: object,
    rows: object,
    classes: object,
    out: object,
    threads: int,
    stream: int,
    /,
) -> bool: ...
def score_quantized(
    values: object, token_scales: object, weights: object, bias: object, out: object, threads: int, /
) -> None: ...
def dequantize_rows(
    values: object,
    token_scales: object,
    channel_statistics: object,
    rows: object,
    groups: object,
    out: object,
    threads: int,
    /,
) -> None: ...
def average_quantized_rows(
    values: object, token_scales: object, channel_statistics: object, rows: object, offsets: object, out: object, /
) -> None: ...
def compute_histogram(
    scores: object, correct: object, edges: object, shifts: object, counts: object, threads: int, stream: int, /
) -> bool: ...
def gather_bins(
    scores: object,
    correct: object,
    edges: object,
    shifts: object,
    is_selected: object,
    keys: object,
    wrong: object,
    view: object,
    threads: int,
    stream: int,
    /,
) -> bool: ...
def search_columns(
    scores: object, correct: object, kind: int, queries: object, results: object, threads: int, /
) -> bool: ...
def search_device_column(  # Only in a build with CUDA.
    scores: object, correct: object, kind: int, queries: object, results: object, allocate: object, stream: int, /
) -> bool: ...

class RadixCounter:
    def __init__(self, column_count: int, boundaries: NDArray[np.int64], /) -> None: ...
    def add(self, scores: object, /) -> NDArray[np.int64]: ...
    def export_counts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...

def find_first_feasible(keys: object, wrong: object, slack: int, gain: int, loss: int, /) -> tuple[int, int]: ...
def linear(rows: object, weights: object, bias: object, out: object, threads: int, /) -> None: ...
def sum_rows(
    acts: object, rows: object, center: object, weights: object, out: object, threads: int, stream: int, /
) -> bool: ...
def solve_lbfgs(solvers: object, threads: int, /) -> int: ...
def rms_norm(rows: object, weight: object, out: object, epsilon: float, threads: int, /) -> None: ...
def attend(
    query: object,
    keys: object,
    values: object,
    out: object,
    sequences: NDArray[np.int64],
    positions: NDArray[np.int64],
    span_offsets: NDArray[np.int64],
    spans: NDArray[np.int64],
    scale: float,
    window: int,
    softcap: float,
    sinks: object | None,
    threads: int,
    /,
) -> None: ...
