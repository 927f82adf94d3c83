"""The state of one guarded `model.generate` call."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch

from probestore.engine.completion import CompletionBuilder
from probestore.guard.decision_tracker import BatchDecisionTracker
from probestore.guard.outcomes import Result
from probestore.layers import Layer


class StopGeneration(Exception):
    """Ends the first forward pass at the probe's layer, when every row has exited."""


class GenerationState:
    """Ends the rows that exit, and stops the others where the recipe does.

    `on_exit` gets a row, its decode step and its label. `penalize` is a logits processor. It runs after the
    log-probabilities are recorded, since the engine records them under the model itself.
    """

    def __init__(
        self,
        tracker: BatchDecisionTracker,
        builders: list[CompletionBuilder],
        eos_token_id: int,
        returns_only_ids: bool,
        on_exit: Callable[[int, int, str], None],
        penalize: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None,
    ) -> None:
        self._tracker, self._builders, self._eos_token_id = tracker, builders, eos_token_id
        self._returns_only_ids, self._on_exit, self._penalize = returns_only_ids, on_exit, penalize
        self._decode_step, self._logprobs = 0, torch.empty(0)

    def on_layer_output(self, layer: Layer, hidden_states: torch.Tensor) -> None:
        rows = [row for row, builder in enumerate(self._builders) if builder.completion is None]
        if rows and self._tracker.exit_layers.get(self._decode_step) == layer:
            exits = self._tracker.evaluate_exit(self._decode_step, rows, hidden_states[rows, -1])
            for row in compress(rows, exits):
                self._on_exit(row, self._decode_step, self._tracker.decisions[row].label)
            if all(exits) and not self._decode_step and self._returns_only_ids:
                raise StopGeneration

    def process_logits(self, token_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """A logits processor that forces the end token in the rows that exited."""
        self._logprobs = logits.log_softmax(-1)
        if self._penalize is not None:
            logits = self._penalize(token_ids, logits)
        exits = torch.tensor([self._tracker.decisions[row].exited for row in range(len(logits))], device=logits.device)
        eos_logits = torch.full_like(logits[0], -torch.inf)
        eos_logits[self._eos_token_id] = 0
        return torch.where(exits[:, None], eos_logits, logits)

    def record_tokens(self, token_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """A stopping criterion: whether each row is finished."""
        self._decode_step += 1
        logprobs = self._logprobs.gather(1, token_ids[:, -1:])[:, 0].tolist()
        for builder, token_id, logprob in zip(self._builders, token_ids[:, -1].tolist(), logprobs, strict=True):
            if builder.completion is None:
                builder.append(token_id, logprob)
        return torch.tensor([builder.completion is not None for builder in self._builders], device=token_ids.device)

    def collect_results(self) -> list[Result]:
        """A row with tokens and no completion was stopped by the caller's own stopping criteria."""
        return [
            self._tracker.finish_row(row, builder.completion or (builder.finish("length") if builder.ids else None))
            for row, builder in enumerate(self._builders)
        ]
