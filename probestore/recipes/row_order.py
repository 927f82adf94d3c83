"""Detects a file that is sorted by label, whose first rows are then a biased sample."""

import numpy as np
import pyarrow as pa

from probestore.data.cells import read_column
from probestore.data.columns import find_table_column
from probestore.recipes.schema import Recipe


def find_sorted_column(recipe: Recipe, rows: pa.Table) -> str | None:
    """The label column, if its value changes from row to row far less often than in shuffled rows."""
    name = recipe.behavior.get_label_column()
    if name is None or len(rows) < 20 or (column := find_table_column(rows.column_names, name)) is None:
        return None
    _, codes, counts = np.unique(list(map(str, read_column(rows, column))), return_inverse=True, return_counts=True)
    expected_change_count = len(rows) * (1 - np.sum((counts / len(rows)) ** 2))
    return column if np.count_nonzero(np.diff(codes)) <= expected_change_count / 4 else None
