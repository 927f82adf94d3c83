"""Exact quantiles and top tokens of many probes, in one scan whose memory does not grow with the stored tokens.

Each task returns a histogram, the scores near each quantile, and its own top k. A sample predicts where the quantiles
lie. Where it misleads, or would need too much memory, the store is scanned a second time.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels.levels import parse_levels
from probestore.kernels.quantiles import Summarize
from probestore.kernels.score_summary import RepeatedScores, ScoreSummary
from probestore.store.catalog import Catalog
from probestore.store.part_scorer import PartScorer, ScoredBlock
from probestore.store.score_tasks import map_tasks
from probestore.store.selection import MIN_THREADED_BYTES, RowSelector, map_in_threads, resolve_rows, select_parts
from probestore.store.token_occurrences import PartRows, TokenOccurrences

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from probestore.cluster import Cluster

MIN_TASK_TOKENS = 1 << 16  # A task's histogram is as large as the scores of about 8,000 tokens.
SAMPLE_RUN_COUNT, SAMPLE_RUN_LENGTH = 64, 512


class ScoreScan(NamedTuple):
    """The results of `Store.score_quantiles` and `Store.top_tokens`."""

    quantiles: torch.Tensor
    top_tokens: pa.Table


def select_part_rows(catalog: Catalog, rows: RowSelector) -> list[PartRows]:
    if rows is None and catalog.is_row_group_missing:
        raise InvalidInputError(
            f"{catalog.storage.location} is unfinished: it lacks the plan of some rows; run the harvest again"
        )
    row_indices = resolve_rows(rows, catalog.row_count)
    return [
        PartRows(manifest, local_indices, row_indices[output_indices])
        for manifest, local_indices, output_indices in select_parts(catalog, row_indices)
    ]


def scan_quantiles(
    scorer: PartScorer,
    parts: Sequence[PartRows],
    quantiles: Any,
    top: kernels.TopScores | None,
    suffix_only: bool,
    cluster: Cluster | None,
) -> np.ndarray:
    """The first scan also adds every token to `top`, if it is given."""
    if not parse_levels("quantiles", quantiles)[0]:
        raise InvalidInputError(f"quantiles must have at least one level, not {quantiles!r}")
    if not parts:
        raise InvalidInputError("rows selects 0 rows, and quantiles need at least one token")
    tops = iter([top, None])
    return kernels.compute_quantiles(
        lambda summarize: _run_tasks(scorer, parts, summarize, next(tops), suffix_only, cluster),
        quantiles,
        len(scorer.weights),
        sample=_score_sample(scorer, parts, suffix_only),
        row_count=sum(part.manifest.part.distinct_token_count for part in parts),
    )


def scan_top_scores(
    scorer: PartScorer, parts: Sequence[PartRows], top: kernels.TopScores, suffix_only: bool, cluster: Cluster | None
) -> None:
    """Adds every token to `top`, with its location as the index."""
    for _ in _run_tasks(scorer, parts, None, top, suffix_only, cluster):
        pass


def _run_tasks(
    scorer: PartScorer,
    parts: Sequence[PartRows],
    summarize: Summarize | None,
    top: kernels.TopScores | None,
    suffix_only: bool,
    cluster: Cluster | None,
) -> Iterator[Any]:
    reduce = partial(_reduce_blocks, summarize, None if top is None else top.k, len(scorer.weights), suffix_only)
    for _, (summary, task_top) in map_tasks(scorer, reduce, parts, cluster, MIN_TASK_TOKENS):
        if top is not None and task_top is not None:
            top.merge(task_top)
        yield summary


def _reduce_blocks(
    summarize: Summarize | None,
    k: int | None,
    probe_count: int,
    suffix_only: bool,
    parts: Sequence[PartRows],
    blocks: Iterator[ScoredBlock],
) -> tuple[ScoreSummary | None, kernels.TopScores | None]:
    top = None if k is None else kernels.TopScores(k, probe_count)

    def iterate_batches() -> Iterator[RepeatedScores]:
        for part_index, part_blocks in groupby(blocks, attrgetter("part_index")):
            occurrences = TokenOccurrences(parts[part_index], suffix_only)
            for _, tokens, scores in part_blocks:
                counts = occurrences.counts[tokens]
                if top is not None:
                    used: Any = slice(None) if counts.all() else np.flatnonzero(counts)
                    top.add(scores[used], occurrences.locations[tokens][used], occurrences.context_hashes[tokens][used])
                yield RepeatedScores(scores, counts)

    if summarize is not None:
        return summarize(iterate_batches()), top
    for _ in iterate_batches():
        pass
    return None, top


def _score_sample(scorer: PartScorer, parts: Sequence[PartRows], suffix_only: bool) -> np.ndarray:
    """The scores of runs of tokens that are spread over the rows. A run is read from one or two chunks."""
    attributes = [part.manifest.part for part in parts]
    token_counts = [entry.distinct_token_count if suffix_only else entry.prompt_token_count for entry in attributes]
    row_lengths = np.divide(token_counts, [entry.row_count for entry in attributes])
    sizes = row_lengths * [len(part.row_indices) for part in parts]
    offsets = (np.arange(SAMPLE_RUN_COUNT) + np.random.default_rng(0).random(SAMPLE_RUN_COUNT)) / SAMPLE_RUN_COUNT
    edges = np.append(0, sizes.cumsum()) / sizes.sum()
    part_indices, fractions = np.divmod(np.interp(offsets, edges, np.arange(len(edges))), 1)

    def score_runs(part_index: int) -> np.ndarray:
        part = parts[part_index]
        tokens = TokenOccurrences(part, suffix_only).sample_tokens(
            fractions[part_indices == part_index], SAMPLE_RUN_LENGTH
        )
        return scorer.score_rows(part.manifest, tokens)

    sampled_parts = np.unique(part_indices).astype(int).tolist()
    return np.concatenate(map_in_threads(parts[0].manifest.storage, score_runs, sampled_parts, MIN_THREADED_BYTES))
