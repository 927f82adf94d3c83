"""Estimates the work that a harvest has left, and checks it against the free disk space."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from probestore.errors import InvalidInputError
from probestore.harvesting.partitioner import ActivationBytes
from probestore.models.description import ModelDescription
from probestore.store.append import RowGroupPlan
from probestore.store.format import HarvestSettings, PartSpec
from probestore.store.parts import count_state_files
from probestore.store.writer import StoreWriter


@dataclass(frozen=True)
class HarvestEstimate:
    """The pending work. `byte_count` is before any compression of activations, and `free_bytes` is None on S3.

    With `sampled_row_count`, the counts are extrapolated from that many input rows. If the input's length is unknown,
    they cover only those, and `is_lower_bound` is true. With windows, the row counts are those of windows.
    """

    row_count: int
    pending_row_count: int
    part_count: int
    distinct_token_count: int
    byte_count: int
    file_count: int
    free_bytes: int | None
    sampled_row_count: int | None = None
    is_lower_bound: bool = False

    def check_free_space(self, location: str) -> None:
        if self.free_bytes is not None and self.byte_count > self.free_bytes:
            raise InvalidInputError(
                f"{location} needs {'about ' * bool(self.sampled_row_count)}{decimal(self.byte_count)} more, and its "
                f"disk has {decimal(self.free_bytes)} free: free some space, or take fewer rows with --limit, "
                "or store less with --layers or --tokens last"
            )


def estimate_harvest(
    writer: StoreWriter,
    settings: HarvestSettings,
    model: ModelDescription,
    stored_row_count: int,
    pending_parts: Sequence[PartSpec],
    plan: RowGroupPlan | None,
    scale: float = 1,
) -> HarvestEstimate:
    """The work of `pending_parts`, and `scale` times that of `plan`."""
    new_row_count = new_token_count = new_part_count = input_bytes = 0
    if plan:
        new_row_count, new_token_count, new_part_count, input_bytes = (
            round(count * scale)
            for count in (len(plan.prompt_hashes), sum(plan.token_counts), len(plan.token_counts), plan.input_bytes)
        )
    row_count = new_row_count + sum(part.row_count for part in pending_parts)
    token_count = new_token_count + sum(part.estimated_token_count for part in pending_parts)
    part_count = new_part_count + len(pending_parts)
    sizes = ActivationBytes.from_settings(settings, model)
    # A part's manifest is one file, and each of its index, text and annotations two more.
    mean_counts = (count // max(part_count, 1) for count in (row_count, token_count))
    part_file_count = 1 + 2 * 3 + count_state_files(settings, model.hidden_size, *mean_counts)
    row_group_file_count = (1 + 2 * (2 + bool(settings.window))) * round(scale) if plan else 0
    return HarvestEstimate(
        row_count=stored_row_count + new_row_count,
        pending_row_count=row_count,
        part_count=part_count,
        distinct_token_count=token_count,
        byte_count=token_count * sizes.per_token
        + row_count * sizes.per_row
        + part_count * sizes.per_part
        + input_bytes,
        file_count=part_count * part_file_count + row_group_file_count + (writer.metadata is None),
        free_bytes=writer.get_free_bytes(),
    )
