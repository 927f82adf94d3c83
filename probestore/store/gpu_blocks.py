"""Scores blocks on a GPU, while threads read and verify the next ones into reused pinned buffers.

Each device and dtype is compared with the CPU on first use. After a difference or an error, tasks run on the CPU.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from probestore import kernels
from probestore.errors import ProbestoreError
from probestore.kernels.arrays import to_host
from probestore.kernels.checked_route import CheckedRoute
from probestore.kernels.dequantization import fold_statistics, score_quantized
from probestore.kernels.score_summary import RepeatedScores
from probestore.store.arrays import count_chunks
from probestore.store.manifests import Manifest
from probestore.store.part_scorer import PartScorer, ScoredBlock
from probestore.store.parts import as_tensor

BUFFER_BYTES = 1 << 24
MAX_READER_COUNT = 8


class StoredBlock(NamedTuple):
    """The last two fields are None unless `values` is int8."""

    values: np.ndarray
    token_scales: np.ndarray | None = None
    channel_statistics: np.ndarray | None = None


class BlockRead(NamedTuple):
    """`read(buffer)` fills the start of a byte buffer, and returns a block whose values are a view of it."""

    part_index: int
    first_row: int
    read: Callable[[np.ndarray], StoredBlock]


def reduce_on_gpu[Result](
    scorer: PartScorer,
    manifests: Sequence[Manifest],
    reduce: Callable[[Iterator[ScoredBlock]], Result],
    device: torch.device,
    reader_count: int,
) -> Result | None:
    """`reduce(blocks)`, or None where the caller must score on the CPU."""
    blocks = _score_blocks(_plan_reads(scorer, manifests), scorer, device, min(reader_count, MAX_READER_COUNT))
    with closing(blocks):
        result = GPU_SCORING.run((device, manifests[0].arrays[scorer.array_name].dtype), partial(reduce, blocks))
    if isinstance(result, ProbestoreError):
        raise result
    return result


def allocate_pinned(byte_count: int) -> np.ndarray:
    return torch.empty(byte_count, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def upload_array(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Returns once the copy is complete, so that `array` can be overwritten."""
    return as_tensor(array).to(device)


def _plan_reads(scorer: PartScorer, manifests: Sequence[Manifest]) -> Iterator[BlockRead]:
    """A block never spans parts: its shape decides the rounding, which must not depend on the tasks."""

    def read_chunks(manifest: Manifest, first: int, stop: int, buffer: np.ndarray) -> StoredBlock:
        array = manifest.arrays[scorer.array_name]
        shape = ((stop - first) * array.rows_per_chunk, array.shape[2])
        reader, first_row = scorer.open_states(manifest), first * array.rows_per_chunk
        values = reader.stored.read_chunks(first, stop, np.ndarray(shape, array.dtype, buffer))
        if not reader.is_quantized:
            return StoredBlock(values)
        return StoredBlock(values, reader.token_scales[first_row : first_row + len(values)], reader.channel_statistics)

    for part_index, manifest in enumerate(manifests):
        array = manifest.arrays[scorer.array_name]
        chunk_count = count_chunks(array)
        step = BUFFER_BYTES // (array.rows_per_chunk * array.shape[2] * np.dtype(array.dtype).itemsize)
        for first in range(0, chunk_count, step):
            read = partial(read_chunks, manifest, first, min(first + step, chunk_count))
            yield BlockRead(part_index, first * array.rows_per_chunk, read)


def _score_blocks(
    reads: Iterable[BlockRead], scorer: PartScorer, device: torch.device, reader_count: int
) -> Generator[ScoredBlock]:
    weights, bias = upload_array(scorer.weights, device), upload_array(scorer.bias, device)
    pending: deque[tuple[BlockRead, np.ndarray, Future[StoredBlock]]] = deque()
    remaining_reads = iter(reads)
    with ThreadPoolExecutor(reader_count, "probestore-read") as pool:

        def start_read(buffer: np.ndarray | None = None) -> None:
            if block := next(remaining_reads, None):
                buffer = allocate_pinned(BUFFER_BYTES) if buffer is None else buffer
                pending.append((block, buffer, pool.submit(block.read, buffer)))

        for _ in range(reader_count + 1):
            start_read()
        while pending:
            block, buffer, future = pending.popleft()
            tensors = [upload_array(array, device) for array in future.result() if array is not None]
            start_read(buffer)
            rows = slice(block.first_row, block.first_row + len(tensors[0]))
            yield ScoredBlock(block.part_index, rows, _score_stored(weights, bias, *tensors))


def _score_stored(weights: Any, bias: Any, values: Any, token_scales: Any = None, statistics: Any = None) -> Any:
    if token_scales is None:
        return kernels.score(values, weights, bias)
    return score_quantized(values, token_scales, *fold_statistics(weights, bias, statistics))


def _return_store_error(function: Callable[[], Any]) -> Any:
    """A corrupt store or a NaN score is the caller's error, and must not disable the route."""
    try:
        return function()
    except ProbestoreError as error:
        return error


def _matches_cpu(device: torch.device, dtype: str) -> bool:
    """Small integers add exactly in any order. The weights have more bits than TF32 keeps."""
    rng = np.random.default_rng(0)
    values = rng.integers(-8, 9, (5, 96, 64)).astype(np.float32)
    blocks = (values.view(np.uint32) >> 16 if dtype == "uint16" else values).astype(dtype)
    weights, bias = (rng.integers(-(1 << 14), 1 << 14, shape).astype(np.float32) for shape in ((3, 64), 3))
    scorer, repeats = PartScorer("", 0, weights, bias, str(device)), rng.integers(0, 4, 96)
    statistics = [rng.integers(1, 3, shape).astype(np.float32) for shape in (96, (2, 64)) if dtype == "int8"]

    def copy_block(activations: np.ndarray, buffer: np.ndarray) -> StoredBlock:
        target: np.ndarray = np.ndarray(activations.shape, dtype, buffer)
        target[:] = activations
        return StoredBlock(target, *statistics)

    def reduce_batches(batches: list[Any]) -> list[np.ndarray]:
        top, repeated = kernels.TopScores(5, len(weights)), [RepeatedScores(batch, repeats) for batch in batches]
        for index, batch in enumerate(batches):
            top.add(batch, index * len(batch))
        quantiles = kernels.compute_quantiles(lambda summarize: [summarize(repeated)], [0.1, 0.9], len(weights))
        return [*(to_host("scores", batch) for batch in batches), quantiles, top.scores, top.indices]

    reads = [BlockRead(0, 0, partial(copy_block, activations)) for activations in blocks]
    actual = reduce_batches([block.scores for block in _score_blocks(reads, scorer, device, 1)])
    expected = reduce_batches([_score_stored(weights, bias, block, *statistics) for block in blocks])
    return all(np.array_equal(*pair) for pair in zip(actual, expected, strict=True))


GPU_SCORING = CheckedRoute("scoring a store on the GPU", _return_store_error, _matches_cpu)
