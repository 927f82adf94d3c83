"""Figures of a sweep's table, as SVG text."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from probestore.report.plots import BLUE, ORANGE, STYLE, create_axes, get_layer_index, render_svg

Row = dict[str, Any]
CURVE_SPECS: dict[str, tuple[str, str | None, str, Callable[[Row], float]]] = {
    # figure name: sweep, input, x-axis title, x value of a row
    "layer": ("layer", None, "Layer", lambda row: get_layer_index(row["layer"])),
    "position": ("position", "relative", "Position in the prompt's own tokens", lambda row: row["position"]),
    "position-from-end": ("position", "from end", "Token, counted from the end", lambda row: -row["position"]),
    "train-size": ("train-size", None, "Training rows", lambda row: row["train_rows"]),
    "target": ("target", None, "Target", lambda row: row["target"]),
}


@rc_context(STYLE)
def draw_sweep_figures(rows: list[Row]) -> dict[str, str]:
    """Every figure for which there are rows, by name."""
    figures = {}
    for name, (sweep_name, input_kind, title, get_x_value) in CURVE_SPECS.items():
        if curve_rows := [row for row in rows if row["sweep"] == sweep_name and input_kind in (None, row["input"])]:
            figures[name] = _draw_curves(curve_rows, title, get_x_value)
    heat_maps = _group_by_dataset([row for row in rows if row["sweep"] == "layer-position"])
    for map_number, (dataset_name, map_rows) in enumerate(heat_maps.items(), 1):
        figures["layer-position" + f"-{map_number}" * (len(heat_maps) > 1)] = _draw_heat_map(
            map_rows, dataset_name * (len(heat_maps) > 1)
        )
    return figures


def _group_by_dataset(rows: list[Row]) -> dict[str, list[Row]]:
    varying_columns = [name for name in ("data", "model") if len({row[name] for row in rows}) > 1]
    rows_by_dataset: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_dataset.setdefault(", ".join(row[name].rpartition("/")[2] for name in varying_columns), []).append(row)
    return rows_by_dataset


def _draw_curves(rows: list[Row], title: str, get_x_value: Callable[[Row], float]) -> str:
    """One dataset shows consistency and coverage. Several show one line each."""
    rows_by_dataset, sweep_name = _group_by_dataset(rows), rows[0]["sweep"]
    consistency_column = "certified_consistency" if sweep_name == "target" else "consistency"
    if len(rows_by_dataset) == 1:
        column_colors = ((consistency_column, ORANGE), ("certified_coverage", BLUE))
        lines = [(name.replace("_", " "), rows, name, color) for name, color in column_colors]
        axes = create_axes(title, "Share of rows")
    else:
        name = "certified_coverage" if sweep_name == "target" else consistency_column
        lines = [
            (label, line_rows, name, f"C{index}") for index, (label, line_rows) in enumerate(rows_by_dataset.items())
        ]
        axes = create_axes(title, name.replace("_", " ").capitalize())
    for label, line_rows, name, color in lines:
        x_values = list(map(get_x_value, line_rows))
        mean, half_width = (np.array([row[key] for row in line_rows], float) for key in (name, f"{name}_2sd"))
        axes.plot(x_values, mean, "o-", color=color, markersize=3, label=label)
        axes.fill_between(
            x_values, (mean - half_width).clip(0, 1), (mean + half_width).clip(0, 1), color=color, alpha=0.12, lw=0
        )
    if sweep_name == "train-size":
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
    return render_svg(axes)


def _draw_heat_map(rows: list[Row], title: str) -> str:
    layers, positions = (list(dict.fromkeys(row[name] for row in rows)) for name in ("layer", "position"))
    grid = np.full((len(layers), len(positions)), np.nan)
    for row in rows:
        grid[layers.index(row["layer"]), positions.index(row["position"])] = row["consistency"] or np.nan
    axes = create_axes("Position in the prompt's own tokens", "Layer", is_percentage=False)
    mesh = axes.pcolormesh(range(len(positions)), range(len(layers)), grid, cmap="Blues", shading="nearest", vmax=1)
    axes.set_xticks(range(len(positions)), [f"{position:.0%}" for position in positions])
    axes.set_yticks(range(len(layers)), layers)
    axes.set_title(title)
    is_dark = np.asarray(mesh.norm(grid)) > 0.6
    for (y, x), value in np.ndenumerate(grid):
        axes.text(x, y, f"{value:.0%}", ha="center", va="center", color="white" if is_dark[y, x] else "black")
    return render_svg(axes)
