"""Which of a store's sources have not been read to their end."""

from collections.abc import Sequence

from probestore.store.manifests import Manifest


def find_open_row_groups(row_groups: Sequence[Manifest], column_updates: Sequence[Manifest]) -> list[int]:
    """The index of each source's last row group, if more input rows follow it."""
    last_indices = {manifest.row_group.source_index: index for index, manifest in enumerate(row_groups)}
    updates = (manifest.column_update for manifest in column_updates)
    ended_attempt_ids = {update.row_group_attempt_id for update in updates if update.ends_source}
    return [
        index
        for index in last_indices.values()
        if row_groups[index].row_group.has_more_rows and row_groups[index].attempt_id not in ended_attempt_ids
    ]
