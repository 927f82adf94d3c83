"""Exports one hook point of a store as a flat Zarr array with coordinates, which xarray opens."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from probestore.errors import InvalidInputError
from probestore.layers import RESIDUAL, LayerChoice, get_layer_depth
from probestore.progress import show_progress
from probestore.store.catalog import Catalog
from probestore.store.copy_settings import select_stored_layers, select_stored_tokens, select_stored_widths
from probestore.store.copying import StoreSource, load_sources
from probestore.store.format import ACTIVATIONS_ARRAY, LAST_TOKEN_ARRAY, METADATA_KEY, format_array_name
from probestore.store.manifests import Manifest
from probestore.store.parts import TokenIndex, as_tensor
from probestore.store.reader import Store
from probestore.store.selection import select_parts
from probestore.store.states import StateReader
from probestore.store.storage import Storage, open_storage, translate_storage_errors

CHUNK_BYTES = 1 << 24
CHUNKS_PER_BLOCK = 16  # A block is gathered at once. Its rows are spread over parts, so a larger one rereads less.


class _Block(NamedTuple):
    """Consecutive tokens of the export. For each part: its manifest, its stored tokens, and their indices here."""

    coordinates: dict[str, np.ndarray]
    sources: list[tuple[Manifest, np.ndarray, np.ndarray]]


def export(
    store: StoreSource,
    out: str | os.PathLike[str],
    *,
    layers: LayerChoice | None = None,
    hook_point: str | None = None,
    tokens: Literal["all", "last"] | None = None,
) -> str:
    """Write a Zarr group with one array, `activations`, in row order. bfloat16 and int8 become float32.

    Its dimensions are (layer, token, channel), with the coordinates `row`, `position` and `token_id` for each token of
    each row, or (layer, row, channel) for last tokens. The layer "embed" has the coordinate -1.

    Args:
        store: A finished store, or its location.
        out: A directory or an s3:// address that is new or empty.
        layers: As for `harvest`. All stored layers by default.
        hook_point: By default the residual stream if it is stored, and otherwise the store's first hook point.
        tokens: "last" exports only each prompt's last token.

    Returns:
        The absolute location of `out`.

    Raises:
        InvalidInputError: `store` is unfinished or lacks what is selected, or `out` is inside it or holds files.
        CorruptStoreError: The store's data is missing or fails its checksum.

    Example:
        >>> xarray.open_zarr(probestore.export("acts.zarr", "flat.zarr", tokens="last")).activations.sel(layer=12)
    """
    (catalog,), storage = load_sources([store], out), open_storage(out)
    settings, selected_layers = catalog.metadata.settings, select_stored_layers(catalog, layers)
    if hook_point is None:
        hook_point = RESIDUAL if RESIDUAL in settings.hook_points else settings.hook_points[0]
    width = select_stored_widths(catalog, [hook_point])[hook_point]
    has_all_tokens = select_stored_tokens(catalog, tokens) == "all"
    array_name = format_array_name(ACTIVATIONS_ARRAY if has_all_tokens else LAST_TOKEN_ARRAY, hook_point)
    dtype = np.dtype("float16" if settings.store_dtype == "float16" else "float32")
    with translate_storage_errors(storage, "export to"):
        if storage.list_names([""])[0]:
            raise InvalidInputError(f"out {storage.location} holds files, which are left as they are")
    lengths = Store(catalog).lengths() if has_all_tokens else np.ones(catalog.row_count, np.int64)
    row_offsets, dimension = np.append(0, lengths.cumsum()), "token" if has_all_tokens else "row"
    token_count = int(row_offsets[-1])
    chunk_length = min(token_count, max(1, CHUNK_BYTES // (width * dtype.itemsize)))
    block_length = min(math.ceil(token_count / chunk_length), CHUNKS_PER_BLOCK) * chunk_length
    coordinate_names = ["row", "position", "token_id"] if has_all_tokens else ["row"]

    group = _FlatGroup(storage)
    layer_coordinates = np.array([get_layer_depth(layer) - 1 for layer in selected_layers], np.int64)
    group.add_array("layer", {"layer": len(selected_layers)}, [len(selected_layers)], "int64")
    for name in coordinate_names:
        group.add_array(name, {dimension: token_count}, [block_length], "int64")
    sizes = {"layer": len(selected_layers), dimension: token_count, "channel": width}
    attributes = {"coordinates": " ".join(coordinate_names)} if has_all_tokens else {}
    group.add_array("activations", sizes, [1, chunk_length, width], dtype.name, attributes)
    with group, show_progress("Exporting", token_count, f"{dimension}s") as advance:
        group.write_chunk("layer", [0], layer_coordinates)
        values = np.empty((block_length, width), dtype)
        for block_index, block in enumerate(_iterate_blocks(catalog, row_offsets, block_length, has_all_tokens)):
            block_token_count = len(block.coordinates["row"])
            values[block_token_count:] = 0
            for name, coordinates in block.coordinates.items():
                group.write_chunk(name, [block_index], np.pad(coordinates, (0, block_length - block_token_count)))
            for output_index, layer in enumerate(selected_layers):
                for manifest, stored_tokens, indices in block.sources:
                    reader = StateReader(manifest, array_name, settings.layers.index(layer))
                    values[indices] = as_tensor(reader.read_rows(stored_tokens, "float32")).float().numpy()
                for start in range(0, block_token_count, chunk_length):
                    chunk_index = [output_index, (block_index * block_length + start) // chunk_length, 0]
                    group.write_chunk("activations", chunk_index, values[start : start + chunk_length])
            advance(block_token_count)
        root_attributes = {"model": catalog.metadata.model.name, "hook_point": hook_point}
        group.commit(root_attributes | {"store_dtype": settings.store_dtype, "rounded_from": settings.rounded_from})
    return storage.location


def _iterate_blocks(
    catalog: Catalog, row_offsets: np.ndarray, block_length: int, has_all_tokens: bool
) -> Iterator[_Block]:
    for start in range(0, row_offsets[-1], block_length):
        offsets = np.arange(start, min(start + block_length, row_offsets[-1]))
        rows = row_offsets.searchsorted(offsets, side="right") - 1
        selections = select_parts(catalog, rows)
        if not has_all_tokens:
            yield _Block({"row": rows}, list(selections))
            continue
        positions, token_ids, sources = offsets - row_offsets[rows], np.empty(len(rows), np.int64), []
        for manifest, local_rows, indices in selections:
            index = TokenIndex.from_manifest(manifest)
            stored_tokens = index.locate_tokens(local_rows, positions[indices])
            token_ids[indices] = index.token_ids[stored_tokens]
            sources.append((manifest, stored_tokens, indices))
        yield _Block({"row": rows, "position": positions, "token_id": token_ids}, sources)


class _FlatGroup:
    """Writes uncompressed Zarr v3 arrays. The metadata comes last, because Zarr reads a missing chunk as zeros.

    As a context manager, it deletes what it has written after an error.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._arrays: dict[str, dict[str, Any]] = {}
        self._written_keys: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and self._written_keys:  # Without any, the files may be a concurrent export's.
            with suppress(OSError):
                for name in self._arrays:
                    self._storage.delete(name)

    def add_array(
        self,
        name: str,
        sizes: Mapping[str, int],
        chunk_shape: list[int],
        dtype: str,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        self._arrays[name] = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(sizes.values()),
            "dimension_names": list(sizes),
            "data_type": dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": 0,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
            "attributes": attributes or {},
        }

    def write_chunk(self, name: str, chunk_index: list[int], values: np.ndarray) -> None:
        self._write_file("/".join([name, "c", *map(str, chunk_index)]), values.reshape(-1).view(np.uint8))

    def commit(self, attributes: Mapping[str, Any]) -> None:
        for name, document in self._arrays.items():
            self._write_file(f"{name}/{METADATA_KEY}", json.dumps(document).encode())
        consolidated = {"kind": "inline", "must_understand": False, "metadata": self._arrays}
        root = {"zarr_format": 3, "node_type": "group", "attributes": attributes, "consolidated_metadata": consolidated}
        with translate_storage_errors(self._storage, "export to"):
            self._storage.flush(self._written_keys)
            self._storage.set_if_not_exists(METADATA_KEY, json.dumps(root).encode())

    def _write_file(self, key: str, data: bytes | np.ndarray) -> None:
        with translate_storage_errors(self._storage, "export to"):
            self._storage.write(key, [data])
        self._written_keys.append(key)
