"""States in one byte a value. A few channels of a residual stream dwarf the rest, so channels are normalised first."""

from dataclasses import dataclass

import torch

_SAMPLE_SIZE = 512  # tokens from which a layer's channel statistics are taken
_CPU_BLOCK_SIZE = 1 << 17  # values, so that the passes over a block stay in the processor's cache


@dataclass(frozen=True)
class QuantizedStates:
    """A state is `values * token_scales * channel_scales + channel_centers`. All but `values` are float32."""

    values: torch.Tensor  # int8 [layers, tokens, width]
    token_scales: torch.Tensor  # [layers, tokens]
    channel_centers: torch.Tensor  # [layers, width]: medians
    channel_scales: torch.Tensor  # [layers, width]: 75th percentiles of the absolute deviation

    def dequantize(self) -> torch.Tensor:
        normalized = self.values * self.token_scales[..., None]
        return torch.addcmul(self.channel_centers[:, None], normalized, self.channel_scales[:, None])


@dataclass(frozen=True)
class HookPointStates:
    """What a harvest keeps of one hook point. Only `activations` is ever quantised."""

    activations: torch.Tensor | QuantizedStates | None  # [layers, distinct tokens, width]
    last: torch.Tensor  # [layers, rows, width], at each prompt's last token
    # [layers, decode steps, rows, width]. Zero where the completion has no more tokens than the decode step.
    generated: torch.Tensor | None = None


def quantize_states(states: torch.Tensor) -> QuantizedStates:
    """Quantise finite [layers, tokens, width] states on their device, into host memory."""
    layer_count, token_count, width = states.shape
    values = torch.empty(states.shape, dtype=torch.int8, pin_memory=states.is_cuda)
    token_scales = states.new_empty((layer_count, token_count), dtype=torch.float32)
    statistics = states.new_empty((2, layer_count, width), dtype=torch.float32)
    block_size = max(1, _CPU_BLOCK_SIZE // width) if states.is_cpu else token_count
    for layer, layer_states in enumerate(states):
        statistics[0, layer], statistics[1, layer] = centers, scales = _compute_channel_statistics(layer_states)
        for start in range(0, token_count, block_size):
            tokens = slice(start, start + block_size)
            normalized = (layer_states[tokens] - centers).div_(scales)
            token_scales[layer, tokens] = normalized.abs().amax(1).clamp_min_(1e-30).div_(127)
            normalized.div_(token_scales[layer, tokens, None]).round_()
            values[layer, tokens].copy_(normalized.to(torch.int8), non_blocking=True)
    return QuantizedStates(values, token_scales.cpu(), *statistics.cpu())  # These copies wait for the others.


def _compute_channel_statistics(states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A channel whose deviation is zero gets its largest one, or else 1."""
    sample = states[:: -(-len(states) // _SAMPLE_SIZE)].T.float().contiguous()
    centers = sample.kthvalue((sample.shape[1] + 1) // 2).values
    scales = (sample - centers[:, None]).abs_().kthvalue(-(-3 * sample.shape[1] // 4)).values
    if not states.is_cpu or not scales.all():
        largest = torch.maximum(states.amax(0) - centers, centers - states.amin(0))
        scales = torch.where(scales > 0, scales, torch.where(largest > 0, largest, 1))
    return centers, scales
