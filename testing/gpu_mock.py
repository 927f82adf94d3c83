"""CPU implementations of the two things that the GPU path needs from CUDA: fused attention and graph capture."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from probestore.engine import cpu_layers, cuda_graphs
from probestore.engine.attention import flash, gathered, interface

SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "masked_select",
    "equal",
    "bincount",
}


@torch.library.custom_op("probestore_tests::attend_varlen", mutates_args=())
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
    """The contract of `flash.attend_varlen`. What the real operator leaves unwritten is NaN."""
    key_counts = key_starts.diff() if key_counts is None else key_counts
    assert {indices.dtype for indices in (cu_seqlens_q, key_starts, key_counts)} == {torch.int32}
    assert len(cu_seqlens_q) == len(key_starts) == len(key_counts) + 1
    assert cu_seqlens_q.diff().max() <= max_query_count and key_counts.max() <= max_key_count
    output, lse = torch.full_like(query, torch.nan), torch.full((query.shape[1], len(query)), torch.nan)
    bounds = (indices.tolist() for indices in (cu_seqlens_q[:-1], cu_seqlens_q[1:], key_starts[:-1], key_counts))
    for start, stop, key_start, key_count in zip(*bounds, strict=True):
        heads = torch.arange(query.shape[1]) * keys.shape[1] // query.shape[1]
        key, value = (cache[key_start : key_start + key_count, heads] for cache in (keys, values))
        scores = query[start:stop].transpose(0, 1) @ key.permute(1, 2, 0) * scale
        distances = torch.arange(key_count - (stop - start), key_count)[:, None] - torch.arange(key_count)
        if is_causal:
            scores[:, (distances < 0) | (distances >= (window or max_key_count))] = -torch.inf
        output[start:stop] = (scores.softmax(-1) @ value.transpose(0, 1)).transpose(0, 1)
        lse[:, start:stop] = scores.logsumexp(-1) if key_count else torch.inf
    return output, lse


class OperatorLog(TorchDispatchMode):
    """Records each operator with its arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        """As a graph does: the same operators and Python values, on the current contents of the same memory."""
        for operator, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class _HostReadCheck(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu"):
            raise RuntimeError(f"{function.__name__} synchronises with the host")
        return function(*args, **(kwargs or {}))


class GraphRecorder:
    replay_count = 0

    def __init__(self, device):
        pass

    def record(self, forward):
        expected = forward()
        with self.forbid_synchronization() as log:
            outputs = forward()

        def replay():
            GraphRecorder.replay_count += 1
            log.replay()

        return replay, outputs, expected

    @staticmethod
    @contextmanager
    def forbid_synchronization():
        with _HostReadCheck(), OperatorLog() as log:
            yield log
        if names := {operator.name().partition("::")[2] for operator, *_ in log.calls} & SYNCHRONIZING_OPERATORS:
            raise RuntimeError(f"{min(names)} synchronises with the host")


def install(monkeypatch):
    monkeypatch.setattr(flash, "is_supported", lambda *_: True)
    monkeypatch.setattr(flash, "attend_varlen", attend_varlen)
    monkeypatch.setattr(interface, "attend_on_cpu", gathered.attend_gathered)
    monkeypatch.setattr(cuda_graphs, "GraphRecorder", GraphRecorder)
    monkeypatch.setattr(cpu_layers, "replace_cpu_layers", lambda model: None)  # Its kernels are not torch operators.
