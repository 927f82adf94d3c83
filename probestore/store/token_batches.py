"""Batches of tokens at one or more layers, in order or shuffled, in bounded memory."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from probestore.errors import InvalidInputError
from probestore.store import gpu_blocks
from probestore.store.parts import as_tensor
from probestore.store.token_blocks import TokenBlock, TokenQuery, iterate_part_blocks, iterate_shuffled_blocks
from probestore.store.token_occurrences import POSITION_BITS, PartRows

PREFETCHED_BATCH_COUNT = 4

type Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]


@dataclass(eq=False)
class TokenBatches(IterableDataset[Any]):
    """The result of `Store.token_batches`. One pass yields each selected token once, whatever the number of workers.

    If `seed` is None, tokens are in storage order. Only a worker's last batch can be smaller.
    """

    parts: Sequence[PartRows] = field(repr=False)
    query: TokenQuery
    has_layer_dimension: bool
    batch_size: int
    seed: int | None
    buffer_bytes: int
    return_indices: bool
    device: torch.device

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[list[torch.Tensor]]
        if self.device.type == "cpu":
            batches = map(_as_tensors, self._iterate_arrays(np.empty))
        elif get_worker_info():
            raise InvalidInputError(
                f"device={str(self.device)!r} cannot be used in DataLoader workers: iterate over token_batches "
                "directly, or leave device out and give the DataLoader pin_memory=True"
            )
        else:
            batches = self._prefetch_batches()
        # Unlike a generator, `map` keeps no reference to a batch, so its memory can be reused for the next.
        return map(tuple if self.return_indices else itemgetter(0), batches)

    def _iterate_blocks(self) -> Iterator[TokenBlock]:
        worker_info = get_worker_info()
        worker_id, worker_count = (worker_info.id, worker_info.num_workers) if worker_info else (0, 1)
        if self.seed is None or not self.parts:
            return iterate_part_blocks(self.parts[worker_id::worker_count], self.query)
        return iterate_shuffled_blocks(self.parts, self.query, self.seed, self.buffer_bytes, worker_id, worker_count)

    def _iterate_arrays(self, allocate: Allocator) -> Iterator[list[np.ndarray]]:
        """NumPy allocates, because it requests huge pages. On the CPU, a batch inside one part may be a view of it."""
        batch, locations, filled_count = np.empty(0), [], 0
        capacity = min(self.batch_size, sum(part.manifest.part.distinct_token_count for part in self.parts))
        for block in self._iterate_blocks():
            stored, start = block.values[0], 0
            is_quantized = stored.dtype == np.int8
            is_viewable = block.is_sequential and len(block.values) == 1 and self.device.type == "cpu"
            while len(tokens := block.order[start : start + capacity - filled_count]):
                if len(tokens) == capacity and is_viewable and not is_quantized:
                    batch = stored[None, start : start + capacity]
                else:
                    if not filled_count:
                        dtype = np.dtype(np.uint16) if is_quantized else stored.dtype
                        batch = allocate((len(block.values), capacity, stored.shape[1]), dtype)
                    block.gather(tokens, batch[:, filled_count : filled_count + len(tokens)])
                if self.return_indices and block.locations is not None:
                    locations.append(block.locations[tokens])
                start, filled_count = start + len(tokens), filled_count + len(tokens)
                if filled_count == capacity:
                    yield self._format_batch(batch, locations)
                    batch, locations, filled_count = np.empty(0), [], 0
        if filled_count:
            yield self._format_batch(np.ascontiguousarray(batch[:, :filled_count]), locations)

    def _format_batch(self, batch: np.ndarray, locations: list[np.ndarray]) -> list[np.ndarray]:
        arrays = [batch if self.has_layer_dimension else batch[0]]
        if self.return_indices:
            arrays.append(np.column_stack(np.divmod(np.concatenate(locations), 1 << POSITION_BITS)))
        return arrays

    def _prefetch_batches(self) -> Iterator[list[torch.Tensor]]:
        """A thread gathers each batch into one pinned buffer, and copies it on a stream of its own."""
        pinned_buffer: np.ndarray | None = None

        def get_pinned_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            nonlocal pinned_buffer
            if pinned_buffer is None:
                pinned_buffer = gpu_blocks.allocate_pinned(math.prod(shape) * dtype.itemsize)
            return np.ndarray(shape, dtype, pinned_buffer)

        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        device = self.device if stream is None else stream.device  # Another thread may have another current device.
        batches = self._iterate_arrays(np.empty if stream is None else get_pinned_array)

        def upload_next_batch() -> list[torch.Tensor]:
            with torch.cuda.stream(stream):
                return [gpu_blocks.upload_array(array, device) for array in next(batches, ())]

        pool = ThreadPoolExecutor(1, "probestore-prefetch")
        try:
            pending = deque(pool.submit(upload_next_batch) for _ in range(PREFETCHED_BATCH_COUNT))
            while tensors := pending.popleft().result():
                pending.append(pool.submit(upload_next_batch))
                for tensor in tensors if stream is not None else ():
                    # Without this, the allocator could reuse the memory for a copy while a kernel still reads it.
                    tensor.record_stream(torch.cuda.current_stream(device))
                yield tensors
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _as_tensors(arrays: list[np.ndarray]) -> list[torch.Tensor]:
    return list(map(as_tensor, arrays))
