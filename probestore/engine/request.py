"""One prompt on its way through the engine."""

import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from probestore.engine.completion import Completion, CompletionBuilder
from probestore.engine.hooks import ActivationHook
from probestore.models.tokenizer import TokenIds
from probestore.sampling_params import SamplingParams

_REQUEST_IDS = itertools.count()


def derive_random_key(seed: int | None, stream_index: int = 0) -> int:
    """The 64-bit key of one random stream of `seed`. Without a seed it is drawn from the operating system."""
    if seed is None:
        return secrets.randbits(64)
    return int(np.random.SeedSequence([seed % 2**64, stream_index]).generate_state(1, np.uint64)[0])


@dataclass(eq=False, slots=True)
class Request:
    """`output` is None unless the request generates. A request that exits, is aborted or fails has no completion."""

    prompt_ids: TokenIds
    params: SamplingParams
    output: CompletionBuilder | None
    layer_count: int  # The number of blocks that must run on its tokens.
    hook: ActivationHook | None = None
    index: int = 0  # Identifies the request to its hook.
    random_key: int = 0
    # `hook.on_prompt_states` still needs the positions from `hook_position` on, at index `position + token_offset`.
    hook_position: int | None = None
    token_offset: int = 0
    on_finish: Callable[[Request], None] | None = None
    request_id: int = field(default_factory=_REQUEST_IDS.__next__)
    is_finished: bool = False
    error: Exception | None = None

    @property
    def completion(self) -> Completion | None:
        return self.output.completion if self.output else None

    @property
    def token_ids(self) -> TokenIds:
        """The prompt and the tokens generated so far: what a prefill computes, also after a preemption."""
        if self.output is None or not self.output.ids:
            return self.prompt_ids
        return np.concatenate([self.prompt_ids, self.output.ids], dtype=np.int32)

    @property
    def needs_final_state(self) -> bool:
        return self.hook is not None and self.hook.includes_final_token

    def fail(self, error: Exception) -> None:
        self.error, self.is_finished = error, True
