"""Blocks of stored tokens for `TokenBatches`: whole parts in order, or buffers of randomly sampled chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from probestore.kernels.dequantization import dequantize_rows
from probestore.store.arrays import CHUNK_BYTES, count_chunks
from probestore.store.manifests import Manifest
from probestore.store.parts import as_tensor
from probestore.store.selection import map_in_threads
from probestore.store.states import StateReader
from probestore.store.token_occurrences import POSITION_BITS, PartRows, TokenOccurrences

# Shuffling keeps each part's chunk index, int8 statistics and token locations, for as many parts as fit in this.
MAX_OPEN_PART_BYTES = 1 << 27
CHUNK_ENTRY_BYTES = 128


@dataclass(frozen=True)
class TokenQuery:
    """What to read of each part. Without `needs_locations`, every stored token is selected."""

    array_name: str
    layer_indices: Sequence[int]
    skip_first: int
    needs_locations: bool


class OpenPart(NamedTuple):
    """A reader for each layer. `locations` has each stored token's row and position, or -1 if it is not selected."""

    readers: list[StateReader]
    locations: np.ndarray | None


@dataclass(frozen=True)
class TokenBlock:
    """Tokens as they are stored, with an entry for each layer in each sequence. They are yielded in `order`.

    `token_scales` and `statistics` are empty unless `values` is int8. `groups` indexes each token's statistics.
    """

    values: Sequence[np.ndarray]
    order: np.ndarray
    locations: np.ndarray | None
    token_scales: Sequence[np.ndarray]
    statistics: Sequence[np.ndarray]
    groups: np.ndarray | None = None
    is_sequential: bool = False  # `order` counts from 0, and `values` is never overwritten

    def gather(self, tokens: np.ndarray, output: np.ndarray) -> None:
        """Fill `output`, which is [layers, tokens, width], with floats."""
        for layer, (values, target) in enumerate(zip(self.values, output, strict=True)):
            if values.dtype == np.int8:
                scales, statistics = self.token_scales[layer], self.statistics[layer]
                dequantize_rows(
                    values, scales, statistics, tokens, self.groups, target, threads=torch.get_num_threads()
                )
            else:
                torch.index_select(as_tensor(values), 0, torch.from_numpy(tokens), out=as_tensor(target))


def open_part(part: PartRows, query: TokenQuery) -> OpenPart:
    readers = [StateReader(part.manifest, query.array_name, layer_index) for layer_index in query.layer_indices]
    if not query.needs_locations:
        return OpenPart(readers, None)
    occurrences = TokenOccurrences(part, suffix_only=False)
    positions = occurrences.locations & ((1 << POSITION_BITS) - 1)
    is_selected = (occurrences.counts > 0) & (positions >= query.skip_first)
    return OpenPart(readers, np.where(is_selected, occurrences.locations, -1))


def iterate_part_blocks(parts: Sequence[PartRows], query: TokenQuery) -> Iterator[TokenBlock]:
    for part in parts:
        readers, locations = open_part(part, query)
        tokens = slice(None) if locations is None or locations.min() >= 0 else np.flatnonzero(locations >= 0)
        values = [
            reader.stored.read_all() if isinstance(tokens, slice) else reader.stored.read_rows(tokens)
            for reader in readers
        ]
        yield TokenBlock(
            values,
            np.arange(len(values[0])),
            None if locations is None else locations[tokens],
            [reader.token_scales[tokens] for reader in readers if reader.is_quantized],
            [reader.channel_statistics for reader in readers if reader.is_quantized],
            is_sequential=True,
        )


def iterate_shuffled_blocks(
    parts: Sequence[PartRows], query: TokenQuery, seed: int, buffer_bytes: int, worker_id: int, worker_count: int
) -> Iterator[TokenBlock]:
    """Each block is overwritten by the next. Workers draw the same permutation of chunks, and divide it."""
    shared_rng, worker_rng = np.random.default_rng(seed), np.random.default_rng([seed, worker_id, worker_count])
    buffer = _ShuffleBuffer([part.manifest for part in parts], query, buffer_bytes)
    part_order = shared_rng.permutation(len(parts))
    open_bytes = sum(_estimate_open_bytes(part.manifest, query) for part in parts)
    for part_indices in np.array_split(part_order, min(len(parts), open_bytes // MAX_OPEN_PART_BYTES + 1)):
        chunk_counts = [count_chunks(parts[index].manifest.arrays[query.array_name]) for index in part_indices.tolist()]
        chunks = np.column_stack([part_indices.repeat(chunk_counts), np.concatenate([*map(np.arange, chunk_counts)])])
        chunks = chunks[shared_rng.permutation(len(chunks))[worker_id::worker_count]]
        open_parts: dict[int, OpenPart] = {}
        for start in range(0, len(chunks), buffer.slot_count):
            slot_chunks = chunks[start : start + buffer.slot_count].tolist()
            unopened = sorted({index for index, _ in slot_chunks} - open_parts.keys())
            storage = parts[0].manifest.storage
            opened = map_in_threads(storage, lambda index: open_part(parts[index], query), unopened, 0)
            open_parts.update(zip(unopened, opened, strict=True))
            yield buffer.fill([(open_parts[index], chunk_index) for index, chunk_index in slot_chunks], worker_rng)


def _estimate_open_bytes(manifest: Manifest, query: TokenQuery) -> int:
    array = manifest.arrays[query.array_name]
    _, token_count, width = array.shape
    layer_bytes = CHUNK_ENTRY_BYTES * count_chunks(array) + (4 * token_count + 8 * width) * (array.dtype == "int8")
    return len(query.layer_indices) * layer_bytes + 8 * token_count * query.needs_locations


class _ShuffleBuffer:
    """A slot for each chunk, in the stored dtype: int8 is dequantized only when a batch is gathered."""

    def __init__(self, manifests: Sequence[Manifest], query: TokenQuery, buffer_bytes: int) -> None:
        arrays = [manifest.arrays[query.array_name] for manifest in manifests]
        layer_count, width, dtype = len(query.layer_indices), arrays[0].shape[2], np.dtype(arrays[0].dtype)
        self._storage, self._slot_size = manifests[0].storage, max(array.rows_per_chunk for array in arrays)
        slot_bytes = layer_count * self._slot_size * width * dtype.itemsize
        self.slot_count = min(max(1, buffer_bytes // slot_bytes), sum(map(count_chunks, arrays)))
        capacity, quantized_layer_count = self.slot_count * self._slot_size, layer_count * (dtype == np.int8)
        self._values = np.empty((layer_count, capacity, width), dtype)
        self._locations = np.empty(capacity, np.int64) if query.needs_locations else None
        self._token_scales = np.empty((quantized_layer_count, capacity), np.float32)
        self._statistics = np.empty((quantized_layer_count, self.slot_count, 2, width), np.float32)
        self._groups = np.zeros(capacity, np.int32)

    def fill(self, chunks: Sequence[tuple[OpenPart, int]], rng: np.random.Generator) -> TokenBlock:
        # The chunks of one part share an entry of the statistics, so that those stay in the processor's cache.
        group_indices: dict[int, int] = {}
        tasks = [
            (slot_index, part, chunk_index, group_indices.setdefault(id(part), len(group_indices)))
            for slot_index, (part, chunk_index) in enumerate(chunks)
        ]
        tokens = map_in_threads(self._storage, lambda task: self._fill_slot(*task), tasks, CHUNK_BYTES)
        order = rng.permutation(np.concatenate(tokens))
        values, token_scales, statistics = map(list, (self._values, self._token_scales, self._statistics))
        return TokenBlock(values, order, self._locations, token_scales, statistics, self._groups)

    def _fill_slot(self, slot_index: int, part: OpenPart, chunk_index: int, group_index: int) -> np.ndarray:
        """Return the buffer's indices of the chunk's selected tokens. A chunk that has none is not read."""
        stored, offset = part.readers[0].stored, slot_index * self._slot_size
        start, stop = chunk_index * stored.rows_per_chunk, (chunk_index + 1) * stored.rows_per_chunk
        target = slice(offset, offset + min(stop, stored.row_count) - start)
        tokens = np.arange(target.start, target.stop)
        if self._locations is not None and part.locations is not None:
            self._locations[target] = part.locations[start:stop]
            tokens = tokens[self._locations[target] >= 0]
        for layer, reader in enumerate(part.readers if len(tokens) else ()):
            reader.stored.read_chunks(chunk_index, chunk_index + 1, self._values[layer, offset:])
            if reader.is_quantized:
                self._token_scales[layer, target] = reader.token_scales[start:stop]
                self._statistics[layer, group_index], self._groups[target] = reader.channel_statistics, group_index
        return tokens
