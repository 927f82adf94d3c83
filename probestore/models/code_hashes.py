"""A hash of a callable with the state that it can read, equal in every process for equal code and values."""

import dis
import hashlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, np.generic, type(...))
# Code in these packages is identified by its name, so that an upgrade changes no hash.
LIBRARY_PACKAGES = {
    "torch",
    "transformers",
    "kernels",
    "peft",
    "accelerate",
    "numpy",
    "probestore",
    *sys.stdlib_module_names,
}
_MODULE_BOOKKEEPING = set(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}


def get_package(value: Any) -> str:
    """The top-level package whose code runs. `functools.wraps` changes `__module__`, but not `__globals__`."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0]
    return (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]


def hash_tensor(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data).hexdigest()


def hash_object(root: object, known_objects: Mapping[int, str]) -> str:
    """`known_objects` names, by id, the objects that are hashed elsewhere: the model's modules and parameters."""
    digest, pending = hashlib.sha256(), [root]
    visited: dict[int, tuple[int, object]] = {}  # Holds each object, so that its id is not reused.
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALARS):
            token = repr(value)
        elif id(value) in known_objects:
            token = f"model.{known_objects[id(value)]}"
        elif id(value) in visited:
            token = f"reference {visited[id(value)][0]}"
        else:
            if not isinstance(value, tuple):  # The compiler may or may not share equal constants.
                visited[id(value)] = len(visited), value
            children = list(_iterate_children(value))
            token = f"{type(value).__name__} {len(children)}"
            pending += children
        digest.update(f"{token}\n".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _iterate_children(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield from (value.dtype, *value.shape, None if value.is_meta else hash_tensor(value.to_dense()))
    elif isinstance(value, np.ndarray):
        yield from (value.dtype.str, *value.shape, value.tolist() if value.dtype.hasobject else value.tobytes())
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, set | frozenset):
        yield from sorted(hash_object(element, {}) for element in value)
    elif isinstance(value, list | tuple | deque | bytearray):
        yield from value
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, FunctionType):
        yield from _iterate_function(value)
    elif isinstance(value, type):
        yield value.__qualname__
        if get_package(value) not in LIBRARY_PACKAGES:
            yield value.__bases__
            yield {name: member for name, member in vars(value).items() if _is_class_behavior(name, member)}
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif get_package(value) not in ("logging", "_io", "threading"):
        yield from (type(value), getattr(value, "__name__", None), getattr(value, "__self__", None))
        state = object.__getstate__(value) if hasattr(value, "__slots__") else getattr(value, "__dict__", None)
        if isinstance(value, torch.nn.Module):
            state = {name: member for name, member in vars(value).items() if name not in _MODULE_BOOKKEEPING}
        yield state


def _is_class_behavior(name: str, member: Any) -> bool:
    return not name.startswith("__") or (isinstance(member, FunctionType) and not name.startswith("__annotate"))


def _iterate_function(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            yield None
    if get_package(function) in LIBRARY_PACKAGES:
        yield function.__code__.co_qualname
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    global_names, attribute_names = _list_loaded_names(function.__code__)
    for name in global_names:
        yield (global_value := function.__globals__.get(name))
        if isinstance(global_value, ModuleType) and global_value.__name__.partition(".")[0] not in LIBRARY_PACKAGES:
            yield [vars(global_value).get(attribute_name) for attribute_name in attribute_names]


def _list_loaded_names(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals and the attributes that `code`, or a function inside it, reads."""
    instructions = list(dis.get_instructions(code))
    global_names, attribute_names = (
        [instruction.argval for instruction in instructions if instruction.opname == operation]
        for operation in ("LOAD_GLOBAL", "LOAD_ATTR")
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_global_names, inner_attribute_names = _list_loaded_names(constant)
            global_names, attribute_names = global_names + inner_global_names, attribute_names + inner_attribute_names
    return global_names, attribute_names
