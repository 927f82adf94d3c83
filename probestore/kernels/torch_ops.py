"""The compiled kernels' work in torch operations, for CUDA tensors where the build has no kernel for them.

Each function has the arguments of its namesake in probestore._core, which has already checked them.
"""

import numpy as np
import torch
from torch import Tensor

from probestore.kernels.bin_edges import BinEdges
from probestore.kernels.keys import get_key_range
from probestore.kernels.score_summary import BIN_BITS, KEY_BITS, KEY_OFFSET

BLOCK_ELEMENTS = 1 << 24  # Rows are widened this many elements at a time.


def score(
    acts: Tensor, weights: Tensor, bias: Tensor, rows: Tensor | None, classes: Tensor | None, out: Tensor
) -> None:
    acts = acts.detach().view(torch.bfloat16) if acts.dtype == torch.uint16 else acts.detach()
    step = max(BLOCK_ELEMENTS // max(acts.shape[1], bias.numel(), 1), 1)
    for start in range(0, len(out), step):
        block = slice(start, start + step)
        widened = (acts[block] if rows is None else acts[rows[block]]).float()
        with torch.autocast(acts.device.type, enabled=False):
            logits = torch.addmm(bias.flatten(), widened, weights.flatten(0, -2).T).unflatten(1, bias.shape)
        if classes is None:
            out[block] = logits
            continue
        if logits.shape[-1] == 1:
            logits = torch.nn.functional.pad(logits, (1, 0))
        top = logits.topk(2).values
        out[block] = top[..., 0] - top[..., 1]
        classes[block] = logits.argmax(-1).masked_fill(logits.isnan().any(-1), 0)


def sum_rows(acts: Tensor, rows: Tensor, center: Tensor, weights: Tensor, out: Tensor) -> None:
    step = max(BLOCK_ELEMENTS // acts.shape[1], 1)
    out.zero_()
    for row_block, block in zip(rows.split(step), weights.split(step, 1), strict=True):
        out.addmm_(block, acts.index_select(0, row_block) - center)


def compute_histogram(
    scores: Tensor, correct: Tensor | None, edges: np.ndarray, shifts: np.ndarray, counts: Tensor
) -> None:
    cells = 2 * _compute_keys_and_bins(scores, BinEdges(edges, shifts))[1] + (0 if correct is None else ~correct)
    counts += torch.bincount(cells, minlength=counts.numel()).view(-1, 2)


def gather_bins(
    scores: Tensor,
    correct: Tensor | None,
    edges: np.ndarray,
    shifts: np.ndarray,
    is_selected: Tensor,
    keys: Tensor,
    error_keys: Tensor,
    gathered_counts: Tensor,
) -> None:
    all_keys, bins = _compute_keys_and_bins(scores, BinEdges(edges, shifts))
    row_mask = is_selected[bins]
    for i, (out, mask) in enumerate(
        [(keys, row_mask)] + ([] if correct is None else [(error_keys, row_mask & ~correct)])
    ):
        selected_keys = all_keys[mask]
        gathered_counts[i] = len(selected_keys)
        out[: len(selected_keys)] = selected_keys[: len(out)]


def _compute_keys_and_bins(scores: Tensor, bin_edges: BinEdges) -> tuple[Tensor, Tensor]:
    edges = torch.tensor(bin_edges.get_lower_bounds(), device=scores.device)
    keys = _encode_keys(scores)
    return keys, torch.bucketize(keys, edges, right=True) - 1


def _encode_keys(scores: Tensor) -> Tensor:
    bits = scores.view(torch.int32 if scores.itemsize == 4 else torch.int64)
    magnitude = bits & torch.iinfo(bits.dtype).max
    keys = torch.where(bits < 0, -magnitude, magnitude)
    return keys.masked_fill_(scores.isnan(), int(get_key_range(scores.itemsize)[1]))


class RadixCounter:
    def __init__(self, column_count: int, boundaries: np.ndarray, device: torch.device) -> None:
        self._counts = torch.zeros(column_count << BIN_BITS, dtype=torch.int64, device=device)
        self._offsets = (torch.arange(column_count, device=device) << KEY_BITS) + KEY_OFFSET
        self._boundaries = torch.tensor(boundaries, device=device)

    def add(self, scores: Tensor) -> Tensor:
        cells = (_encode_keys(scores).masked_fill_(scores.isnan(), KEY_OFFSET - 1) + self._offsets).ravel()
        bins = cells >> BIN_BITS
        self._counts.index_add_(0, bins, bins.new_ones(1).expand_as(bins))
        if not len(self._boundaries):
            return bins[:0]
        return cells[torch.bucketize(bins, self._boundaries, right=True) % 2 == 1]

    def export_counts(self) -> tuple[np.ndarray, np.ndarray]:
        bins = self._counts.nonzero()[:, 0]
        return bins.cpu().numpy(), self._counts[bins].cpu().numpy()
