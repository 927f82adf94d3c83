"""Loads the probes that score a store, from a guard's directory or a safetensors file."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from probestore.errors import InvalidInputError, ModelMismatchError
from probestore.layers import RESIDUAL
from probestore.store import Store


class LoadedProbes(NamedTuple):
    """`class_names` has the class of each of a guard's logits, with None for unparsed completions."""

    weights: Any
    bias: Any
    layer: int | str
    class_names: list[str | None] | None


def load_probes(
    path: str | os.PathLike[str], store: Store, layer: int | str | None = None, hook_point: str = RESIDUAL
) -> LoadedProbes:
    """`layer` defaults to a guard's own, and for a file to the only layer of `store`."""
    path = Path(path).expanduser()
    if path.is_dir():
        if hook_point != RESIDUAL:
            raise InvalidInputError(f"the guard {path} reads the residual stream, not hook_point {hook_point!r}")
        return _load_guard_probes(path, store, layer)
    weights, bias = _load_tensors(path)
    if layer is None and len(store.layers) > 1:
        raise InvalidInputError(f"layer is required with {path}: the store has {', '.join(map(str, store.layers))}")
    return LoadedProbes(weights, bias, store.layers[0] if layer is None else layer, None)


def _load_guard_probes(directory: Path, store: Store, layer: int | str | None) -> LoadedProbes:
    from probestore.guard import GuardArtifact

    guard = GuardArtifact.load(directory)
    if not guard.model.has_same_hashes(store.model):
        raise ModelMismatchError(
            f"the guard {directory} was calibrated on {guard.model.name}, whose weights or tokenizer hash differs "
            f"from that of the store's model, {store.model.name}"
        )
    head = guard.exit_heads[0]
    class_indices = head.probe.classes[-len(head.probe.weights) :]  # Two classes have one logit, for the second.
    class_names = [guard.classes[index] if index >= 0 else None for index in class_indices]
    return LoadedProbes(head.probe.weights, head.probe.bias, head.layer if layer is None else layer, class_names)


def _load_tensors(path: Path) -> tuple[Any, Any]:
    import torch
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in ("weights", "weight", "bias") if name in names}
    except (OSError, SafetensorError) as error:
        raise InvalidInputError(f"{path} is neither a guard's directory nor a safetensors file: {error}") from None
    if (weights := tensors.get("weights", tensors.get("weight"))) is None:
        raise InvalidInputError(f"{path} must have a tensor named weights or weight, but it has {names[:10]}")
    return torch.atleast_2d(weights), torch.atleast_1d(tensors["bias"]) if "bias" in tensors else None
