"""Finds a model's blocks, and registers hooks on their outputs."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from probestore.errors import InvalidInputError
from probestore.layers import Layer


def find_blocks(model: Any) -> torch.nn.ModuleList:
    layer_count = model.config.get_text_config().num_hidden_layers
    for module in chain(model.get_decoder().modules(), model.modules()):
        if isinstance(module, torch.nn.ModuleList) and len(module) == layer_count:
            return module
    raise InvalidInputError(f"cannot find the {layer_count} blocks of {type(model).__name__}")


def register_layer_hook(blocks: torch.nn.ModuleList, layer: Layer, callback: Callable[[torch.Tensor], None]) -> Any:
    """Call `callback` with the layer's value, [batch, tokens, hidden_size], in every pass. Returns the handle."""
    if layer == "embed":
        return blocks[0].register_forward_pre_hook(
            lambda _, args, kwargs: callback(args[0] if args else kwargs["hidden_states"]), with_kwargs=True
        )
    return blocks[layer].register_forward_hook(
        lambda _, __, output: callback(output if isinstance(output, torch.Tensor) else output[0])
    )
