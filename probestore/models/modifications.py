"""What was done to a loaded model that its config and its state dict do not show."""

import copy
import inspect
import threading
from collections.abc import Iterator
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from probestore.models.code_hashes import LIBRARY_PACKAGES, get_package, hash_object

# Hooks that change no value: transformers installs them to return hidden states, and peft to train.
_NEUTRAL_HOOKS = ("output_capturing_hook", "make_inputs_require_grad")
_construction_lock = threading.Lock()


def hash_modifications(model: Any) -> dict[str, str]:
    """A hash for each hook, replaced forward or module, changed buffer or constant, and remote code file.

    The keys describe them. A model as transformers loads it has none, apart from remote code.
    """
    known_objects = {id(value): name for name, value in (*model.named_modules(), *model.named_parameters())}
    return {name: hash_object(value, known_objects) for name, value in _find_modifications(model) if value}


def _find_modifications(model: Any) -> Iterator[tuple[str, Any]]:
    from transformers import PreTrainedModel

    torch_module = torch.nn.modules.module
    yield "the global forward hooks", _filter_hooks(torch_module._global_forward_hooks)
    yield "the global forward pre-hooks", _filter_hooks(torch_module._global_forward_pre_hooks)
    # Wrappers such as PeftModel and torch.compile's are left out of the module names.
    model = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    reference_modules = _build_reference_modules(model)
    is_quantized = getattr(model, "is_quantized", False)
    for path, module in model.named_modules():
        name, reference = path or "the model", reference_modules.get(path.removesuffix(".base_layer"))
        yield f"the forward hooks of {name}", _filter_hooks(module._forward_hooks)
        yield f"the forward pre-hooks of {name}", _filter_hooks(module._forward_pre_hooks)
        yield f"the forward of {name}", _find_replaced_forwards(module)
        if reference is not None and type(module) is type(reference):
            yield f"the buffers of {name}", _find_changed_buffers(module, reference)
            yield f"the attributes of {name}", _find_changed_constants(module, reference)
        elif not is_quantized and get_package(module) != "peft" and _is_substitute(module, reference):
            yield f"the class of {name}", [copy.copy(module)]
    for module_class in {type(module) for module in model.modules()}:
        if get_package(module_class) == "transformers_modules":
            source_file = Path(inspect.getfile(module_class))
            yield from _read_remote_code(source_file)


def _build_reference_modules(model: Any) -> dict[str, torch.nn.Module]:
    """The modules of a new model with this config, with real buffers and no memory for parameters."""
    from accelerate import init_empty_weights

    model_class: Any = next(base for base in type(model).__mro__ if get_package(base).startswith("transformers"))
    with _construction_lock, torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        reference = model_class._from_config(
            copy.deepcopy(model.config), dtype=model.dtype, attn_implementation="eager"
        )
    return dict(reference.named_modules(remove_duplicate=False))


def _filter_hooks(hooks: dict[int, Any]) -> list[Any]:
    """Leaves out probestore's own hooks, such as those of an attached guard."""
    return [
        hook
        for hook in hooks.values()
        if get_package(hook) != "probestore"
        and not (get_package(hook) in LIBRARY_PACKAGES and getattr(hook, "__name__", "").startswith(_NEUTRAL_HOOKS))
    ]


def _find_replaced_forwards(module: torch.nn.Module) -> list[Any]:
    """A forward that was assigned to the module, or to its class by another package."""
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    class_forward = vars(owner)["forward"]
    forwards = [] if get_package(class_forward) in (*LIBRARY_PACKAGES, get_package(owner)) else [class_forward]
    forward = module.forward
    if get_package(forward) == "accelerate":  # Its wrapper moves tensors between devices.
        forward = vars(module).get("_old_forward", forward)
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    is_original = isinstance(forward, MethodType) and forward.__self__ is module and forward.__func__ is class_forward
    if "forward" in vars(module) and not (is_original or get_package(forward) == "probestore" or _is_kernel(forward)):
        forwards.append(forward)
    return forwards


def _is_kernel(forward: Any) -> bool:
    """A hub kernel, which transformers installs by default on a GPU, computes the same function."""
    code = getattr(forward, "__code__", None)
    return code is not None and {"snapshots", "build"} <= set(Path(code.co_filename).parts)


def _is_substitute(module: torch.nn.Module, reference: torch.nn.Module | None) -> bool:
    """Library modules with parameters, such as an adapter's or another attention class, show in the state dict."""
    if get_package(module) not in (*LIBRARY_PACKAGES, "transformers_modules"):
        return True
    return reference is not None and next(module.parameters(), None) is None


def _find_changed_buffers(module: Any, reference: Any) -> dict[str, torch.Tensor]:
    """Non-persistent buffers that differ from a new module's by more than rounding."""
    rope_types = getattr(module, "rope_type", None)
    rope_types = rope_types.values() if isinstance(rope_types, dict) else [rope_types]
    updates_frequencies = "longrope" in rope_types or "dynamic" in rope_types  # in every long forward pass
    changed_buffers = {}
    for name in sorted(module._non_persistent_buffers_set):
        actual, expected = module._buffers.get(name), reference._buffers.get(name)
        if actual is None or actual.is_meta or (updates_frequencies and "original" not in name):
            continue
        if expected is None or actual.shape != expected.shape or not _is_close(actual, expected):
            changed_buffers[name] = actual
    return changed_buffers


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    actual, expected = actual.cpu(), expected.to("cpu", actual.dtype)
    return torch.equal(actual, expected) or torch.allclose(actual, expected, rtol=1e-5, atol=0, equal_nan=True)


def _find_changed_constants(module: torch.nn.Module, reference: torch.nn.Module) -> dict[str, Any]:
    """Scales and epsilons. Dropout is off in every forward pass of the engine."""
    return {
        name: getattr(module, name, None)
        for name, expected in vars(reference).items()
        if isinstance(expected, float)
        and "drop" not in f"{type(module).__name__} {name}".lower()
        and not (isinstance(actual := getattr(module, name, None), int | float) and actual == expected)
    }


def _read_remote_code(source_file: Path) -> Iterator[tuple[str, bytes]]:
    from transformers.dynamic_module_utils import get_relative_import_files

    for path in (source_file, *map(Path, get_relative_import_files(source_file))):
        yield f"the remote code in {path.name}", path.read_bytes()
