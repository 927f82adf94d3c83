"""Renders pages. Each is one file that works offline. Rows' text is escaped wherever it appears."""

import re
from typing import Any

import jinja2

from probestore.report.summary import format_summary
from probestore.training.results import RunResults

REPORT_MARKER = '<meta name="generator" content="probestore">'


def render_report(results: RunResults) -> tuple[str, dict[str, str]]:
    """The page of a run, and its figures by name."""
    from probestore.report import guard_figures, sweep_figures  # matplotlib is slow to import

    figures = {"tradeoff": guard_figures.draw_tradeoff(results), "by-layer": guard_figures.draw_layer_metrics(results)}
    figures |= sweep_figures.draw_sweep_figures(results["sweeps"])
    return _render_template("run.html", **results, summary=format_summary(results), figures=figures), figures


def render_examples(results: RunResults, examples: dict[str, Any]) -> str:
    """The only page that quotes rows and completions."""
    return _render_template("examples.html", **results, **examples)


def is_figure_name(name: str) -> bool:
    """Whether a run or a sweep can produce a figure with this name."""
    from probestore.report.sweep_figures import CURVE_SPECS

    return name in ("tradeoff", "by-layer", *CURVE_SPECS) or re.fullmatch(r"layer-position(-\d+)?", name) is not None


def render_sweep(rows: list[dict[str, Any]], on_test_rows: bool) -> dict[str, str]:
    """The page of a sweep and its figures, by file name."""
    from probestore.report.sweep_figures import draw_sweep_figures

    figures = draw_sweep_figures(rows)
    files = {f"figures/{name}.svg": figure for name, figure in figures.items()}
    return files | {
        "report.html": _render_template("sweep.html", sweeps=rows, figures=figures, on_test_rows=on_test_rows)
    }


def _render_template(template_name: str, **values: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("probestore.report", "pages"), autoescape=True)
    environment.filters["percent"] = lambda fraction: "" if fraction is None else f"{fraction:.1%}"
    return environment.get_template(template_name).render(values, marker=REPORT_MARKER)
