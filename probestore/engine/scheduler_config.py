"""How much work goes into a step."""

from dataclasses import dataclass

import torch

from probestore.memory_limits import colocated_workers, read_memory_limit_bytes


@dataclass(frozen=True)
class SchedulerConfig:
    """Cascade attention costs one call for each shared span. With it, a sequence's trailing shared spans, of up to
    `max_copied_token_count` tokens in all, are copied once into its own slots."""

    max_num_batched_tokens: int
    max_num_seqs: int
    kv_cache_slot_count: int
    max_copied_token_count: int = 0
    min_growth_slot_count: int = 256

    @staticmethod
    def for_device(device: torch.device, bytes_per_slot: int) -> SchedulerConfig:
        """On a CPU the limits follow the memory limit, not free memory, so that a repeated run is byte-identical.

        There the cache takes an eighth of it, until the caches of the node's workers would exceed a half together.
        """
        if device.type == "cuda":
            free_bytes, total_bytes = torch.cuda.mem_get_info(device)
            if colocated_workers.per_gpu > 1:
                share_bytes = total_bytes // colocated_workers.per_gpu - torch.cuda.memory_reserved(device)
                free_bytes = min(free_bytes, max(share_bytes, 0))
            return SchedulerConfig(16384, 512, free_bytes // 2 // bytes_per_slot)
        cache_bytes = read_memory_limit_bytes() // max(8, 2 * colocated_workers.per_node)
        return SchedulerConfig(1024, 256, cache_bytes // bytes_per_slot)


class BatchBudget:
    """The size of the next step. It shrinks after running out of memory, and recovers as steps succeed."""

    _RECOVERY_STEP_COUNT = 16

    def __init__(self, config: SchedulerConfig) -> None:
        self._config, self._success_count = config, 0
        self.token_count, self.sequence_count = config.max_num_batched_tokens, config.max_num_seqs

    def shrink(self, token_count: int, sequence_count: int) -> None:
        """A step of this size has run out of memory."""
        self.token_count, self._success_count = max(1, token_count // 2), 0
        self.sequence_count = max(1, min(sequence_count, self.token_count))

    def record_success(self) -> None:
        self._success_count += 1
        if self._success_count % self._RECOVERY_STEP_COUNT == 0:
            self.token_count = min(2 * self.token_count, self._config.max_num_batched_tokens)
            self.sequence_count = min(2 * self.sequence_count, self._config.max_num_seqs)
