"""Chooses each request's next token on the device that holds the logits.

Sampling is the Gumbel-max trick, with noise that is a hash of the request's key, its decode step and the token. It
therefore depends on neither the batch nor the device, and rounding changes a token only at a near-tie.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from probestore.engine.request import Request
from probestore.models.devices import copy_to_device

_CPU_BLOCK_SIZE = 1 << 19  # logits, so that the passes over a block of rows stay in the processor's cache


class Sampler:
    def __init__(self) -> None:
        # For the repetition penalty: row `_seen_rows[request]` of `_seen_tokens` marks the request's tokens.
        self._seen_tokens: torch.Tensor | None = None
        self._seen_rows: dict[Request, int] = {}

    def sample(self, logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        """Float64 [2, requests] on the device: each token, and its log-probability under the model itself."""
        distinct_params = {id(request.params): request.params for request in requests}.values()
        is_random = any(params.temperature for params in distinct_params)
        is_penalized = any(params.repetition_penalty != 1 for params in distinct_params)
        seen_rows = self._assign_seen_rows(logits, requests) if is_penalized else None
        block_size = max(1, _CPU_BLOCK_SIZE // logits.shape[1]) if logits.is_cpu else len(logits)
        results = []
        for start in range(0, len(logits), block_size):
            rows = slice(start, start + block_size)
            scores = logits[rows]
            if seen_rows is not None:
                scores = self._apply_penalty(scores.float(), requests[rows], seen_rows[rows])
            if is_random:
                scores = add_gumbel_noise(filter_logits(scores.float(), requests[rows]), requests[rows])
            tokens = torch.from_numpy(scores.float().numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
            logprobs = logits[rows].log_softmax(-1, dtype=torch.float32).gather(-1, tokens[:, None])[:, 0]
            results.append(torch.stack([tokens.double(), logprobs.double()]))
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def release(self, request: Request) -> None:
        self._seen_rows.pop(request, None)

    def _assign_seen_rows(self, logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        """A request's tokens are uploaded once. Later steps mark only its latest token."""
        new_requests = [request for request in requests if request not in self._seen_rows]
        row_count = len(self._seen_rows) + len(new_requests)
        if self._seen_tokens is None:
            self._seen_tokens = logits.new_zeros((row_count, logits.shape[1]), dtype=torch.bool)
        elif len(self._seen_tokens) < row_count:
            self._seen_tokens = torch.nn.functional.pad(self._seen_tokens, (0, 0, 0, row_count))
        free_rows = sorted(set(range(len(self._seen_tokens))) - set(self._seen_rows.values()))
        for request, row in zip(new_requests, free_rows, strict=False):
            token_ids = request.token_ids[request.token_ids < logits.shape[1]].astype(np.int64)
            self._seen_tokens[row].zero_().index_fill_(0, copy_to_device(token_ids, logits.device), True)
            self._seen_rows[request] = row
        rows = np.array([self._seen_rows[request] for request in requests])
        latest = [(row, ids[-1]) for row, ids in zip(rows, map(_get_output_ids, requests), strict=True) if ids]
        flat_indices = np.array([row * logits.shape[1] + token for row, token in latest], np.int64)
        self._seen_tokens.view(-1).index_fill_(0, copy_to_device(flat_indices, logits.device), True)
        return copy_to_device(rows, logits.device)

    def _apply_penalty(self, logits: torch.Tensor, requests: Sequence[Request], rows: torch.Tensor) -> torch.Tensor:
        assert self._seen_tokens is not None
        penalties = _to_column([request.params.repetition_penalty for request in requests], logits.device)
        penalized = torch.where(logits < 0, logits * penalties, logits / penalties)
        return torch.where(self._seen_tokens.index_select(0, rows), penalized, logits)


def filter_logits(logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
    """Apply each request's temperature, and set the tokens outside its top-k, top-p and min-p to -inf."""
    all_params, device, vocabulary_size = [request.params for request in requests], logits.device, logits.shape[1]
    temperatures = _to_column(
        [max(params.temperature, 1e-20) if params.temperature else 1.0 for params in all_params], device
    )
    logits = (logits - logits.amax(-1, keepdim=True)) / temperatures
    top_ks = [min(params.top_k or vocabulary_size, vocabulary_size) for params in all_params]
    has_top_p = any(params.top_p < 1 for params in all_params)
    if not has_top_p and min(top_ks) == vocabulary_size and not any(params.min_p for params in all_params):
        return logits
    cutoffs = _to_column([params.min_p for params in all_params], device).log()
    if has_top_p or min(top_ks) < vocabulary_size:
        largest = _get_largest_values(logits, max(top_ks))
        kth_values = largest.gather(-1, copy_to_device(np.array(top_ks)[:, None] - 1, device))
        cutoffs = cutoffs.maximum(kth_values)
    if has_top_p:
        probabilities = largest.masked_fill(largest < kth_values, -torch.inf).softmax(-1)
        top_ps = _to_column([params.top_p if params.top_p < 1 else np.inf for params in all_params], device)
        last_indices = (probabilities.cumsum(-1) < top_ps).sum(-1, keepdim=True).clamp_max(largest.shape[1] - 1)
        cutoffs = cutoffs.maximum(largest.gather(-1, last_indices))
    return logits.masked_fill_(logits < cutoffs, -torch.inf)


def add_gumbel_noise(logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
    """Greedy requests get none."""
    keys = np.array([request.random_key for request in requests], np.uint64)
    steps = np.array([len(_get_output_ids(request)) for request in requests], np.uint64)
    step_keys = copy_to_device(_mix_bits(keys ^ _mix_bits(steps)).view(np.int32).reshape(-1, 2), logits.device)
    bits = _get_token_hashes(logits.shape[1], logits.device) ^ step_keys[:, :1]
    for multiplier in (0x7FEB352D, 0x2C1B3C6D):  # int32 arithmetic wraps around
        bits.mul_(multiplier)
        bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF)).add_(step_keys[:, 1:])
    uniform = bits.mul_(0x297A2D39).float().abs_().mul_(2.0**-31).clamp_(2.0**-32, 1 - 2.0**-24)
    weights = _to_column([request.params.temperature > 0 for request in requests], logits.device)
    return logits.addcmul_(uniform.neg_().log1p_().neg_().log_(), weights, value=-1)


def _get_output_ids(request: Request) -> list[int]:
    assert request.output is not None
    return request.output.ids


def _get_largest_values(logits: torch.Tensor, count: int) -> torch.Tensor:
    """In descending order. NumPy sorts values alone, with vector instructions, many times faster than torch."""
    if count < logits.shape[1]:
        return logits.topk(count).values
    if logits.is_cpu:
        return torch.from_numpy(np.sort(logits.numpy())).flip(-1)
    return logits.sort(descending=True).values


def _to_column(values: Sequence[float], device: torch.device) -> torch.Tensor:
    return copy_to_device(np.array(values, np.float32)[:, None], device)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """SplitMix64. Sampled stores resume with it, so it must never change."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


@cache
def _get_token_hashes(vocabulary_size: int, device: torch.device) -> torch.Tensor:
    return copy_to_device(_mix_bits(np.arange(vocabulary_size, dtype=np.uint64)).astype(np.int32), device)
