"""Reads rows from files, normalizes chats and renders templates.

The documented names are imported on first access. Code in probestore imports them from the modules that define them.
"""

from typing import TYPE_CHECKING, Any

from probestore.lazy_exports import import_export

if TYPE_CHECKING:
    from probestore.data.input_path import InputPath as InputPath
    from probestore.data.rows import read_rows as read_rows
    from probestore.data.template import Template as Template
    from probestore.recipes.loader import load_recipe as load_recipe
    from probestore.recipes.loader import sample_path as sample_path

_EXPORT_MODULES = {
    "InputPath": "probestore.data.input_path",
    "Template": "probestore.data.template",
    "read_rows": "probestore.data.rows",
    "load_recipe": "probestore.recipes.loader",
    "sample_path": "probestore.recipes.loader",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    return import_export(__name__, _EXPORT_MODULES, name)


def __dir__() -> list[str]:
    return __all__
