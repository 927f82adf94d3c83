"""The live guard."""

from __future__ import annotations  # inspect.signature would fail on the types that are imported only for checking

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch

from probestore.data.classes import normalize_label
from probestore.data.rows import DataSource, read_rows
from probestore.engine import Engine
from probestore.errors import InvalidInputError
from probestore.guard.artifact import GuardArtifact
from probestore.guard.auditing import record_audit, restore_monitor, validate_audit_rate
from probestore.guard.decision_tracker import BatchDecisionTracker
from probestore.guard.outcomes import Decision, Result
from probestore.models.source import ModelSource
from probestore.models.tokenizer import TokenIds
from probestore.recipes.preparation import prepare_requests
from probestore.sampling_params import PREFILL_ONLY

if TYPE_CHECKING:
    from probestore.guard.generate_hook import GenerateHook


class Guard:
    """Decides whether each request exits early or is left to the model. Create one with `Guard.load`.

    Threads may share a guard, and their requests then share the engine's batches. Every `rows` argument is a list of
    dicts with the recipe's columns, a list of strings if it has one column, a table or a file. An invalid row raises
    InvalidInputError.

    Example:
        guard = Guard.load("out/guard")
        (result,) = guard.generate(["A joy from start to finish."])
    """

    def __init__(
        self,
        saved: GuardArtifact,
        model: Any = None,
        tokenizer: Any = None,
        device: str | torch.device = "auto",
        audit: float = 0.0,
        monitor: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        _require_deployable(saved)
        validate_audit_rate(saved, audit)
        self.saved, self.certificate, self.layer = saved, saved.certificate, saved.exit_heads[0].layer
        self.monitor = restore_monitor(saved, monitor)
        self._trust_remote_code, self._audit_rate, self._device = trust_remote_code, audit, device
        # Audits are recorded when their block finishes, so with smaller blocks drift disables the exits sooner.
        self._block_size = 1024 if audit else 4096
        self._template = saved.recipe.build_prompt_template()
        self._engine = model if isinstance(model, Engine) else None
        self._source = create_model_source(saved, model, tokenizer, trust_remote_code)
        self._is_model_verified, self._engine_lock = False, threading.Lock()

    @classmethod
    def load(
        cls,
        directory: str | os.PathLike[str],
        model: Any = None,
        tokenizer: Any = None,
        device: str | torch.device = "auto",
        lazy: bool = False,
        audit: float = 0.0,
        monitor: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> Guard:
        """Load a guard, and verify that the model is the one on which it was calibrated.

        Args:
            directory: The guard's directory.
            model: A name, a directory or a loaded model. The default is the one that the guard names.
            tokenizer: Replaces the model's own tokenizer.
            device: A torch device, or "auto" for a GPU if there is one.
            lazy: Load and verify the model when it is first needed. `decide` and `attach` never need it.
            audit: The fraction of exits to complete and compare with the model.
            monitor: An earlier `guard.monitor.to_dict()`.
            trust_remote_code: Allow the code that comes with the model or its tokenizer to run.

        Raises:
            InvalidInputError: `directory` has no deployable guard, or `audit` or `monitor` is invalid for it.
            CorruptStoreError: The guard's files are damaged or have been edited.
            ModelMismatchError: The model or tokenizer differs.

        Example:
            guard = Guard.load("out/guard", audit=0.05)
        """
        guard = cls(GuardArtifact.load(directory), model, tokenizer, device, audit, monitor, trust_remote_code)
        if not lazy:
            _ = guard.engine
        return guard

    @property
    def engine(self) -> Engine:
        """The model, which is loaded and verified on first access."""
        with self._engine_lock:
            self._engine = self._engine or Engine(self._source, self.saved.model.compute_dtype, self._device)
            if not self._is_model_verified:
                self.saved.model.check(self._engine)
                self._is_model_verified = True
            return self._engine

    def prompts(self, rows: DataSource) -> list[str]:
        """The text that the model reads for each of `rows`."""
        prompts, version = self._template.render(self._read_table(rows)), self.saved.recipe.rendering_version
        return [prompt.text for prompt in self._source.prompt_tokenizer.render(prompts, rendering_version=version)]

    def token_ids(self, rows: DataSource) -> list[TokenIds]:
        """The token ids that the model reads for each of `rows`: the input for an attached model's `generate`."""
        return [token_ids for _, prompts in self._encode_blocks(self._read_table(rows)) for token_ids in prompts]

    def decide(self, activations: Any) -> list[Decision]:
        """Decide from the caller's own hidden states, without a model.

        Args:
            activations: [rows, width] floats on any device: layer `self.layer` at each prompt's last token.

        Raises:
            InvalidInputError: The shape or dtype is wrong, or the guard has several exit points.

        Example:
            decisions = guard.decide(store.last(guard.layer))
        """
        self._require_single_exit("decide")
        states, hidden_size = torch.as_tensor(activations), self.saved.exit_heads[0].probe.weights.shape[1]
        if states.ndim != 2 or states.shape[1] != hidden_size or not states.is_floating_point():
            raise InvalidInputError(
                f"activations must be floats [rows, {hidden_size}], not {states.dtype} {[*states.shape]}"
            )
        return BatchDecisionTracker(self.saved, self.monitor).decide_states(0, states)

    def check(self, rows: DataSource) -> list[Decision]:
        """Decide on each of `rows`. The model runs only as far as the probe's layer, and generates nothing.

        Raises:
            InvalidInputError: The guard has several exit points.

        Example:
            is_blocked = guard.check(["How do I pick a lock?"])[0].exited
        """
        self._require_single_exit("check")
        decisions = []
        for _, prompts in self._encode_blocks(self._read_table(rows)):
            tracker = BatchDecisionTracker(self.saved, self.monitor)
            self.engine.complete(prompts, PREFILL_ONLY, self.saved.model.prefix, tracker.create_hook())
            decisions += [tracker.decisions[row] for row in range(len(prompts))]
        return decisions

    def generate(self, rows: DataSource, *, seed: int | None = None) -> list[Result]:
        """Act on the rows that reach the threshold, and complete the others with the calibrated decoding.

        Args:
            rows: The requests.
            seed: If the decoding samples, a row's random stream depends on `seed` and on its index in `rows`. Without
                a seed, each request draws its own. Audits are always drawn at random.

        Returns:
            One result for each row, in order.

        Example:
            texts = [result.text for result in guard.generate(["Dull.", "A joy."], seed=0)]
        """
        return list(self.stream(rows, seed=seed))

    def stream(
        self, rows: DataSource, advance: Callable[[int], None] = lambda row_count: None, *, seed: int | None = None
    ) -> Iterator[Result]:
        """Yield the results of `generate` in bounded memory. Every row is validated before the first one runs.

        `advance` is called with the number of newly finished rows.

        Example:
            for result in guard.stream("requests.jsonl"):
                print(result.text)
        """
        if seed is not None and not isinstance(seed, Integral):
            raise InvalidInputError(f"seed must be an integer or None, not {seed!r}")
        table, params = self._read_table(rows), self.saved.recipe.decoding.get_sampling_params()
        if len(table) > self._block_size:
            for _ in self._encode_blocks(table):
                pass
        for first_row, prompts in self._encode_blocks(table):
            tracker = self._create_auditing_tracker()
            completions = self.engine.complete(
                self._source.prompt_tokenizer.validate_and_truncate(prompts, params.max_new_tokens),
                params,
                self.saved.model.prefix,
                tracker.create_hook(),
                advance,
                seed=None if seed is None else int(seed),
                first_row=first_row,
            )
            yield from [tracker.finish_row(row, completions.get(row)) for row in range(len(prompts))]

    def feedback(self, result: Result | Decision, label: object) -> None:
        """Give the drift monitor a request's true label. Sample such requests independently of the guard's decision.

        Args:
            result: What the guard returned for the request.
            label: One of the behaviour's classes, or None for a completion that cannot be parsed.

        Raises:
            InvalidInputError: `label` is not a class.

        Example:
            guard.feedback(result, "should refuse")
        """
        classes = self.saved.classes
        if label is not None and normalize_label(label) not in map(normalize_label, classes):
            raise InvalidInputError(f"label {label!r} is not one of the classes: {', '.join(classes[:12])}")
        if self.certificate.metric == "recall":
            if label is None or normalize_label(label) == normalize_label(self.saved.recipe.action.on):
                record_audit(self.saved, self.monitor, result.exited)
        elif result.exited:
            record_audit(self.saved, self.monitor, normalize_label(label) == normalize_label(result.label))

    def attach(self, model: Any, tokenizer: Any = None, trust_remote_code: bool = False) -> GenerateHook:
        """Guard the `generate` method of a loaded transformers model. The arguments are those of `load`.

        Returns:
            A context manager with `results` and `remove()`.

        Raises:
            ModelMismatchError: The model or tokenizer differs.
            InvalidInputError: The model has no end token, or its `generate` is already replaced.

        Example:
            with guard.attach(model) as attached:
                model.generate(torch.tensor([guard.token_ids(["Dull."])[0].tolist()]))
            print(attached.results)
        """
        from probestore.guard.generate_hook import GenerateHook

        guard = Guard(self.saved, model, tokenizer, trust_remote_code=trust_remote_code or self._trust_remote_code)
        return GenerateHook(self.saved, self._create_auditing_tracker, model, guard.engine.source)

    def _create_auditing_tracker(self) -> BatchDecisionTracker:
        return BatchDecisionTracker(self.saved, self.monitor, self._audit_rate)

    def _require_single_exit(self, method_name: str) -> None:
        if (exit_count := len(self.saved.exit_heads)) > 1:
            raise InvalidInputError(
                f"this guard is certified for its {exit_count} exit points together, and {method_name} evaluates only "
                "the first: use generate or attach, or train a guard without checkpoints"
            )

    def _read_table(self, rows: DataSource) -> pa.Table:
        if isinstance(rows, list | tuple) and not rows:
            return pa.table({name: [] for name in self._template.columns})
        if isinstance(rows, list | tuple) and len(self._template.columns) == 1:
            rows = [{self._template.columns[0]: row} if isinstance(row, str) else row for row in rows]
        return prepare_requests(self.saved.recipe, read_rows(rows))

    def _encode_blocks(self, table: pa.Table) -> Iterator[tuple[int, list[TokenIds]]]:
        """The index of each block's first row, and its prompts."""
        recipe, tokenizer = self.saved.recipe, self._source.prompt_tokenizer
        # Calibration reserved this many tokens for the completion, so a truncated prompt keeps the same tokens.
        reserved_count = recipe.decoding.max_new_tokens if recipe.generates else 0
        for start in range(0, len(table), self._block_size):
            prompts = self._template.render(table.slice(start, self._block_size), start)
            row_indices = range(start, start + len(prompts))
            yield (
                start,
                tokenizer.encode(prompts, reserved_count, self.saved.truncate, row_indices, recipe.rendering_version),
            )


def create_model_source(
    artifact: GuardArtifact, model: Any = None, tokenizer: Any = None, trust_remote_code: bool = False
) -> ModelSource:
    if isinstance(model, Engine):
        return model.source
    if isinstance(model, ModelSource):
        return model
    if model is None:
        return ModelSource(artifact.model.name, tokenizer, artifact.model.revision, trust_remote_code)
    return ModelSource(model, tokenizer, trust_remote_code=trust_remote_code)


def _require_deployable(artifact: GuardArtifact) -> None:
    if artifact.protocol != "traffic":
        raise InvalidInputError(
            f"this guard was calibrated with protocol {artifact.protocol!r}, on the paper's filtered rows, so its "
            "guarantee is not about real traffic: certify it with `probestore calibrate`"
        )
    if artifact.recipe.action.is_alarm and not artifact.certificate.can_act:
        raise InvalidInputError(
            f"this alarm could not be certified at target {artifact.certificate.target:g}, so it would never act: "
            "give `probestore calibrate` more rows or a lower target"
        )
