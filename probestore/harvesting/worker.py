"""One harvest worker: it plans row groups, runs the engine on parts, and writes those directly to the store."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probestore.engine import Engine, HarvestOutput, common_length
from probestore.errors import InvalidInputError, ModelMismatchError
from probestore.harvesting.input_stream import InputGroup
from probestore.harvesting.planner import RowGroupPlanner
from probestore.harvesting.sampling import build_sampling_params
from probestore.harvesting.tasks import PartTask, PlanResult, PlanTask
from probestore.harvesting.tokenized_rows import PackedRows, TokenizedRow, tokenize_rows
from probestore.layers import RESIDUAL
from probestore.models.source import ModelSource
from probestore.store.annotations import TokenAnnotations
from probestore.store.format import PartText
from probestore.store.parts import PartData, TokenIndex
from probestore.store.writer import PartWriter, PendingPart

# Compilation takes tens of seconds, which only a job of about this many floating-point operations recovers.
MIN_COMPILED_OPERATIONS = 10**17


class ComputedPart(NamedTuple):
    part: PendingPart
    rows: list[TokenizedRow]
    output: HarvestOutput | None  # None if a concurrent writer has committed the part


class HarvestWorker:
    def __init__(
        self,
        writer: PartWriter,
        model: ModelSource | Engine,
        device: str,
        planner: RowGroupPlanner,
        operation_count: int = 0,
        validate_engine: Callable[[Engine], object] | None = None,
    ) -> None:
        """`operation_count` estimates the work of the whole store. `validate_engine` raises for an unusable model."""
        self._writer, self._settings = writer, writer.metadata.settings
        self._planner = planner
        self._prefix_ids = np.array(writer.metadata.prefix_ids, np.int32)
        writer.validate_access()
        identity = (model.source if isinstance(model, Engine) else model).identity
        if not identity.has_same_hashes(writer.metadata.model):
            raise ModelMismatchError(f"a worker's copy of {identity.name} is not the model that the driver has")
        self._engine = model if isinstance(model, Engine) else Engine(model, self._settings.compute_dtype, device)
        if validate_engine:
            validate_engine(self._engine)
        if operation_count > MIN_COMPILED_OPERATIONS and self._settings.hook_points == (RESIDUAL,):
            self._engine.compile()

    def compute(self, task: PlanTask | PartTask) -> PlanResult | ComputedPart:
        if isinstance(task, PartTask):
            return self._compute_part(task)
        group = InputGroup(self._planner, task.rows, task.input_rows)
        try:
            return PlanResult(group.row_range, group.planned)
        except InvalidInputError as error:
            return PlanResult(group.row_range, InvalidInputError(str(error)))

    def _get_rows(self, task: PartTask) -> list[TokenizedRow]:
        if isinstance(task.rows, PackedRows):
            return task.rows.unpack()
        # Planning has refused any prompt that is too long, unless truncation was requested.
        rows = tokenize_rows(self._planner.source, self._settings, [*task.rows.values()], [*task.rows], truncate=True)
        rows_by_key = {(row.input_row_index - task.first_input_row, row.window_start): row for row in rows}
        keys = zip(task.part.input_row_indices.tolist(), task.part.window_starts.tolist(), strict=True)
        return [rows_by_key[key] for key in keys]

    def _compute_part(self, task: PartTask) -> ComputedPart:
        if self._writer.is_committed(task.part.spec):
            return ComputedPart(task.part, [], None)
        settings, rows = self._settings, self._get_rows(task)
        output = self._engine.harvest(
            [row.tokens.ids for row in rows],
            settings.layers,
            settings.tokens,
            settings.store_dtype,
            build_sampling_params(settings),
            self._prefix_ids,
            [row.input_row_index for row in rows],
            "all" if settings.stores_completions else settings.decode_steps,
            settings.sampling.seed if settings.sampling else 0,
            task.part.store_row_indices.tolist(),
            settings.hook_points,
        )
        return ComputedPart(task.part, rows, output)

    def finish(self, computed: PlanResult | ComputedPart) -> PlanResult | int:
        """For a part, return the number of input rows that begin in it."""
        if isinstance(computed, PlanResult):
            return computed
        part, rows, output = computed
        if output is not None:
            prefix_lengths = np.array([common_length(row.tokens.ids[:-1], self._prefix_ids) for row in rows])
            generated_counts = output.completion_token_counts if self._settings.stores_completions else None
            index = TokenIndex(output.token_ids, prefix_lengths, output.span_offsets, output.spans, generated_counts)
            annotations = TokenAnnotations.build(index, (row.tokens for row in rows))
            data = PartData(index, self._build_text(rows, output), output.states, annotations)
            self._writer.commit_part(part.spec, data)
        return part.input_row_count

    def _build_text(self, rows: list[TokenizedRow], output: HarvestOutput) -> PartText:
        tokenizer, completions = self._engine.prompt_tokenizer, output.completions or []
        return PartText(
            prompts=[row.text for row in rows],
            vocabulary={token_id: tokenizer.decode([token_id]) for token_id in np.unique(output.token_ids).tolist()},
            completions=[completion.text for completion in completions],
            completion_ids=[completion.ids for completion in completions],
            mean_logprobs=[completion.mean_logprob for completion in completions],
            stop_reasons=[completion.stop_reason for completion in completions],
            is_bidirectional=not self._engine.is_causal,
        )
