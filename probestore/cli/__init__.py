"""The command line. Commands import what they need when they run, so that help and `info` start quickly."""

import gc
import logging
import sys
from typing import Annotated

import typer

from probestore.cli import (
    copy_commands,
    guard_commands,
    recipe_commands,
    run_commands,
    scan_commands,
    store_commands,
    sweep_commands,
)
from probestore.errors import ProbestoreError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    run_commands.demo,
    run_commands.run,
    recipe_commands.recipes,
    guard_commands.generate,
    guard_commands.evaluate,
    guard_commands.calibrate,
    store_commands.harvest,
    sweep_commands.sweep,
    store_commands.info,
    store_commands.verify,
    copy_commands.copy,
    copy_commands.export,
):
    app.command()(command)
app.command("quantiles")(scan_commands.print_quantiles)
app.command("top-tokens")(scan_commands.print_top_tokens)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from probestore import __version__, kernels

        typer.echo(f"probestore {__version__} (kernels: {', '.join(kernels.get_backends())})")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and the kernels' back ends.", callback=_print_version)
    ] = False,
) -> None:
    """Store a language model's hidden states, and build certified guards on them."""


def main() -> None:
    # Importing torch and transformers makes a million objects, and full collections over them took over a second.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logging.getLogger("probestore").addHandler(handler)
    try:
        app()
    except ProbestoreError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(1)
