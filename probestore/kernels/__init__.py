"""Native kernels for scoring probes and for exact threshold search. Importing this does not import torch.

- `score`, `classify`: logits, or class and margin, of linear probes over bfloat16, float16 or float32 rows.
- `conformal_quantile`, `lowest_threshold`, `kth_highest`, `counts_at`: exact searches.
- `ScorePieces`: the same searches over scores held in shards.
- `compute_quantiles`, `TopScores`: exact quantiles and top k of many columns, over shards.
- `get_backends`: what this build computes with.
"""

from probestore.kernels.quantiles import compute_quantiles
from probestore.kernels.queries import ThresholdCounts
from probestore.kernels.runtime import get_backends
from probestore.kernels.scoring import classify, score
from probestore.kernels.search import conformal_quantile, counts_at, kth_highest, lowest_threshold
from probestore.kernels.sharded import ScorePieces
from probestore.kernels.top_scores import TopScores

__all__ = [
    "ScorePieces",
    "ThresholdCounts",
    "TopScores",
    "classify",
    "compute_quantiles",
    "conformal_quantile",
    "counts_at",
    "get_backends",
    "kth_highest",
    "lowest_threshold",
    "score",
]
