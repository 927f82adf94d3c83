"""The scores that `Store.score` returns."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from probestore.kernels.arrays import to_host
from probestore.store.format import ACTIVATIONS_ARRAY
from probestore.store.part_scorer import PartScorer, ScoredBlock
from probestore.store.parts import TokenIndex, as_tensor
from probestore.store.score_tasks import map_tasks
from probestore.store.selection import PartSelection, count_selected_rows

if TYPE_CHECKING:
    import torch

    from probestore.cluster import Cluster


class TokenScores(Sequence["torch.Tensor"]):
    """Scores of every token. `scores[i]` is [that row's tokens, probes], shared prefix included.

    `distinct` is [stored tokens, probes], where a token that rows share appears once for each part.
    """

    def __init__(
        self, selections: Sequence[PartSelection], part_scores: Sequence[np.ndarray], probe_count: int
    ) -> None:
        self.distinct = as_tensor(np.concatenate([np.empty((0, probe_count), np.float32), *part_scores]))
        self._manifests = [selection.manifest for selection in selections]
        self._part_offsets = np.cumsum([0, *map(len, part_scores)])
        self._token_indexes: dict[int, TokenIndex] = {}
        self._row_locations = np.empty((count_selected_rows(selections), 2), np.int64)  # part index, local index
        for part_index, selection in enumerate(selections):
            self._row_locations[selection.output_indices, 0] = part_index
            self._row_locations[selection.output_indices, 1] = selection.local_indices

    def __len__(self) -> int:
        return len(self._row_locations)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[row_index] for row_index in range(*row.indices(len(self)))]
        part_index, local_index = self._row_locations[row]
        if part_index not in self._token_indexes:
            self._token_indexes[part_index] = TokenIndex.from_manifest(self._manifests[part_index])
        return self.distinct[self._part_offsets[part_index] + self._token_indexes[part_index].locate_row(local_index)]


def score_selections(
    scorer: PartScorer, selections: Sequence[PartSelection], cluster: Cluster | None
) -> torch.Tensor | TokenScores:
    task_results, probe_count = dict(map_tasks(scorer, _concatenate_blocks, selections, cluster)), len(scorer.weights)
    part_scores = [scores for task_index in sorted(task_results) for scores in task_results[task_index]]
    if scorer.array_name.endswith(ACTIVATIONS_ARRAY):
        return TokenScores(selections, part_scores, probe_count)
    result = np.empty((count_selected_rows(selections), probe_count), np.float32)
    for selection, scores in zip(selections, part_scores, strict=True):
        result[selection.output_indices] = scores[selection.local_indices]
    return as_tensor(result)


def _concatenate_blocks(_: Sequence[PartSelection], blocks: Iterator[ScoredBlock]) -> list[np.ndarray]:
    return [
        np.concatenate([to_host("scores", block.scores) for block in part_blocks])
        for _, part_blocks in groupby(blocks, attrgetter("part_index"))
    ]
