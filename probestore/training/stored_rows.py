"""Input rows, looked up by prompt hash in stores that are only read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from probestore.layers import Layer
from probestore.store import HarvestSettings, Store
from probestore.store.catalog import Catalog
from probestore.store.selection import select_parts
from probestore.store.texts import read_records
from probestore.training.splits import IndexArray, Mask


def find_stored_rows(store: Store, prompt_hashes: IndexArray) -> IndexArray:
    """For each hash, the index of a finished row with that prompt, or -1."""
    finished_rows = store.finished_rows
    row_by_hash = dict(zip(store.prompt_hashes[finished_rows].tolist(), finished_rows.tolist(), strict=True))
    return np.array([row_by_hash.get(prompt_hash, -1) for prompt_hash in prompt_hashes.tolist()], np.int64)


@dataclass(frozen=True)
class StoredRows:
    """The `Store` readers that scoring needs. Row `i` is row `row_indices[i]` of `catalogs[store_indices[i]]`."""

    catalogs: tuple[Catalog, ...]
    store_indices: IndexArray
    row_indices: IndexArray

    @property
    def settings(self) -> HarvestSettings:
        return self.catalogs[0].metadata.settings

    @cached_property
    def records(self) -> pa.Table:
        tables = []
        for store_index, catalog in enumerate(self.catalogs):
            finished_rows, rows = Store(catalog).finished_rows, self.row_indices[self.store_indices == store_index]
            tables.append(read_records(select_parts(catalog, finished_rows)).take(np.searchsorted(finished_rows, rows)))
        return pa.concat_tables(tables).take(np.argsort(np.argsort(self.store_indices, kind="stable")))

    def last(self, layer: Layer, rows: IndexArray) -> torch.Tensor:
        return self._gather_rows(rows, lambda store, indices: store.last(layer, indices))

    def generated(self, decode_step: int, layer: Layer, rows: IndexArray) -> torch.Tensor:
        return self._gather_rows(rows, lambda store, indices: store.generated(decode_step, layer, indices))

    def _gather_rows(self, rows: IndexArray, read_rows: Callable[[Store, IndexArray], torch.Tensor]) -> torch.Tensor:
        store_indices, row_indices = self.store_indices[rows], self.row_indices[rows]
        masks: list[Mask] = [store_indices == store_index for store_index in range(len(self.catalogs))]
        tensors = [
            read_rows(Store(catalog), row_indices[mask]) for catalog, mask in zip(self.catalogs, masks, strict=True)
        ]
        return torch.cat(tensors)[np.argsort(np.argsort(store_indices, kind="stable"))]
