"""torch's variable-length FlashAttention operator."""

from functools import cache

import torch


def is_supported(query: torch.Tensor, values: torch.Tensor) -> bool:
    head_dim = query.shape[-1]
    is_valid_shape = head_dim == values.shape[-1] and head_dim % 8 == 0 and head_dim <= 256
    return query.is_cuda and query.element_size() == 2 and is_valid_shape and _is_supported_device(query.device)


@cache
def _is_supported_device(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def attend_varlen(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    key_starts: torch.Tensor,
    key_counts: torch.Tensor | None,
    max_query_count: int,
    max_key_count: int,
    is_causal: bool,
    window: int | None,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output [tokens, heads, head_dim], and the float32 log-sum-exp [heads, tokens], which is +inf without keys.

    Sequence i has `key_counts[i]` keys from `key_starts[i]`, or else those up to `key_starts[i + 1]`. Indices are
    int32. A causal mask is aligned to the last key. The public `varlen_attn` of torch 2.11 lacks `seqused_k`.
    """
    window_sizes = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    arguments = query, keys, values, cu_seqlens_q, key_starts, max_query_count, max_key_count, 0.0, is_causal, False
    return torch.ops.aten._flash_attention_forward(*arguments, scale=scale, seqused_k=key_counts, **window_sizes)[:2]
