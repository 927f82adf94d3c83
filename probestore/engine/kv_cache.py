"""The keys and values of cached tokens, in numbered slots."""

import torch

from probestore.engine.memory import allocate_zeros

_MIN_SLOT_COUNT = 1024


class KVCache:
    """For each attention call of a forward pass, keys and values of shape [slots, kv_heads, head_dim].

    On a CPU they are views of head-major memory, which the attention kernel reads.
    """

    def __init__(self) -> None:
        self.tensors: list[list[torch.Tensor]] = []
        self.slot_count = 0

    @property
    def bytes_per_slot(self) -> int:
        return sum(tensor[0].nbytes for pair in self.tensors for tensor in pair)

    def grow(self, slot_count: int, max_slot_count: int) -> None:
        """Move the contents into tensors of at least `slot_count` slots, one tensor at a time."""
        slot_count = min(max(2 * slot_count, _MIN_SLOT_COUNT), max_slot_count)
        for pair in self.tensors:
            for index, tensor in enumerate(pair):
                if len(tensor) < slot_count:
                    pair[index] = _allocate_like(tensor, slot_count)
                    pair[index][: len(tensor)] = tensor
        self.slot_count = slot_count

    def write(self, call_index: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Put [tokens, kv_heads, head_dim] tensors into `slots`, and return this call's whole keys and values."""
        if call_index == len(self.tensors):
            self.tensors.append([_allocate_like(tensor, self.slot_count) for tensor in (key, value)])
        pair = self.tensors[call_index]
        pair[0].index_copy_(0, slots, key)
        pair[1].index_copy_(0, slots, value)
        return pair


def _allocate_like(tensor: torch.Tensor, slot_count: int) -> torch.Tensor:
    _, head_count, head_dim = tensor.shape
    if tensor.is_cpu:
        return allocate_zeros((head_count, slot_count, head_dim), tensor.dtype).transpose(0, 1)
    return tensor.new_zeros(slot_count, head_count, head_dim)
