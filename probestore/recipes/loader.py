"""Recipes and the sample that ship in the package, and recipes in users' files."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probestore.data.columns import format_suggestion
from probestore.errors import InvalidInputError
from probestore.recipes.schema import Recipe

_PACKAGE_DIRECTORY = Path(__file__).parent


def sample_path() -> Path:
    """Return the path of the demo's data: synthetic, model-labelled reviews for `cot-sentiment`.

    Example:
        >>> from probestore.data import read_rows
        >>> read_rows(sample_path()).column_names
        ['text', 'label']
    """
    return _PACKAGE_DIRECTORY / "sample.jsonl"


def list_builtin_recipes() -> list[str]:
    return sorted(path.stem for path in (_PACKAGE_DIRECTORY / "builtin").glob("*.toml"))


def get_builtin_path(name: str) -> Path:
    if name not in list_builtin_recipes():
        raise InvalidInputError(f"no built-in recipe {name!r} ({format_suggestion(name, list_builtin_recipes())})")
    return _PACKAGE_DIRECTORY / "builtin" / f"{name}.toml"


def load_recipe(source: str | os.PathLike[str], changes: Mapping[str, Any] | None = None) -> Recipe:
    """Load and validate a recipe.

    Args:
        source: The name of a built-in recipe, or the path of a TOML file.
        changes: Overrides. Tables merge key by key, and other values are replaced.

    Returns:
        The frozen recipe.

    Raises:
        InvalidInputError: The recipe does not exist, or has an unknown key or an invalid value.

    Example:
        >>> load_recipe("cot-mcq", {"behavior": {"two_choices": True}}).behavior.two_choices
        True
    """
    name = os.fspath(source)
    if name in list_builtin_recipes():
        path = get_builtin_path(name)
    elif os.path.exists(name):
        path = Path(name)
    elif name.lower().endswith(".toml"):
        raise InvalidInputError(f"{name}: no such file")
    else:
        raise InvalidInputError(
            f"{name!r} is not a file or a built-in recipe ({format_suggestion(name, list_builtin_recipes())})"
        )
    table = {"name": path.stem} | _read_toml(path)
    if "extends" in table:
        table = _merge_tables(_read_toml(get_builtin_path(str(table.pop("extends")))), table)
    table = _merge_tables(table, changes or {})
    return Recipe.parse(table, name, path.parent.resolve())


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not a readable TOML file: {error}") from None


def _merge_tables(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, unless `behavior.kind` changes. Other values are replaced."""
    merged = dict(base)
    for key, value in changes.items():
        base_value = base.get(key)
        is_mergeable = isinstance(base_value, dict) and isinstance(value, Mapping)
        if is_mergeable and key == "behavior":
            is_mergeable = value.get("kind", base[key].get("kind")) == base[key].get("kind")
        merged[key] = {**base[key], **value} if is_mergeable else value
    return merged
