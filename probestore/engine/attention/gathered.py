"""The GPU back end for any model: each sequence's keys are copied out of the cache, then attended to by torch."""

import torch

from probestore.engine.attention import flash
from probestore.engine.attention.metadata import AttentionMetadata

_SCORE_BLOCK_SIZE = 1 << 26


def attend_gathered(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Queries [tokens, heads, head_dim] and a cache [slots, kv_heads, head_dim] give [tokens, heads, head_dim]."""
    slots, query_starts, key_starts = metadata.get_gather_indices(keys.device)
    keys, values = keys.index_select(0, slots), values.index_select(0, slots)
    if softcap is None and sinks is None and flash.is_supported(query, values):
        max_lengths = int(metadata.query_counts.max()), int(metadata.key_counts.max())
        return flash.attend_varlen(
            query.contiguous(), keys, values, query_starts, key_starts, None, *max_lengths, True, window, scale
        )[0]
    key_counts = metadata.key_counts.tolist()
    sequences = zip(
        query.split(metadata.query_counts.tolist()), keys.split(key_counts), values.split(key_counts), strict=True
    )
    return torch.cat([_attend_sequence(*tensors, scale, window, softcap, sinks) for tensors in sequences])


def _attend_sequence(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The queries are the sequence's last tokens."""
    key_positions = torch.arange(len(keys), device=keys.device)
    block_size = max(1, _SCORE_BLOCK_SIZE // (len(keys) * query.shape[1]))
    blocks = query.unflatten(1, (keys.shape[1], -1)).split(block_size)
    outputs = []
    for queries, positions in zip(blocks, key_positions[-len(query) :].split(block_size), strict=True):
        scores = torch.einsum("qhgd,khd->hgqk", queries.float(), keys.float()) * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        distances = positions[:, None] - key_positions
        scores.masked_fill_((distances < 0) | (distances >= (window or len(keys))), -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(*scores.shape[:2], 1, 1))
        outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values.float()))
    return torch.cat(outputs).flatten(1, 2).to(query.dtype)
