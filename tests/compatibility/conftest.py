"""These tests pin what users have on disk. They use only documented names and files: no refactoring edits them."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def format1(tmp_path):
    """A private copy of what `write_format1.py` wrote."""
    return shutil.copytree(Path(__file__).parent / "format1", tmp_path / "format1")


@pytest.fixture
def rows(format1):
    return [json.loads(line) for line in (format1 / "rows.jsonl").read_text().splitlines()]


@pytest.fixture
def expected(format1):
    return json.loads((format1 / "expected.json").read_text())
