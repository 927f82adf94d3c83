"""`probestore copy` and `export`."""

from typing import Annotated, Any

import typer

from probestore.cli import options
from probestore.cli.output import print_store_summary

_Layers = Annotated[str | None, typer.Option(help="A list such as embed,8-12,-1. Default: all that are stored.")]
_Tokens = Annotated[Any, typer.Option(help="last keeps only each prompt's last token.", metavar="all|last", parser=str)]


def copy(
    stores: Annotated[list[str], typer.Argument(help="Finished stores, whose rows follow one another.")],
    out: Annotated[str, typer.Option(help="The store to make or resume: a directory or an s3:// URL.")],
    layers: _Layers = None,
    hook_points: Annotated[str | None, typer.Option(help="Names, with commas. Default: all that are stored.")] = None,
    rows: Annotated[str | None, typer.Option(help="Increasing indices and inclusive ranges, as in 0-99,250.")] = None,
    tokens: _Tokens = None,
    store_dtype: Annotated[
        Any, typer.Option(help="bfloat16, float16, float32 or int8. Default: as stored.", metavar="DTYPE", parser=str)
    ] = None,
) -> None:
    """Copy a subset of a store, change its dtype, or merge stores. Run it again to resume."""
    from probestore.store import copying

    store = copying.copy(
        stores, out, layers=layers, hook_points=hook_points, rows=rows, tokens=tokens, store_dtype=store_dtype
    )
    print_store_summary(store.get_summary())


def export(
    store: options.StorePath,
    out: Annotated[str, typer.Option(help="A new directory or s3:// URL.")],
    layers: _Layers = None,
    hook_point: Annotated[str | None, typer.Option(help="Default: residual, or else the first that is stored.")] = None,
    tokens: _Tokens = None,
) -> None:
    """Write a store's activations as one flat Zarr array, which xarray opens."""
    from probestore.store import exporting

    typer.echo(exporting.export(store, out, layers=layers, hook_point=hook_point, tokens=tokens))
