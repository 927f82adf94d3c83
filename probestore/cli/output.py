"""Prints estimates, store summaries and results."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from probestore.harvesting.job import HarvestJob


def print_dry_run(job: HarvestJob, target: float = 0.9, confidence: float = 0.9) -> None:
    from math import ceil

    from rich.filesize import decimal

    from probestore.calibration.binomial import rows_needed
    from probestore.calibration.splits import SPLIT_FRACTIONS

    estimate, min_rows = job.estimate(), rows_needed(target, confidence)
    free_space = "" if estimate.free_bytes is None else f" ({decimal(estimate.free_bytes)} free)"
    if estimate.sampled_row_count:
        scope = "; the input's length is unknown, and the figures cover only those" if estimate.is_lower_bound else ""
        print_fields(estimate=f"from a sample of {estimate.sampled_row_count:,} rows{scope}")
    print_fields(
        rows=f"{estimate.pending_row_count:,} to harvest, of {estimate.row_count:,}",
        tokens=f"{estimate.distinct_token_count:,} distinct",
        size=f"{decimal(estimate.byte_count)}{free_space}",
        files=f"{estimate.file_count:,}, for {estimate.part_count:,} parts",
        certificate=(
            f"at target {target:g}, needs {min_rows:,} calibration rows that the guard acts on and gets right: "
            f"{ceil(min_rows / SPLIT_FRACTIONS['calibrate']):,} rows at the very least"
        ),
    )
    estimate.check_free_space(str(job.out))


def print_store_summary(summary: dict[str, Any]) -> None:
    from rich.filesize import decimal

    model, settings = summary["model"], summary["settings"]
    layers = settings["layers"]
    has_all_layers = layers == list(range(model["n_layers"]))
    layer_names = f"all {len(layers)}" if has_all_layers else ", ".join(map(str, layers))
    progress = f"unfinished, {summary['parts_done']:,} of {summary['parts']:,} parts done: run the harvest again"
    decoding = f", stopping at {settings['stop']!r}" if settings["stop"] else ""
    if sampling := settings.get("sampling"):
        decoding += f", sampled with {', '.join(f'{name}={value}' for name, value in sampling.items())}"
    hook_points = zip(settings["tap"].split(","), settings.get("widths", [model["width"]]), strict=True)
    widths = ", ".join(f"{width:,}{'' if name == 'residual' else f' at {name}'}" for name, width in hook_points)
    if settings["generated_positions"] == "all":
        decoding += ", with the states of all"
    elif settings["generated_positions"]:
        decoding += f", with states after {', '.join(map(str, settings['generated_positions']))}"
    print_fields(
        store=f"{summary['location']} ({'finished' if summary['finished'] else progress})",
        model=f"{model['name']}, computed in {settings['compute_dtype']}",
        rows=f"{summary['rows']:,}, with columns {', '.join(summary['columns'])}",
        layers=f"{layer_names}, of width {widths}",
        tokens=(
            f"{settings['tokens']}; the prompts have {summary['prompt_tokens']:,}, {summary['distinct_tokens']:,} "
            f"distinct, and share a prefix of {summary['prefix_tokens']:,}"
        ),
        completions=f"up to {settings['max_new_tokens']:,} tokens{decoding}" if settings["max_new_tokens"] else "none",
        size=f"{decimal(summary['bytes'])} of {settings['store_dtype']}, in {summary['files']:,} files",
    )
    if dtypes := settings.get("rounded_from"):
        print_fields(precision=f"copied from {' and '.join(dtypes)}, whose rounding it keeps: no guard can use it")


def print_results(results: Mapping[str, Any]) -> None:
    from probestore.report import format_summary

    for sentence in format_summary(results):
        typer.echo(textwrap.fill(sentence, 110))
    for kind, title in (("unparsed", "not parsed"), ("hit_length_limit", "cut off")):
        if examples := results["completions"][f"{kind}_examples"]:
            typer.echo(
                f"  First rows {title} (counting from 0): {', '.join(str(example['row']) for example in examples)}"
            )


def print_fields(**fields: str) -> None:
    for name, value in fields.items():
        typer.echo(f"{name:<12} {value}")
