"""Sends the guard's answers and refusals to the streamer of a `generate` call."""

from collections import deque
from typing import Any

import torch


class ExitStreamer:
    """Forwards tokens to `streamer`, and replaces those of a row that exits by the tokens of its action's text.

    `end` does nothing: the caller calls `flush`, and then ends `streamer` itself, also after an error.
    """

    def __init__(self, streamer: Any, row_count: int, pad_token_id: int) -> None:
        self._streamer, self._row_count, self._pad_token_id = streamer, row_count, pad_token_id
        self._step = -1  # `generate` sends the prompts first
        self._exits: dict[int, tuple[int, deque[int]]] = {}

    def add_exit(self, row: int, step: int, token_ids: list[int]) -> None:
        """Send `token_ids` for `row`, in place of its generated tokens from index `step` on."""
        self._exits[row] = step, deque(token_ids)

    def put(self, token_ids: torch.Tensor) -> None:
        token_ids = token_ids.clone()
        for row, (step, pending) in self._exits.items():
            if self._step >= step:
                token_ids[row] = pending.popleft() if pending else self._pad_token_id
        self._step += 1
        self._streamer.put(token_ids)

    def end(self) -> None:
        pass

    def flush(self) -> None:
        """Send the rest of the actions' texts. The other rows are finished, and get padding."""
        while any(pending for _, pending in self._exits.values()):
            self.put(torch.full((self._row_count,), self._pad_token_id))
