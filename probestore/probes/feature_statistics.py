"""The solver's preconditioner: each training set's feature means and scales, and the features' correlations."""

from collections.abc import Iterator

import torch
from torch import Tensor

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels.lbfgs import FeatureStatistics

_SKETCH_ROWS = 4096
_BLOCK_SIZES = {"cpu": 1 << 19, "cuda": 1 << 25}


def compute_feature_statistics(x: Tensor, masks: Tensor) -> FeatureStatistics:
    """`masks` is boolean, [masks, rows]. Rows outside all of them are not read."""
    used_rows, row_weights = masks.any(0).nonzero()[:, 0], masks / masks.sum(1, keepdim=True)
    center = x[used_rows[:: max(1, len(used_rows) // 256)]].double().nanmean(0).nan_to_num(0.0, 0.0, 0.0).float()
    means, second_moments = torch.zeros(2, len(masks), x.shape[1], dtype=torch.float64, device=x.device)
    for rows, block in _iterate_blocks(x, used_rows):
        means += row_weights[:, rows] @ block.sub_(center)
        second_moments += row_weights[:, rows] @ block.square_()
    if not second_moments.isfinite().all():
        magnitudes = torch.cat(
            [block.nan_to_num(*[torch.inf] * 3).abs().amax(1) for _, block in _iterate_blocks(x, used_rows)]
        )
        raise InvalidInputError(f"x has a NaN, infinite or huge value in row {int(used_rows[magnitudes.argmax()])}")
    variances = second_moments - means.square()
    # The subtraction cancels catastrophically for a nearly constant channel, so its variance is recomputed.
    for index, is_ill_conditioned in enumerate(variances <= 1e-2 * second_moments):
        if is_ill_conditioned.any():
            variances[index, is_ill_conditioned] = _compute_exact_variances(
                x, masks[index].nonzero()[:, 0], is_ill_conditioned
            )
    # A channel that varies only in its last bits would get a weight that float32 scoring cannot represent.
    is_varying = variances > (1e-5 * (means + center)).square() + 1e-30
    statistics = center, means, torch.where(is_varying, variances.rsqrt(), 0), *_sketch_correlation_matrix(x, used_rows)
    return FeatureStatistics(*(statistic.float().contiguous().cpu().numpy() for statistic in statistics))


def _iterate_blocks(x: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Row indices, with a float32 copy of those rows."""
    for block_rows in rows.split(max(64, _BLOCK_SIZES[x.device.type] // x.shape[1])):
        yield block_rows, x.index_select(0, block_rows).float()


def _compute_exact_variances(x: Tensor, rows: Tensor, channels: Tensor) -> Tensor:
    shift = x[rows[0], channels].double()
    sums, second_moments = torch.zeros_like(shift), torch.zeros_like(shift)
    for _, block in _iterate_blocks(x, rows):
        values = block[:, channels] - shift
        sums += values.sum(0)
        second_moments += values.square().sum(0)
    return second_moments / len(rows) - (sums / len(rows)).square()


def _sketch_correlation_matrix(x: Tensor, used_rows: Tensor) -> tuple[Tensor, Tensor]:
    """A randomised sketch of the correlation matrix: leading directions, and their variances."""
    generator = torch.Generator().manual_seed(0)
    sample_indices = torch.randperm(len(used_rows), generator=generator)[: min(_SKETCH_ROWS, 2 * x.shape[1])]
    sample = x.index_select(0, used_rows[sample_indices.to(x.device)]).float()
    sample -= sample.mean(0)
    sample *= sample.square().sum(0).rsqrt().nan_to_num(posinf=0.0)
    channels = sample.T.contiguous()
    # A larger sketch saves iterations, which pays off for a large matrix.
    rank = min(max(64, min(sample.shape) // 16), *sample.shape)
    basis = _compute_inner_products(torch.randn(rank, len(sample), generator=generator).to(sample), channels)
    basis = torch.linalg.qr(_compute_inner_products(_compute_inner_products(basis, sample), channels).T).Q.T
    projected = _compute_inner_products(basis, sample)
    variances, rotation = torch.linalg.eigh(_compute_inner_products(projected, projected).double())
    return _compute_inner_products(rotation.T.float(), basis.T), variances.clamp_min(1e-6)


def _compute_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, where `left` has few rows. On a CPU the scoring kernel is over twice as fast as torch."""
    return kernels.score(right.contiguous(), left, left.new_zeros(len(left))).T if left.is_cpu else left @ right.T
