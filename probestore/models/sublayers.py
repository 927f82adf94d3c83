"""Finds the hook points inside a block. They are located by name, so that a model on the meta device will do."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from probestore.errors import InvalidInputError
from probestore.layers import RESIDUAL, Layer, get_layer_depth
from probestore.models.hook_points import find_blocks

NAMED_HOOK_POINTS = (RESIDUAL, "attention_output", "mlp_output", "attention_heads", "mlp_hidden")

_ATTENTION_PROJECTIONS = [
    f"{attention}.{projection}"
    for attention in ("self_attn", "attn", "attention", "self_attention", "linear_attn", "attn.attention")
    for projection in ("o_proj", "out_proj", "c_proj", "dense", "output.dense", "out_lin")
]
_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_DOWN_PROJECTIONS = [
    *(
        f"{mlp}.{name}"
        for mlp in _MLPS
        for name in ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "lin2")
    ),
    *("fc2", "output.dense"),
]
# `post_attention_layernorm` follows the attention only where the MLP has such a norm too, and else precedes the MLP.
_OUTPUT_NORMS = (
    {"attention_output": "post_attention_layernorm", "mlp_output": "post_feedforward_layernorm"},
    {"attention_output": "post_self_attn_layernorm", "mlp_output": "post_mlp_layernorm"},
)


class SublayerSite(NamedTuple):
    hook_point: str
    layer: int


Site = Layer | SublayerSite  # A bare layer is the residual stream there.


def get_site(hook_point: str, layer: Layer) -> Site:
    if hook_point == RESIDUAL:
        return layer
    if layer == "embed":
        raise InvalidInputError(f"layer 'embed' exists only for hook point 'residual', not {hook_point!r}")
    return SublayerSite(hook_point, layer)


def get_site_depth(site: Site) -> int:
    """The number of blocks that must run."""
    return get_layer_depth(site.layer if isinstance(site, SublayerSite) else site)


def parse_hook_points(hook_points: str | Iterable[str]) -> tuple[str, ...]:
    """Turn "residual,mlp_output" or a list into distinct hook points: the named ones first, in a fixed order."""
    entries = hook_points if isinstance(hook_points, Iterable) and not isinstance(hook_points, str) else [hook_points]
    names = {name.strip() for entry in entries for name in str(entry).split(",")}
    for name in sorted(names) or [""]:
        if name not in NAMED_HOOK_POINTS and name.split(".").count("*") != 1:
            raise InvalidInputError(
                f"hook_points has {name!r}: use {', '.join(NAMED_HOOK_POINTS)}, or a module path with * for the layer, "
                "such as model.layers.*.mlp.up_proj"
            )
    return (*(name for name in NAMED_HOOK_POINTS if name in names), *sorted(names - set(NAMED_HOOK_POINTS)))


def hook_sublayer(model: Any, site: SublayerSite, callback: Callable[[torch.Tensor], None]) -> Any:
    """Call `callback` with the site's value in every pass. Returns the handle."""
    module, is_input, multiplier = _locate(model, site)
    if is_input:
        return module.register_forward_pre_hook(lambda _, args: callback(args[0]))

    def on_output(_: object, __: object, output: Any) -> None:
        value = output if isinstance(output, torch.Tensor) else output[0]
        callback(value if multiplier == 1 else value * multiplier)

    return module.register_forward_hook(on_output)


def get_hook_point_size(model: Any, hook_point: str, layers: Sequence[Layer]) -> int:
    """The width of the hook point's values, which must be the same at all of `layers`."""
    sites = [site for layer in layers if isinstance(site := get_site(hook_point, layer), SublayerSite)]
    sizes = {site.layer: _get_declared_size(model, site) for site in sites}
    if None in sizes.values():
        sizes = dict(_measure_sizes(model, sites))
    if len(distinct_sizes := set(sizes.values())) > 1:
        listed = ", ".join(
            f"{size} at layer {layer}" for size, layer in {size: layer for layer, size in sizes.items()}.items()
        )
        raise InvalidInputError(f"hook point {hook_point!r} has several widths ({listed}): choose layers of one width")
    return next(iter(distinct_sizes), None) or model.config.get_text_config().hidden_size


def _locate(model: Any, site: SublayerSite) -> tuple[torch.nn.Module, bool, float]:
    """The module, whether the value is its input, and the factor with which the block adds its output."""
    hook_point, block = site.hook_point, find_blocks(model)[site.layer]
    if hook_point not in NAMED_HOOK_POINTS:
        module = _find_module(model, [hook_point.replace("*", str(site.layer))])
    else:
        module = _find_module(
            block, _ATTENTION_PROJECTIONS if hook_point.startswith("attention") else _DOWN_PROJECTIONS
        )
    if hook_point == "mlp_output":
        module = module or _find_module(block, _MLPS)  # A mixture of experts has no single down projection.
    if module is None:
        raise InvalidInputError(f"{type(model).__name__} has no hook point {hook_point!r} in layer {site.layer}")
    if hook_point not in ("attention_output", "mlp_output"):
        return module, hook_point in NAMED_HOOK_POINTS, 1.0
    for norms in _OUTPUT_NORMS:
        if all(hasattr(block, name) for name in norms.values()):
            module = getattr(block, norms[hook_point])
    return module, False, getattr(block, "residual_multiplier", 1.0)


def _find_module(parent: torch.nn.Module, paths: Sequence[str]) -> torch.nn.Module | None:
    for path in paths:
        with suppress(AttributeError):
            return parent.get_submodule(path)
    return None


def _get_declared_size(model: Any, site: SublayerSite) -> int | None:
    module, is_input, _ = _locate(model, site)
    if site.hook_point in ("attention_output", "mlp_output"):
        return model.config.get_text_config().hidden_size
    names = ("in_features", "nx") if is_input else ("out_features", "nf")  # of Linear, and of GPT-2's Conv1D
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


class _AllMeasured(Exception):
    """Leaves the forward pass."""


@torch.no_grad()
def _measure_sizes(model: Any, sites: Sequence[SublayerSite]) -> dict[int, int]:
    shapes: dict[int, torch.Size] = {}

    def record_shape(layer: int, value: torch.Tensor) -> None:
        shapes[layer] = value.shape
        if len(shapes) == len(sites):
            raise _AllMeasured

    hook_point, input_ids = sites[0].hook_point, torch.zeros((1, 3), dtype=torch.int64, device=model.device)
    with ExitStack() as handles:
        for site in sites:
            handles.enter_context(hook_sublayer(model, site, partial(record_shape, site.layer)))
        try:
            model(input_ids=input_ids, use_cache=True)
        except _AllMeasured:
            pass
        except (RuntimeError, NotImplementedError, TypeError) as error:
            raise InvalidInputError(
                f"the width of hook point {hook_point!r} cannot be found ({str(error).splitlines()[0]}): "
                "name a linear layer"
            ) from error
    for site in sites:
        if (shape := shapes.get(site.layer)) is None or shape[:-1] not in ((1, 3), (3,)):
            result = "is never called" if shape is None else f"gives shape {tuple(shape)} for 3 tokens"
            raise InvalidInputError(f"hook point {hook_point!r} {result}, and a store holds one vector for each token")
    return {layer: shape[-1] for layer, shape in shapes.items()}
