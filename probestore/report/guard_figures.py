"""Figures of a guard's test results, as SVG text."""

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from probestore.report.plots import BLUE, GREY, ORANGE, STYLE, create_axes, get_layer_index, render_svg
from probestore.training.results import RunResults


@rc_context(STYLE)
def draw_layer_metrics(results: RunResults) -> str:
    layers, axes = results["layers"], _create_target_axes(results, "Layer", "Share of test rows")
    layer_indices, no_interval = [get_layer_index(row["layer"]) for row in layers], [float("nan")] * 2
    for name, color in (("consistency", ORANGE), ("coverage", BLUE)):
        values = np.array([row.get(name) for row in layers], float)
        axes.plot(layer_indices, values, "o-", color=color, markersize=3, label=name)
        low, high = zip(*(row["intervals"].get(name, no_interval) for row in layers), strict=True)
        axes.fill_between(layer_indices, low, high, color=color, alpha=0.12, linewidth=0)
    axes.axvline(get_layer_index(results["layer"]), color=GREY, linewidth=1, label="chosen layer")
    axes.set_ylim(-0.02, 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return render_svg(axes)


@rc_context(STYLE)
def draw_tradeoff(results: RunResults) -> str:
    axes, points = (
        _create_target_axes(results, "Coverage: share of requests acted on", "Consistency on those"),
        results["tradeoff"],
    )
    coverage = [point["coverage"]["value"] or 0.0 for point in points]
    estimates = [point["consistency"] for point in points]
    consistency = [estimate["value"] or 0.0 for estimate in estimates]
    low, high = [estimate["low"] for estimate in estimates], [estimate["high"] for estimate in estimates]
    axes.plot(coverage, consistency, color=BLUE, label="before any token")
    axes.fill_between(coverage, low, high, color=BLUE, alpha=0.12, linewidth=0)
    if (test_metrics := results["test"])["consistency"] is not None:
        axes.plot(
            test_metrics["coverage"] or 0.0,
            test_metrics["consistency"],
            "o",
            color=ORANGE,
            markersize=8,
            label="the guard",
        )
    axes.set_xlim(0, 1.02)
    axes.set_ylim(min([*consistency, results["certificate"]["target"]]) - 0.05, 1.005)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return render_svg(axes)


def _create_target_axes(results: RunResults, x_label: str, y_label: str) -> Axes:
    axes = create_axes(x_label, y_label)
    if results["certificate"]["metric"] == "consistency":
        axes.axhline(results["certificate"]["target"], color=GREY, linestyle="--", linewidth=1, label="target")
    return axes
