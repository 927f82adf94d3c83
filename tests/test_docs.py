"""Runs the manual's examples in order, in an empty directory, with a tiny model in place of the real one."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest
import typer

import probestore as ps
from probestore.cli import app
from probestore.cli.run_commands import DEMO_MODEL
from testing.tiny_runs import generate_tiny_rows, write_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_documented_names(text):
    """The first word of each inline code span."""
    return set(re.findall(r"`([\w.-]*)[^`]*`", text))


def create_example_files(page, tiny_model_directory, tiny_run):
    """Create the files that the page's examples assume."""
    if page in ("guard.md", "sweeps.md"):
        shutil.copytree(tiny_run, "out")
    rows = [row | {"label": row["text"][-1]} for row in generate_tiny_rows(200, seed=3)]
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), "reviews.csv")
    for name in ("requests.jsonl", "today.jsonl"):
        write_rows(Path(name), rows)
    if page == "sweeps.md":
        ps.harvest(rows, tiny_model_directory, "acts.zarr")


@pytest.mark.parametrize(
    "page", ["../README.md", "store.md", "guard.md", "probes.md", "kernels.md", "sweeps.md", "inputs.md", "recipes.md"]
)
def test_examples_run(page, cli, tiny_model_directory, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_example_files(page, tiny_model_directory, tiny_run)
    text = (ROOT / "docs" / page).read_text("utf-8").replace(DEMO_MODEL, tiny_model_directory)
    blocks, names = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL), {}
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            # A random model gives no answer that a built-in recipe can read. The demo's test covers `run`.
            if program == "probestore" and arguments[0] != "run":
                code, _, errors = cli(*arguments)
                assert code == 0, errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_command_option_and_public_name():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    commands = typer.main.get_command(app).commands
    options = {name for command in commands.values() for param in command.params for name in param.opts if "--" in name}
    expected = {*commands, *options, *(f"ps.{name}" for name in dir(ps))}
    assert expected - find_documented_names(reference) == set()


def test_longer_name_does_not_document_its_prefix():
    documented = find_documented_names("`--layers 3`, `ps.calibrate_recall(x)`, `run DATA --out DIR` and --seed")
    assert documented == {"--layers", "ps.calibrate_recall", "run"}


@pytest.mark.parametrize("public_class", [ps.Store, ps.Guard])
def test_signatures_can_be_inspected(public_class):
    methods = inspect.getmembers(public_class, inspect.isfunction)
    assert methods and all(inspect.signature(method).parameters for _, method in methods)
