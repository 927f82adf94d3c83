"""The stores and guard that `write_format2.py` wrote are read, grown and served."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

import probestore as ps

WRITER = runpy.run_path(str(Path(__file__).parent / "write_format2.py"))


@pytest.fixture
def format2(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format2", tmp_path / "format2")


@pytest.fixture
def expected(format2):
    return json.loads((format2 / "expected.json").read_text())


@pytest.mark.parametrize("name", ["chats", "windows"])
def test_store_is_read_and_verified(cli, format2, expected, name):
    assert WRITER["describe_store"](ps.open(format2 / f"{name}.zarr")) == expected[name]
    assert cli("verify", format2 / f"{name}.zarr")[0] == 0


@pytest.mark.parametrize("name", ["chats", "windows"])
def test_store_grows_and_keeps_its_rows(format1, format2, rows, expected, name):
    prompts, options = (rows[:6], "CHAT_OPTIONS") if name == "chats" else (WRITER["DOCUMENTS"], "WINDOW_OPTIONS")
    store = ps.harvest(prompts, format1 / "model", format2 / f"{name}.zarr", **WRITER[options])
    stored_rows = expected[name]["rows"]
    assert len(store) > len(stored_rows)
    assert WRITER["describe_store"](store)["rows"][: len(stored_rows)] == stored_rows


def test_guard_serves_exits_and_deferrals(format1, format2, rows, expected):
    results = ps.Guard.load(format2 / "guard", model=format1 / "model", device="cpu").generate(rows[500:])
    assert {result.exited for result in results} == {True, False}
    for result, served in zip(results, expected["served"], strict=True):
        actual = {key: getattr(result, key) for key in served}
        assert actual == served | {"score": pytest.approx(served["score"], abs=0.1)}
