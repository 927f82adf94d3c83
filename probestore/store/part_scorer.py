"""Probes over one layer of a store, and their scores for blocks of its parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array, is_tensor, to_numpy
from probestore.kernels.dequantization import fold_statistics, score_quantized
from probestore.store.manifests import Manifest
from probestore.store.states import StateReader

if TYPE_CHECKING:
    import torch


class ScoredBlock(NamedTuple):
    """float32 [rows, probes] on any device, for these `rows` of the task's part at `part_index`."""

    part_index: int
    rows: slice
    scores: Any


@dataclass(frozen=True)
class PartScorer:
    """It is small, so that it can be sent to workers, which read the store and resolve `device` themselves."""

    array_name: str
    layer_index: int
    weights: np.ndarray
    bias: np.ndarray
    device: str

    @staticmethod
    def from_probes(
        array_name: str, layer_index: int, hidden_size: int, weights: Any, bias: Any, device: str | torch.device
    ) -> PartScorer:
        weights = _to_float32("weights", weights)
        if weights.shape[1:] != (hidden_size,):
            raise InvalidInputError(f"weights must have shape [probes, {hidden_size}], not {list(weights.shape)}")
        bias = _to_float32("bias", np.zeros(len(weights)) if bias is None else bias)
        if bias.shape != (len(weights),):
            raise InvalidInputError(f"bias must have shape [{len(weights)}], not {list(bias.shape)}")
        if str(device).partition(":")[0] not in ("auto", "cpu", "cuda"):
            raise InvalidInputError(f"device must be auto, cpu, cuda or one GPU such as cuda:1, not {device!r}")
        return PartScorer(array_name, layer_index, weights, bias, str(device))

    def validate_for_scan(self) -> None:
        if not len(self.weights):
            raise InvalidInputError(f"weights must have at least one probe, not shape {list(self.weights.shape)}")
        for name, values in (("weights", self.weights), ("bias", self.bias)):
            if len(invalid_indices := np.argwhere(~np.isfinite(values))):
                index = invalid_indices[0].tolist()
                raise InvalidInputError(f"{name} must be finite, but {name}{index} is {values[tuple(index)]}")

    def open_states(self, manifest: Manifest) -> StateReader:
        return StateReader(manifest, self.array_name, self.layer_index)

    def score_rows(self, manifest: Manifest, rows: np.ndarray) -> np.ndarray:
        reader = self.open_states(manifest)
        return self._bind_part(reader)(reader.stored.read_rows(rows), rows)

    def score_blocks(self, manifests: Sequence[Manifest]) -> Iterator[ScoredBlock]:
        """Each block is read, checked and scored while it is in the processor's cache."""
        for part_index, reader in enumerate(map(self.open_states, manifests)):
            score_values = self._bind_part(reader)
            for start, values in reader.stored.iterate_blocks():
                rows = slice(start, start + len(values))
                yield ScoredBlock(part_index, rows, score_values(values, rows))

    def _bind_part(self, reader: StateReader) -> Callable[[np.ndarray, slice | np.ndarray], np.ndarray]:
        """A function of stored values and their rows in the part. It uses one thread, since each task has its own."""
        if not reader.is_quantized:
            return lambda values, _: kernels.score(values, self.weights, self.bias, threads=1)
        weights, bias = fold_statistics(self.weights, self.bias, reader.channel_statistics)
        return lambda values, rows: score_quantized(values, reader.token_scales[rows], weights, bias)


def _to_float32(name: str, values: Any) -> np.ndarray:
    return np.array(to_numpy(name, as_array(values) if is_tensor(values) else values), np.float32, order="C")
