"""Renders results as text, figures and self-contained pages."""

from probestore.report.page import REPORT_MARKER, is_figure_name, render_examples, render_report, render_sweep
from probestore.report.summary import format_summary

__all__ = ["REPORT_MARKER", "format_summary", "is_figure_name", "render_examples", "render_report", "render_sweep"]
