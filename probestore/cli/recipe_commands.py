"""`probestore recipes`."""

from typing import Annotated

import typer


def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe as TOML, to save and edit.")] = None,
) -> None:
    """List the built-in recipes, or print one to start from."""
    from probestore.recipes.loader import get_builtin_path, list_builtin_recipes, load_recipe

    if name is not None:
        typer.echo(get_builtin_path(name).read_text("utf-8"), nl=False)
        return
    names = list_builtin_recipes()
    for builtin in names:
        typer.echo(f"{builtin:<{max(map(len, names))}}  {load_recipe(builtin).description}")
