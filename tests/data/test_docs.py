import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from probestore.data import load_recipe, read_rows
from probestore.recipes.labeler import label_rows
from probestore.recipes.preparation import prepare_recipe

DOCS = Path(__file__).parents[2] / "docs"
ROW = {"question": "q", "choices": ["a", "b", "c"], "answer": 2, "messages": [{"role": "user", "content": "q"}]}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_recipe_examples_label_rows(tmp_path):
    (tmp_path / "judge.py").write_text(read_code_blocks("recipes.md", "python")[-1])
    rows = read_rows([ROW | {"answers": ["Rome"], "response": "{}", "label": "safe"}] * 2)
    records = pa.table({"completion": ["1984. Answer: B", "Rome. Answer: A"]})
    code_blocks = []
    for text in read_code_blocks("recipes.md", "toml"):
        (tmp_path / "mine.toml").write_text(text)
        labels = label_rows(*prepare_recipe(load_recipe(tmp_path / "mine.toml"), rows), records, np.ones(2, bool))
        code_blocks.append([labels.classes[index] for index in labels.targets])
    assert code_blocks == [
        ["match", "no match"],
        ["B", "A"],
        ["wrong", "right"],
        ["failed", "failed"],
        ["safe", "safe"],
    ]


@pytest.mark.parametrize("module_name", ["data.cells", "data.rows", "data.template", "recipes.loader"])
def test_docstring_examples_pass(module_name):
    results = doctest.testmod(importlib.import_module(f"probestore.{module_name}"))
    assert results.attempted > 0 and results.failed == 0
