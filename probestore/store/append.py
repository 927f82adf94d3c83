"""Adding rows: the hashes of their prompts, and the row group that assigns them to parts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from probestore.store.catalog import Catalog
from probestore.store.format import (
    DOCUMENT_COLUMN,
    INPUTS_ARRAY,
    PLAN_ARRAY,
    ROW_GROUP_KIND,
    WINDOWS_ARRAY,
    PartSpec,
    RowGroupAttributes,
    format_manifest_name,
)
from probestore.store.inputs import encode_table
from probestore.store.manifests import ArrayPayload, Manifest, commit_manifest
from probestore.store.windows import count_documents


def hash_prompt(
    text: str, is_chat: bool, literal_spans: Sequence[tuple[int, int]] = (), token_ids: np.ndarray | None = None
) -> int:
    """`literal_spans` distinguish a control token's spelling from the token itself, since both have the same text.

    A prompt given as `token_ids` is hashed by those alone, since different ids can decode to the same text.
    """
    if token_ids is not None:
        digest = hashlib.sha256(b"ids:" + token_ids.astype("<i4").tobytes())
    else:
        spans = "".join(f"[{start},{end}]" for start, end in literal_spans) if literal_spans else ""
        digest = hashlib.sha256(f"{'chat' if is_chat else 'text'}{spans}:".encode())
        digest.update(text.encode())
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


@dataclass(frozen=True)
class RowGroupPlan:
    """A row group before it has a position in a store. `rows_by_part` holds indices into `prompt_hashes`.

    `token_counts` estimates each part's distinct tokens. With `windows`, the inputs have one row for each document.
    """

    prompt_hashes: np.ndarray
    rows_by_part: Sequence[np.ndarray]
    token_counts: Sequence[int]
    encoded_inputs: ArrayPayload
    column_names: list[str]
    input_row_count: int
    windows: np.ndarray | None  # WINDOWS_ARRAY, with documents counted from this row group's first
    content_hash: str | None

    @staticmethod
    def build(
        prompt_hashes: np.ndarray,
        inputs: pa.Table,
        rows_by_part: Sequence[np.ndarray],
        token_counts: Sequence[int],
        windows: np.ndarray | None = None,
        content_hash: str | None = None,
    ) -> RowGroupPlan:
        encoded_inputs, names = encode_table(inputs), inputs.column_names
        return RowGroupPlan(
            prompt_hashes, rows_by_part, token_counts, encoded_inputs, names, len(inputs), windows, content_hash
        )

    @property
    def input_bytes(self) -> int:
        return self.encoded_inputs.values.nbytes


def commit_row_group(catalog: Catalog, row_group: RowGroupPlan, source_index: int, has_more_rows: bool) -> Manifest:
    """Commit the row group that follows those of `catalog`. The result may be a concurrent writer's."""
    hashes = row_group.prompt_hashes
    plan = np.empty((len(hashes), 3), np.int64)
    parts: list[PartSpec] = []
    for rows, token_count in zip(row_group.rows_by_part, row_group.token_counts, strict=True):
        number = catalog.part_count + len(parts)
        plan[rows] = np.column_stack([np.full(len(rows), number), np.arange(len(rows)), hashes[rows]])
        digest = hashlib.sha256(catalog.metadata.settings.fingerprint.encode())
        digest.update(np.column_stack([catalog.row_count + rows, hashes[rows]]).astype("<i8").tobytes())
        parts.append(PartSpec(number, len(rows), token_count, digest.hexdigest()[:16]))
    attributes = RowGroupAttributes(
        first_row=catalog.row_count,
        row_count=len(hashes),
        source_index=source_index,
        column_names=row_group.column_names,
        parts=parts,
        metadata_copy=catalog.metadata.to_json(),
        input_row_count=row_group.input_row_count,
        content_hash=row_group.content_hash,
        has_more_rows=has_more_rows,
    )
    payloads = {PLAN_ARRAY: ArrayPayload(plan), INPUTS_ARRAY: row_group.encoded_inputs}
    if row_group.windows is not None:
        windows = row_group.windows.copy()
        windows[:, DOCUMENT_COLUMN] += count_documents(catalog)
        payloads[WINDOWS_ARRAY] = ArrayPayload(windows)
    name = format_manifest_name(ROW_GROUP_KIND, catalog.row_group_count)
    return commit_manifest(catalog.storage, name, attributes.to_json(), payloads)
