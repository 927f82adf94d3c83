"""An array's zarr.json, which follows from its entry in a manifest."""

import json
import math
from itertools import product

import numpy as np
from crc32c import crc32c

from probestore.store.format import BFLOAT16_ATTRIBUTES, ArrayMetadata, Json, list_dimension_names

ZSTD_LEVEL = 1


def split_shape(shape: list[int]) -> tuple[int, int, list[int]]:
    """The number of layers, the rows in each, and the shape of a row."""
    layer_count, row_count, *row_shape = shape if len(shape) == 3 else [1, *shape]
    return layer_count, row_count, row_shape


def encode_array_document(array: ArrayMetadata, attributes: Json, has_dimension_names: bool = True) -> bytes:
    """Version 0.1.0 wrote no dimension names."""
    shape, rows_per_chunk = array.shape, array.rows_per_chunk
    layer_count, row_count, row_shape = split_shape(shape)
    bytes_codec, checksum_codec = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}
    zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
    sharding = {
        "chunk_shape": [1, rows_per_chunk, *row_shape][-len(shape) :],
        "codecs": [bytes_codec, zstd, checksum_codec] if array.is_compressed else [bytes_codec, checksum_codec],
        "index_codecs": [bytes_codec, checksum_codec],
        "index_location": "end",
    }
    shard_shape = [layer_count // len(array.shards), math.ceil(row_count / rows_per_chunk) * rows_per_chunk, *row_shape]
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": array.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape[-len(shape) :]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": attributes,
    }
    if has_dimension_names:
        document["dimension_names"] = list_dimension_names(array.path, len(shape))
    return json.dumps(document).encode()


def rebuild_array_document(array: ArrayMetadata) -> bytes:
    """The manifest lacks the optional attribute and the dimension names, but its checksum tells which were present."""
    variants = product([BFLOAT16_ATTRIBUTES, {}], [True, False])
    documents = [encode_array_document(array, *variant) for variant in variants]
    return next((document for document in documents if crc32c(document) == array.metadata_crc32c), documents[0])


def is_equivalent_document(document: bytes, array: ArrayMetadata) -> bool:
    """True if a Zarr library has only reformatted the committed zarr.json, or added to it."""
    expected = json.loads(rebuild_array_document(array))
    try:
        actual = json.loads(document)
        if np.dtype(array.dtype).itemsize == 1:  # zarr-python omits the byte order of these
            for fields in (expected, actual):
                fields["codecs"][0]["configuration"]["codecs"][0].pop("configuration", None)
        has_attributes = expected.pop("attributes").items() <= actual["attributes"].items()
        return has_attributes and all(actual[key] == value for key, value in expected.items())
    except ValueError, LookupError, TypeError, AttributeError:
        return False
