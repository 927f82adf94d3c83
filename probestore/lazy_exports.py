"""Package attributes that are imported on first access."""

import importlib
from collections.abc import Mapping
from typing import Any


def import_export(package: str, export_modules: Mapping[str, str], name: str) -> Any:
    """Import `name` from the module that `export_modules` maps it to, for the `__getattr__` of `package`."""
    if name not in export_modules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(importlib.import_module(export_modules[name]), name)
