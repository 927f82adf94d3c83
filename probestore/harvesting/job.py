"""One harvest: validated without writing anything, then run."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
from rich.filesize import decimal

from probestore.cluster import Cluster, open_cluster
from probestore.config import ClusterConfig, HarvestConfig, InputConfig
from probestore.data.rows import DataSource, read_rows
from probestore.data.template import Template
from probestore.engine import Engine
from probestore.errors import InvalidInputError, ProbestoreError
from probestore.harvesting.estimate import HarvestEstimate, estimate_harvest
from probestore.harvesting.input_stream import InputGroup, InputStream
from probestore.harvesting.planner import PlannedGroup, RowGroupPlanner
from probestore.harvesting.prompt_texts import RenderingOptions
from probestore.harvesting.stored_rows import StoredRowChecker
from probestore.harvesting.task_stream import TaskStream
from probestore.harvesting.worker import HarvestWorker
from probestore.models.devices import resolve_device
from probestore.models.source import ModelSource
from probestore.progress import show_progress
from probestore.store import HarvestSettings, Store
from probestore.store.writer import StoreWriter


@dataclass(kw_only=True)
class HarvestJob:
    """`settings.compute_dtype` may still be "auto": an existing store resolves it, or else the workers do.

    An input of one row group is checked and planned in the constructor. A longer one is checked as it is harvested.
    """

    rows: DataSource
    inputs: pa.Table | None
    template: Template | None
    model: ModelSource | Engine
    settings: HarvestSettings
    out: str | os.PathLike[str]
    config: HarvestConfig
    input_config: InputConfig
    device: str
    rendering: RenderingOptions
    validate_engine: Callable[[Engine], object] | None = None  # called by each worker once it has loaded the model

    def __post_init__(self) -> None:
        self._source = self.model.source if isinstance(self.model, Engine) else self.model
        self._writer = StoreWriter(self.out)
        self.truncate = self.input_config.truncate
        self._planner = RowGroupPlanner(self._source, self.template, self.rendering, self.settings, self.truncate)
        self._stream = InputStream(self._planner, self.rows, self.inputs, self.input_config)
        self._match_store()

    def _match_store(self) -> None:
        """Compare the job with the writer's snapshot of the store. Plan the new rows of an input of one row group."""
        if metadata := self._writer.metadata:
            if self.settings.compute_dtype == "auto":
                self.settings = replace(self.settings, compute_dtype=metadata.settings.compute_dtype)
            self._writer.validate_settings(self.settings)
        if self._stream.is_single_group:
            self._stream.restart()
            self._stored_groups = list(StoredRowChecker(self._writer, self._stream, self.config).check_stored_groups())
            new_group = self._stream.take_rows()
            self._new_plan = new_group.planned.plan if new_group else None
            self._stream.restart()

    @cached_property
    def table(self) -> pa.Table:
        """All of `rows`, for a workflow that holds them anyway."""
        config = self.input_config
        return read_rows(self.rows, config.limit, columns=config.columns, options=config.read)

    @cached_property
    def prompt_hashes(self) -> np.ndarray:
        """An int64 for each row of `table`. The store's format fixes the hash, so it never changes."""
        if self._stream.only_group:
            return self._stream.only_group.prompt_hashes
        return self._planner.render_prompts(self.table, 0).hashes

    def select_rows(self, row_indices: np.ndarray) -> HarvestJob:
        """The same job for some rows of `table`."""
        inputs = None if self.inputs is None else self.inputs.take(row_indices)
        input_config = InputConfig(truncate=self.truncate)
        return replace(self, rows=self.table.take(row_indices), inputs=inputs, input_config=input_config)

    def open_cluster(self, config: ClusterConfig) -> AbstractContextManager[Cluster]:
        """Open workers that can run this job."""
        if self.is_model_loaded:
            if config.address or config.accelerator or config.workers not in (None, 1):
                raise InvalidInputError(
                    f"a loaded model runs in this process, so it cannot use workers={config.workers}, "
                    f"address={config.address!r} or accelerator={config.accelerator!r}: pass its name or directory"
                )
            config = replace(config, workers=1)
        return open_cluster(**asdict(config), device=self.device)

    @property
    def is_model_loaded(self) -> bool:
        return isinstance(self.model, Engine) or self.model.loaded is not None

    def estimate(self) -> HarvestEstimate:
        """Exact for an input of one row group. Otherwise it plans a sample, and assumes that stored rows match."""
        if not self._stream.is_single_group:
            with show_progress("Estimating from a sample", 2, "steps") as advance:
                sample = self._stream.read_sample()
                advance(1)
                planned = sample.planned
                advance(1)
            return self._extrapolate_plan(sample, planned, self._count_matching_rows())
        parts = [part.spec for stored in self._stored_groups for part in stored.pending_parts]
        stored_row_count = sum(stored.store_row_count for stored in self._stored_groups)
        model = self._source.identity
        return estimate_harvest(self._writer, self.settings, model, stored_row_count, parts, self._new_plan)

    def _count_matching_rows(self) -> int:
        """The input rows of the stored source that the input continues, judged by its first row group."""
        checker = StoredRowChecker(self._writer, self._stream, self.config)
        if (stored := next(checker.check_stored_groups(), None)) is None:
            return 0
        self._stream.push_back(stored.group)
        return sum(
            self._writer.catalog.get_row_group(index).row_group.input_row_count for index in checker.list_indices()
        )

    def _extrapolate_plan(self, sample: InputGroup, planned: PlannedGroup, stored_count: int) -> HarvestEstimate:
        """The work for the input after its first `stored_count` rows, if those resemble `sample`."""
        total_count = sample.rows.estimated_total_rows
        new_count = sample.row_count if total_count is None else max(total_count - stored_count, 0)
        estimate = estimate_harvest(
            self._writer,
            self.settings,
            self._source.identity,
            round(stored_count * len(planned.plan.prompt_hashes) / sample.row_count),
            self._writer.catalog.missing_parts if stored_count else [],
            planned.plan,
            new_count / sample.row_count,
        )
        return replace(estimate, sampled_row_count=sample.row_count, is_lower_bound=total_count is None)

    def _check_free_space(self, group: InputGroup, planned: PlannedGroup) -> None:
        """`group` is the first that the store lacks."""
        if not self._stream.is_single_group:
            self._extrapolate_plan(group, planned, group.first_row).check_free_space(self._writer.location)

    def run(self, cluster: Cluster) -> Store:
        if self._stream.is_single_group:
            self.estimate().check_free_space(self._writer.location)
            if not self._new_plan and all(stored.is_up_to_date for stored in self._stored_groups):
                return self._writer.finish()
        is_creator = self._writer.metadata is None and self._create_store(cluster)
        try:
            with self._writer.hold_lease():
                self._writer.refresh()
                self._match_store()
                self._harvest(cluster)
        except ProbestoreError:
            if is_creator and self._writer.has_added_rows:
                self._writer.discard_if_empty()
            raise
        return self._writer.finish()

    def _create_store(self, cluster: Cluster) -> bool:
        """Return False if a concurrent writer created it first."""
        group = self._stream.peek_group()
        self._check_free_space(group, group.planned)
        (first_prompt,) = group.prompts.get_prompts([0])
        prefix_ids = self._planner.find_prefix_ids(
            first_prompt, group.planned.common_prefix_ids, self._stream.is_single_group
        )
        dtypes = set(
            cluster.broadcast(partial(_resolve_compute_dtype, self._source, self.settings.compute_dtype, self.device))
        )
        settings = replace(self.settings, compute_dtype=dtypes.pop() if len(dtypes) == 1 else "float32")
        return self._writer.create(settings, self._source.identity, prefix_ids.tolist())

    def _harvest(self, cluster: Cluster) -> None:
        stream = self._stream
        create_worker = partial(
            HarvestWorker,
            self._writer.create_part_writer(self.config.compress),
            self.model,
            self.device,
            self._planner,
            self._count_planned_operations(),
            self.validate_engine,
        )
        estimate = self.estimate() if stream.is_single_group else None
        title = f"Harvesting {decimal(estimate.byte_count)}" if estimate else "Harvesting"
        progress = show_progress(title, lambda: stream.estimated_row_count, "rows")
        with nullcontext(lambda _: None) if estimate and not estimate.part_count else progress as advance:
            tasks = TaskStream(self._writer, stream, self.config, self._check_free_space, advance)
            with closing(cluster.run(create_worker, tasks)) as results:
                for result in results:
                    tasks.handle_result(result)
        if tasks.error:
            raise tasks.error

    def _count_planned_operations(self) -> int:
        """The floating-point operations of the whole store. A resumed job gets the same count.

        For a streamed input they are extrapolated from the store's first row group.
        """
        row_groups, scale = self._writer.catalog.row_groups, 1.0
        if self._stream.is_single_group:
            stored, plan = [manifest.row_group for manifest in row_groups], self._new_plan
        else:
            stored = [row_groups[0].row_group] if row_groups else []
            plan = None if stored else self._stream.peek_group().planned.plan
            scale = max((self._stream.initial_row_estimate or 0) / (plan or stored[0]).input_row_count, 1)
        model, max_new_tokens = self._source.identity, self.settings.max_new_tokens
        parts = (part for row_group in stored for part in row_group.parts)
        token_count = sum(part.estimated_token_count + part.row_count * max_new_tokens for part in parts)
        if plan:
            token_count += sum(plan.token_counts) + len(plan.prompt_hashes) * max_new_tokens
        return round(24 * model.layer_count * model.hidden_size**2 * token_count * scale)


def _resolve_compute_dtype(source: ModelSource, dtype: str, device: str) -> str:
    return source.resolve_dtype(dtype, resolve_device(device))
