"""Rebuilding a part's manifest from its arrays, after its zarr.json was overwritten or corrupted.

Every attribute of a part follows from its arrays and its row group. Row groups and column updates cannot be rebuilt:
their source, token estimates and target row group are recorded nowhere else.
"""

import numpy as np

from probestore.store.append import hash_prompt
from probestore.store.arrays import CorruptDataError, recover_array_metadata
from probestore.store.catalog import group_by_part
from probestore.store.format import (
    ACTIVATIONS_ARRAY,
    ANNOTATIONS_ARRAY,
    INDEX_ARRAY,
    PLAN_ARRAY,
    PROMPT_HASH_COLUMN,
    TEXT_ARRAY,
    PartSpec,
    StoreMetadata,
    encode_manifest,
    format_array_name,
)
from probestore.store.manifests import Manifest, encode_group, is_attempt_file
from probestore.store.parts import TokenIndex, compute_part_attributes, describe_state_arrays, read_part_text


def rebuild_part_manifest(row_group: Manifest, part: PartSpec) -> bytes | None:
    """Return a zarr.json for a complete attempt at `part` that passes its checksums and has the planned prompts."""
    (file_names,) = row_group.storage.list_names([part.name])
    for attempt_id in sorted({name.partition("-")[0] for name in file_names if is_attempt_file(name)}):
        try:
            if manifest_bytes := _rebuild_attempt(
                row_group, part, attempt_id, f"{attempt_id}-{ANNOTATIONS_ARRAY}" in file_names
            ):
                return manifest_bytes
        except CorruptDataError:
            continue
    return None


def _rebuild_attempt(row_group: Manifest, part: PartSpec, attempt_id: str, has_annotations: bool) -> bytes | None:
    storage, metadata = row_group.storage, StoreMetadata.from_json(row_group.row_group.metadata_copy)
    settings, hidden_size = metadata.settings, metadata.model.hidden_size
    array_names = [*describe_state_arrays(settings, hidden_size, 0, 0), INDEX_ARRAY, TEXT_ARRAY]
    array_names += [ANNOTATIONS_ARRAY] * has_annotations
    arrays = {name: recover_array_metadata(storage, f"{part.name}/{attempt_id}-{name}") for name in array_names}
    manifest = Manifest(storage, part.name, attempt_id, arrays, {})

    # An array's zarr.json has no checksum of its own, so its dtype and shape are checked against the other arrays.
    if (arrays[INDEX_ARRAY].dtype, arrays[TEXT_ARRAY].dtype) != ("int32", "uint8"):
        return None
    activations = arrays.get(format_array_name(ACTIVATIONS_ARRAY, settings.hook_points[0]))
    token_count = activations.shape[1] if activations else None
    try:
        text = read_part_text(manifest)
        index = _parse_index(
            manifest.open_layer(INDEX_ARRAY).read_all(), part.row_count, token_count, settings.stores_completions
        )
    except ValueError:
        return None
    for name, (dtype, shape) in describe_state_arrays(
        settings, hidden_size, part.row_count, len(index.token_ids)
    ).items():
        if (arrays[name].dtype, arrays[name].shape) != (dtype.replace("bfloat16", "uint16"), shape):
            return None

    plan = row_group.open_layer(PLAN_ARRAY).read_all()
    expected_hashes = plan[group_by_part(plan)[part.number], PROMPT_HASH_COLUMN].tolist()
    if len(text.prompts) != part.row_count or any(
        expected_hash not in (hash_prompt(prompt, is_chat=False), hash_prompt(prompt, is_chat=True))
        and expected_hash != hash_prompt(prompt, is_chat=False, token_ids=index.token_ids[index.locate_row(row)])
        for row, (prompt, expected_hash) in enumerate(zip(text.prompts, expected_hashes, strict=True))
    ):
        return None
    attributes = compute_part_attributes(part, index, text, bool(settings.decode_steps))
    return encode_group(encode_manifest(attributes.to_json(), attempt_id, arrays))


def _parse_index(values: np.ndarray, row_count: int, token_count: int | None, has_generated_counts: bool) -> TokenIndex:
    """Raise ValueError unless exactly one token count splits `values` into a consistent index."""
    # With `count` tokens, the span offsets start at 0, and end at the number of (start, length) pairs after them.
    counts = np.arange(1, len(values) - 2 * row_count - 1) if token_count is None else np.array([token_count])
    counts = counts[counts + 2 * row_count < len(values)]
    last_offsets = counts + 2 * row_count
    spans_end = len(values) - row_count * has_generated_counts
    is_candidate = (values[counts + row_count] == 0) & (2 * values[last_offsets] == spans_end - last_offsets - 1)
    candidates = [TokenIndex.from_array(values, count, row_count) for count in counts[is_candidate]]
    (index,) = (
        candidate
        for candidate in candidates
        if (np.diff(candidate.span_offsets) > 0).all() and candidate.spans.sum(axis=1).max() == len(candidate.token_ids)
    )
    return index
