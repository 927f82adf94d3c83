"""`probestore sweep`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from probestore.cli import options

_OVER_HELP = "Any of layer, position, layer-position, train-size, target, probe, baselines, correctness and transfer."
_KEY_COLUMNS = ("data", "sweep", "method", "layer", "input", "position", "train_rows", "target")
_METRIC_COLUMNS = ("consistency", "certified_coverage", "certified_consistency")


def sweep(
    sources: Annotated[list[str], typer.Argument(help="Directories of runs, or stores.", metavar="DIR|STORE...")],
    labels: Annotated[
        str | None, Option("--label", help="The column to predict. A run has its own.", metavar="COLUMN")
    ] = None,
    over: Annotated[str, Option(help=_OVER_HELP)] = "layer",
    out: Annotated[str | None, Option(help="For the table and figures. By default, SOURCE's name with -sweep.")] = None,
    layer: Annotated[str | None, Option(help="The layer, where it is not swept. By default the guard's.")] = None,
    test: Annotated[bool, Option("--test", help="Report on the test rows. Choose nothing from the result.")] = False,
    text_models: Annotated[
        list[str] | None, Option("--text-model", help="Also fine-tune this baseline, such as a BERT.")
    ] = None,
    seeds: Annotated[int, Option(help="How many times the training rows are drawn.")] = 5,
    target: Annotated[float, options.TARGET] = 0.9,
    confidence: Annotated[float, options.CONFIDENCE] = 0.9,
    protocol: options.Protocol = "traffic",
    group: options.Group = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    address: options.Address = None,
    accelerator: options.Accelerator = None,
    gpus_per_worker: options.GpusPerWorker = None,
) -> None:
    """Compare layers, positions, training sizes, targets and baselines. Run it again to resume."""
    from rich.console import Console
    from rich.table import Table

    from probestore.workflows import sweep_workflow

    first_path = Path(sources[0].rpartition("://")[2]).expanduser().resolve()
    out = out or f"{first_path.name if '://' in sources[0] else first_path}-sweep"
    rows = sweep_workflow.sweep(
        sources,
        labels,
        over,
        out=out,
        layer=layer,
        target=target,
        confidence=confidence,
        test=test,
        protocol=protocol,
        seeds=seeds,
        group=group,
        text_models=text_models or (),
        device=device,
        workers=workers,
        address=address,
        accelerator=accelerator,
        gpus_per_worker=gpus_per_worker,
    ).to_pylist()
    varying_columns = [name for name in _KEY_COLUMNS if len({row[name] for row in rows}) > 1]
    table = Table(*(name.replace("_", " ") for name in (*varying_columns, *_METRIC_COLUMNS)), box=None)
    for row in rows:
        metrics = (
            " ± ".join(f"{value:.1%}" for value in (row[name], row[f"{name}_2sd"]) if value is not None)
            for name in _METRIC_COLUMNS
        )
        table.add_row(*("" if row[name] is None else str(row[name]) for name in varying_columns), *metrics)
    Console(markup=False, width=160).print(table)
    typer.echo(f"Saved in {out}: table.parquet, table.csv, report.html and figures/")
