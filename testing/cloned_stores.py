"""Stores of very many parts, written in seconds: manifests and plans are real, and all parts name the same arrays."""

import os
import secrets
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from probestore.store.arrays import write_array
from probestore.store.catalog import Catalog
from probestore.store.format import (
    INPUTS_ARRAY,
    PLAN_ARRAY,
    ROW_GROUP_KIND,
    PartSpec,
    encode_manifest,
    format_manifest_name,
)
from probestore.store.inputs import encode_table
from probestore.store.manifests import encode_group, format_manifest_key
from probestore.store.storage import open_storage
from probestore.store.writer import StoreWriter
from testing.synthetic_stores import write_synthetic_store

ROWS_PER_PART = 4
HIDDEN_SIZE = 8


def write_cloned_store(location, part_count, parts_per_row_group):
    """Every value of the last token of row `i` is `i % ROWS_PER_PART + 1`. The first row group has one part."""
    write_synthetic_store(
        location,
        [[token_id] for token_id in range(1, ROWS_PER_PART + 1)],
        [np.arange(ROWS_PER_PART)],
        lambda index: torch.tensor(index.token_ids)[:, None].repeat(1, HIDDEN_SIZE),
        HIDDEN_SIZE,
    )
    append_cloned_parts(location, part_count - 1, parts_per_row_group)
    return StoreWriter(location).finish()


def append_cloned_parts(location, part_count, parts_per_row_group):
    """Commit row groups and their parts, as a harvest that is killed just before its end does."""
    catalog = Catalog.load(storage := open_storage(location))
    (first_row_group,), (first_part,) = catalog.get_row_groups([0]), catalog.find_part_manifests([0])
    part_numbers = range(catalog.part_count, catalog.part_count + part_count)
    for row_group_index, start in enumerate(range(0, part_count, parts_per_row_group), catalog.row_group_count):
        numbers = part_numbers[start : start + parts_per_row_group]
        parts = [PartSpec(number, ROWS_PER_PART, ROWS_PER_PART, secrets.token_hex(8)) for number in numbers]
        rows = np.arange(numbers.start * ROWS_PER_PART, numbers.stop * ROWS_PER_PART)
        name, attempt_id = format_manifest_name(ROW_GROUP_KIND, row_group_index), secrets.token_hex(8)
        values = {
            PLAN_ARRAY: np.column_stack([*np.divmod(rows, ROWS_PER_PART), rows]),
            INPUTS_ARRAY: encode_table(pa.table({"row": rows})).values,
        }
        arrays = {key: write_array(storage, f"{name}/{attempt_id}-{key}", values[key], False, {}) for key in values}
        attributes = replace(first_row_group.row_group, first_row=int(rows[0]), row_count=len(rows), parts=parts)
        storage.write(
            format_manifest_key(name), [encode_group(encode_manifest(attributes.to_json(), attempt_id, arrays))]
        )
        for part in parts:
            storage.write(format_manifest_key(part.name), [encode_group(first_part.attributes | {"hash": part.hash})])


def upload_store(directory, server, prefix):
    """Copy a local store into the bucket of `testing.s3_mock`, and return its address."""
    for parent, _, names in os.walk(directory):
        for name in names:
            path = Path(parent, name)
            server.objects[f"{prefix}/{path.relative_to(directory)}"] = path.read_bytes()
    return f"s3://acts/{prefix}"
