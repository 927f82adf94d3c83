"""How layers are named: block outputs count from 0, and "embed" is the input to block 0."""

import operator
import re
from collections.abc import Iterable
from typing import Literal

from probestore.errors import InvalidInputError

Layer = int | Literal["embed"]
LayerChoice = int | str | Iterable[int | str]

RESIDUAL = "residual"  # the default hook point


def resolve_layer(layer: int | str, layer_count: int) -> Layer:
    """Count a negative layer from the end, and refuse one that the model lacks."""
    if layer == "embed":
        return "embed"
    try:
        index = int(layer) if isinstance(layer, str) else operator.index(layer)
    except TypeError, ValueError:
        raise InvalidInputError(f"layer must be an integer or 'embed', not {layer!r}") from None
    if not -layer_count <= index < layer_count:
        raise InvalidInputError(f"there is no layer {index}: the model has layers 0 to {layer_count - 1}")
    return index % layer_count


def resolve_layers(layers: LayerChoice, layer_count: int) -> tuple[Layer, ...]:
    """Parse "all", "embed,8-12,-1", an integer or a list as distinct layers, lowest first. "all" is every block."""
    if isinstance(layers, str):
        layers = [name.strip().lower() for name in layers.split(",")]
    elif not isinstance(layers, Iterable):
        layers = [layers]
    resolved_layers: set[Layer] = set()
    for layer in layers:
        resolved_layers.update(_expand_layers(layer, layer_count))
    if not resolved_layers:
        raise InvalidInputError("layers is empty: name at least one layer")
    return tuple(sorted(resolved_layers, key=get_layer_depth))


def _expand_layers(name: int | str, layer_count: int) -> Iterable[Layer]:
    """A range includes both ends, and either may be negative, as in "-4--1"."""
    if name == "all":
        return range(layer_count)
    if not (match := isinstance(name, str) and re.fullmatch(r"(-?\d+)\s*-\s*(-?\d+)", name)):
        return [resolve_layer(name, layer_count)]
    first, last = (int(resolve_layer(end, layer_count)) for end in match.groups())
    if first > last:
        raise InvalidInputError(f"layers has the empty range {name!r}: layer {first} is above layer {last}")
    return range(first, last + 1)


def get_layer_depth(layer: Layer) -> int:
    """The number of blocks that run before the layer's value exists."""
    return 0 if layer == "embed" else layer + 1
