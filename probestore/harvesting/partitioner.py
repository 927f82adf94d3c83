"""Partitions rows into parts. The result depends only on the rows, the model's shape and the settings.

Rows are sorted by text, which makes those with a common prefix adjacent. Each part stores its first row in full, so
boundaries move to where adjacent rows share the fewest tokens, and a part is large relative to the common prefix.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from probestore.models.description import ModelDescription
from probestore.store.format import ITEM_BYTES, HarvestSettings
from probestore.store.parts import describe_state_arrays

# A part's size in bytes is that of PART_TOKENS tokens at every layer of the model, clipped to PART_BYTES.
PART_TOKENS = 4096
PART_BYTES = (160 << 20, 2 << 30)
COMPUTED_TOKENS = 1 << 16  # the maximum in one part, including tokens that may be generated
DECODE_BATCH_ROWS = (128, 256)  # the range of batch sizes at which decoding is efficient
PREFIXES_PER_PART = 14  # keeps the copies of the prefix near 7% of the stored tokens
SMALL_JOB_PARTS = 8
SMALL_PART_TOKENS = 512
MAX_BOUNDARY_SHIFT = 1 / 8  # as a fraction of a part


@dataclass(frozen=True)
class ActivationBytes:
    """The bytes of activations that a store holds for each distinct prompt token, each row and each part.

    Where every generated token is stored, `per_row` assumes that each completion has `max_new_tokens` tokens.
    """

    per_token: int
    per_row: int
    per_part: int

    @staticmethod
    def from_settings(settings: HarvestSettings, model: ModelDescription) -> ActivationBytes:
        def count_bytes(row_count: int, token_count: int) -> int:
            layouts = describe_state_arrays(settings, model.hidden_size, row_count, token_count)
            return sum(ITEM_BYTES[dtype] * math.prod(shape) for dtype, shape in layouts.values())

        per_part, generated_count = count_bytes(0, 0), settings.max_new_tokens * settings.stores_completions
        return ActivationBytes(count_bytes(0, 1) - per_part, count_bytes(1, generated_count) - per_part, per_part)


def partition_rows(
    lengths: np.ndarray,
    shared_counts: np.ndarray,
    prefix_length: int,
    settings: HarvestSettings,
    model: ModelDescription,
) -> tuple[np.ndarray, list[int]]:
    """Each part's first row, and its number of distinct tokens."""
    unique_counts = lengths - shared_counts
    starts = find_part_boundaries(unique_counts, shared_counts, prefix_length, settings, model)
    return starts, (np.add.reduceat(unique_counts, starts) + shared_counts[starts]).tolist()


def find_part_boundaries(
    unique_counts: np.ndarray,
    shared_counts: np.ndarray,
    prefix_length: int,
    settings: HarvestSettings,
    model: ModelDescription,
) -> np.ndarray:
    """Each part's first row. A row shares `shared_counts` tokens with the previous row, and adds `unique_counts`."""
    unique_counts = np.concatenate([unique_counts[:1] - prefix_length, unique_counts[1:]])
    loads = _compute_row_loads(unique_counts, prefix_length, settings, model)
    part_count = _count_parts(loads.sum(), unique_counts, prefix_length, is_generating=settings.max_new_tokens > 0)
    row_offsets = (np.cumsum(loads) - loads) * part_count / loads.sum()  # in units of parts
    tokens_per_part = unique_counts.sum() / part_count
    starts = {0}
    for part_index in range(1, part_count):
        bounds = part_index - MAX_BOUNDARY_SHIFT, part_index + MAX_BOUNDARY_SHIFT
        low, high = np.searchsorted(row_offsets, bounds).tolist()
        candidates = np.arange(low, high) if high > low else np.arange(low - 1, min(low + 1, len(unique_counts)))
        # A token stored twice costs as much as ten tokens of imbalance.
        costs = shared_counts[candidates] + np.abs(row_offsets[candidates] - part_index) * tokens_per_part / 10
        starts.add(int(candidates[costs.argmin()]))
    return np.array(sorted(starts))


def _compute_row_loads(
    unique_counts: np.ndarray, prefix_length: int, settings: HarvestSettings, model: ModelDescription
) -> np.ndarray:
    """The fraction of a full part that each row uses: the maximum over the byte, token and row limits."""
    is_generating = settings.max_new_tokens > 0
    settings = replace(settings, store_dtype=settings.float_dtype)  # A worker holds floats until its part is complete.
    sizes = ActivationBytes.from_settings(settings, model)
    part_tokens = max(PART_TOKENS * (2 if is_generating else 1), (PREFIXES_PER_PART + 2) * prefix_length)
    token_bytes = model.layer_count * model.hidden_size * ITEM_BYTES[settings.store_dtype]
    byte_loads = (unique_counts * sizes.per_token + sizes.per_row) / np.clip(part_tokens * token_bytes, *PART_BYTES)
    token_loads = (unique_counts + settings.max_new_tokens) / COMPUTED_TOKENS
    return np.maximum(np.maximum(byte_loads, token_loads), is_generating / DECODE_BATCH_ROWS[1])


def _count_parts(total_load: float, unique_counts: np.ndarray, prefix_length: int, is_generating: bool) -> int:
    """The count that the limits require. A small job gets more while parts stay efficient, for parallelism."""
    required_count = math.ceil(total_load - 1e-9)
    if is_generating:
        max_efficient_count = len(unique_counts) // DECODE_BATCH_ROWS[0]
    else:
        max_efficient_count = int(unique_counts.sum()) // max(SMALL_PART_TOKENS, PREFIXES_PER_PART * prefix_length)
    part_count = max(1, required_count, min(SMALL_JOB_PARTS, max_efficient_count))
    if part_count > 1 and part_count % 2:  # an even count balances two workers
        part_count += -1 if part_count > required_count else int(part_count < max_efficient_count or is_generating)
    return min(part_count, len(unique_counts))
