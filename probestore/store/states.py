"""Reads one layer of one hook point of a part: as floats, or as int8 values with their statistics."""

from functools import cached_property

import numpy as np

from probestore.kernels.dequantization import average_quantized_rows, dequantize_rows
from probestore.store.format import CHANNEL_STATISTICS_ARRAY, TOKEN_SCALES_ARRAY, format_statistics_name
from probestore.store.manifests import Manifest
from probestore.store.parts import as_tensor


class StateReader:
    """`stored` reads the values as they are in the file. Floats are NumPy arrays, in which uint16 is bfloat16 bits.

    A `dtype` argument is what int8 values become: "uint16" by default, or "float32". Stored floats keep their dtype.
    """

    def __init__(self, manifest: Manifest, array_name: str, layer_index: int) -> None:
        self._manifest, self._array_name, self._layer_index = manifest, array_name, layer_index
        self.stored = manifest.open_layer(array_name, layer_index)
        self.is_quantized = manifest.arrays[array_name].dtype == "int8"

    @cached_property
    def token_scales(self) -> np.ndarray:
        """float32 [tokens], if `is_quantized`."""
        return self._read_statistics(TOKEN_SCALES_ARRAY)[:, 0]

    @cached_property
    def channel_statistics(self) -> np.ndarray:
        """float32 [2, width], if `is_quantized`: each channel's centre, then its scale."""
        return self._read_statistics(CHANNEL_STATISTICS_ARRAY)

    def read_all(self, dtype: str | None = None) -> np.ndarray:
        return self._to_floats(self.stored.read_all(), slice(None), dtype)

    def read_rows(self, rows: np.ndarray, dtype: str | None = None) -> np.ndarray:
        return self._to_floats(self.stored.read_rows(rows), rows, dtype)

    def read_means(self, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The float32 mean of each run of `rows`. A run starts at its entry of `offsets`, and ends at the next."""
        from torch.nn.functional import embedding_bag

        values = self.stored.read_all()
        if self.is_quantized:
            return average_quantized_rows(values, self.token_scales, self.channel_statistics, rows, offsets)
        return embedding_bag(as_tensor(rows), as_tensor(values).float(), as_tensor(offsets), mode="mean").numpy()

    def _read_statistics(self, kind: str) -> np.ndarray:
        return self._manifest.open_layer(format_statistics_name(self._array_name, kind), self._layer_index).read_all()

    def _to_floats(self, values: np.ndarray, rows: np.ndarray | slice, dtype: str | None) -> np.ndarray:
        if not self.is_quantized:
            return values
        scales = self.token_scales[rows]
        return dequantize_rows(values, scales, self.channel_statistics, dtype=dtype or "uint16", threads=1)
