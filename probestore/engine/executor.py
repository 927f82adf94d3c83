"""What the packed and the fallback executor share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from probestore.engine.hooked_model import HookedModel
from probestore.engine.hooks import HookDispatcher
from probestore.engine.request import Request
from probestore.engine.sampler import Sampler
from probestore.engine.scheduler_config import BatchBudget
from probestore.errors import ProbestoreError
from probestore.layers import get_layer_depth
from probestore.models.sublayers import Site, SublayerSite


class Executor(ABC):
    """Runs requests step by step. It is called by one thread at a time, in inference mode."""

    model: HookedModel
    budget: BatchBudget

    def __init__(self) -> None:
        self.sampler = Sampler()

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def remove(self, requests: list[Request]) -> None:
        """Forget these requests, whether waiting or running."""

    @abstractmethod
    def step(self) -> list[Request]:
        """Run one forward pass, and return its requests. Those that have finished or failed are removed."""

    @property
    @abstractmethod
    def has_requests(self) -> bool: ...

    def append_tokens(self, logits: torch.Tensor, requests: Sequence[Request]) -> None:
        """Sample for each row of `logits`. This is a decode step's only copy to the host."""
        tokens, logprobs = self.sampler.sample(logits, requests).cpu()
        for request, token, logprob in zip(requests, tokens.long().tolist(), logprobs.tolist(), strict=True):
            if request.is_finished or (output := request.output) is None:
                continue
            if output.completion is not None:  # This step was for the final token's state.
                request.is_finished = True
            elif output.append(token, logprob):
                request.is_finished = not request.needs_final_state or output.has_end_token

    def handle_error(self, error: BaseException, requests: list[Request], token_count: int) -> bool:
        """After a failed step: retry in smaller steps if memory ran out, else fail its requests. True for a retry."""
        if not isinstance(error, Exception):
            raise error
        if isinstance(error, torch.OutOfMemoryError):
            if token_count > 1:
                self.budget.shrink(token_count, len(requests))
                return True
            error = ProbestoreError(f"the device is out of memory with one request alone: {str(error)[:200]}")
        for request in requests:
            request.fail(error)
        self.remove(requests)
        return False


class LayerLimit:
    """Dispatches a step's hooks, and ends its forward pass once no unfinished request needs a further layer."""

    def __init__(self, dispatcher: HookDispatcher, requests: Sequence[Request], sampled: Sequence[Request]) -> None:
        self.dispatcher, self._requests, self._sampled = dispatcher, requests, sampled
        self.layer_count = 0  # the blocks that have run
        self._required_count, self._finished_count = self._count_required_layers(), 0

    def __call__(self, layer: Site, hidden: torch.Tensor) -> bool:
        self.dispatcher.dispatch(layer, hidden)
        if isinstance(layer, SublayerSite):
            return False
        self.layer_count = get_layer_depth(layer)
        if self.dispatcher.finished_count != self._finished_count:
            self._required_count, self._finished_count = self._count_required_layers(), self.dispatcher.finished_count
        return self.layer_count >= self._required_count

    def _count_required_layers(self) -> float:
        if not all(request.is_finished for request in self._sampled):
            return torch.inf
        return max((request.layer_count for request in self._requests if not request.is_finished), default=0)
