"""The style and helpers of all figures."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

BLUE, ORANGE, GREY = "#1f5fa8", "#c2571a", "#6b7280"
# Text stays text in the SVG, and a name with dollar signs is not read as mathematics.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "probestore", "text.parse_math": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}


def create_axes(x_label: str, y_label: str, is_percentage: bool = True) -> Axes:
    figure = Figure(figsize=(7.5, 3.2))
    figure.subplots_adjust(0.105, 0.15, 0.98, 0.89)
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    if is_percentage:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes


def render_svg(axes: Axes) -> str:
    figure, labels = axes.get_figure(root=True), axes.get_legend_handles_labels()[1]
    assert figure is not None
    if labels:
        column_count = 4 if max(map(len, labels)) < 24 else 2
        axes.legend(frameon=False, ncols=column_count, loc="lower left", bbox_to_anchor=(0, 1), fontsize=9)
    buffer, has_large_legend = io.StringIO(), len(labels) > 4
    empty_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(buffer, format="svg", metadata=empty_metadata, bbox_inches="tight" if has_large_legend else None)
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]


def get_layer_index(layer: int | str) -> int:
    return -1 if layer == "embed" else int(layer)
