"""Compiles a model's blocks, which fuses their norms, rotary embeddings and activations."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

log = logging.getLogger("probestore")


class BlockCompiler:
    """Compiles each block's `forward` and not its `__call__`, so that hooks stay ordinary Python.

    Attention is an opaque operator without a layer index, so that all blocks share one compilation.
    """

    def __init__(self, blocks: torch.nn.ModuleList) -> None:
        self._forwards = {block: vars(block).get("forward") for block in blocks}
        for block in blocks:
            block.forward = self._compile(block.forward)

    def restore(self, reason: object) -> None:
        """Go back to the blocks' own code, with one log line."""
        if self._forwards:
            log.warning("the blocks run uncompiled, because %s", str(reason).strip().partition("\n")[0])
        for block, forward in self._forwards.items():
            del block.forward
            if forward is not None:
                block.forward = forward
        self._forwards = {}

    def _compile(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        # Rounding as eager execution does keeps the states close to those of an uncompiled guard.
        compiled = torch.compile(forward, fullgraph=True, options={"emulate_precision_casts": True})

        def run(*args: Any, **kwargs: Any) -> Any:
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, torch.Tensor) and tensor.ndim >= 2:
                    torch._dynamo.maybe_mark_dynamic(tensor, 1)  # the tokens
            try:
                return compiled(*args, **kwargs)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                self.restore(error)  # These are raised before any of the block has run.
                return forward(*args, **kwargs)

        return run
