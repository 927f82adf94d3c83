"""Command options against Python keywords, and the advice in error messages against both."""

import ast
import inspect
import re
from dataclasses import fields

import pytest
import typer

import probestore as ps
from probestore import config
from probestore.advice import omit_advice
from probestore.cli import app
from probestore.cluster import open_cluster
from probestore.store.storage import LocalStorage
from testing.tiny_runs import generate_tiny_rows, write_rows

COMMANDS = typer.main.get_command(app).commands
# Command: its function, the parameters that only the command has, and those that only the function has.
FUNCTIONS = {
    "harvest": (ps.harvest, {"data", "dry_run"}, {"prompts", "inputs", "tokenizer", "cluster"}),
    "copy": (ps.copy, set(), set()),
    "export": (ps.export, set(), set()),
    "run": (ps.run, {"dry_run"}, {"tokenizer"}),
    "evaluate": (ps.evaluate, {"as_json"}, set()),
    "calibrate": (ps.recalibrate, {"as_json"}, set()),
    "sweep": (ps.sweep, {"sources"}, {"source", "C"}),
}
PYTHON_FUNCTIONS = [function for function, _, _ in FUNCTIONS.values()]
RECIPE = """
decoding.max_new_tokens = 2
behavior = { kind = "regex", pattern = '^[\\x00-\\x7f]' }
"""


@pytest.mark.parametrize("command", FUNCTIONS)
def test_options_and_keywords_have_equal_names_and_defaults(command):
    function, command_only, function_only = FUNCTIONS[command]
    options, keywords = (
        {param.name: param for param in COMMANDS[command].params},
        inspect.signature(function).parameters,
    )
    assert (options.keys() - keywords.keys(), keywords.keys() - options.keys()) == (command_only, function_only)
    for name in options.keys() & keywords.keys():
        if not options[name].required:
            assert options[name].default == (None if keywords[name].default == () else keywords[name].default), name


@pytest.mark.parametrize("command", [*FUNCTIONS, "quantiles", "top-tokens"])
def test_a_command_has_all_worker_options_or_none(command):
    worker_options = {"workers", "address", "accelerator", "gpus_per_worker"}
    assert worker_options & {param.name for param in COMMANDS[command].params} in (worker_options, set())


@pytest.mark.parametrize("function", PYTHON_FUNCTIONS + [inspect.unwrap(COMMANDS[name].callback) for name in FUNCTIONS])
def test_each_parameter_is_read_or_is_a_field_of_a_built_config(function):
    (definition,) = ast.parse(source := inspect.getsource(function)).body
    used_names = {node.id for part in definition.body for node in ast.walk(part) if isinstance(node, ast.Name)}
    parameters = inspect.signature(function).parameters
    if "(**keywords)" in source:
        used_names |= set(parameters)
    for class_name in re.findall(r"(\w+)\.from_keywords\(", source):
        used_names |= {field.name for field in fields(getattr(config, class_name))}
    assert parameters.keys() - used_names == set()


@pytest.mark.parametrize("function", PYTHON_FUNCTIONS)
def test_docstring_has_every_parameter_and_section(function):
    arguments = function.__doc__.partition("Args:")[2].partition("Returns:")[0]
    documented = {name for names in re.findall(r"(?m)^ {4}([\w, ]+):", arguments) for name in names.split(", ")}
    assert documented == set(inspect.signature(function).parameters)
    assert "Raises:" in function.__doc__ and ">>> " in function.__doc__


@pytest.mark.parametrize(
    ("function", "keyword", "expected"),
    [
        (ps.harvest, "column", "columns"),
        (ps.harvest, "layer", "layers"),
        (ps.harvest, "checkpoint", "checkpoints"),
        (ps.harvest, "topk", "top_k"),
        (ps.run, "worker", "workers"),
        (ps.run, "sweep", "sweeps"),
        (ps.evaluate, "column", "columns"),
        (ps.recalibrate, "gpu_per_worker", "gpus_per_worker"),
        (ps.sweep, "text_model", "text_models"),
        (ps.sweep, "label", "labels"),
        (ps.sweep, "seed", "seeds"),
    ],
)
def test_unknown_keyword_names_the_nearest(function, keyword, expected):
    with pytest.raises(TypeError, match=f"Did you mean '{expected}'"):
        function(**{keyword: 1})


@pytest.mark.parametrize("command", ["sweep", "evaluate", "calibrate"])
def test_worker_options_reach_the_cluster(cli, tiny_run, tmp_path, monkeypatch, command):
    requests = []

    def record_request(**options):
        requests.append(options)
        return open_cluster(1)

    for module in ("harvesting.job", "workflows.sweep_workflow"):
        monkeypatch.setattr(f"probestore.{module}.open_cluster", record_request)
    data = write_rows(tmp_path / "rows.jsonl", generate_tiny_rows(30, seed=4))
    arguments = [tiny_run, "--seeds", 1] if command == "sweep" else [tiny_run / "guard", data]
    arguments += ["--out", tmp_path / "out"] * (command != "evaluate")
    options = ["--workers", 3, "--address", "127.0.0.1:1", "--accelerator", "A40", "--gpus-per-worker", 2]
    exit_code, _, stderr = cli(command, *arguments, *options, "--device", "cpu")
    assert exit_code == 0, stderr
    assert requests == [
        {"workers": 3, "address": "127.0.0.1:1", "accelerator": "A40", "gpus_per_worker": 2, "device": "cpu"}
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("harvest other.jsonl --model {model} --out {run}/store.zarr --max-new-tokens 5", "--append"),
        ("harvest long.jsonl --model {model} --out out", "--truncate"),
        ("harvest no_text.jsonl --model {model} --out out", "--template"),
        ("run five.toml other.jsonl --model {model} --out {run}", "is not the one stored"),
        ("run two.toml no_text.jsonl --model {model} --out out", "no column 'text'"),
        ("run two.toml long.jsonl --model {model} --out out", "--truncate"),
        ("run two.toml other.jsonl --model {model} --out full", "--tokens last"),
        ("evaluate {run}/guard long.jsonl", "too long"),
        ("evaluate {run}/guard other.jsonl --store full", "free"),
        ("evaluate {run}/guard no_text.jsonl", "--column"),
        ("calibrate {run}/guard long.jsonl --out out", "too long"),
        ("generate {run}/guard long.jsonl", "too long"),
        ("generate {run}/guard other.jsonl --monitor two.toml", "two.toml"),
        ("sweep {run}/store.zarr --label absent --out out", "no column 'absent'"),
    ],
)
def test_error_advises_only_options_of_its_command(
    cli, tiny_run, tiny_model_directory, tmp_path, monkeypatch, line, expected
):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "other.jsonl", generate_tiny_rows(60, seed=7))
    write_rows(tmp_path / "long.jsonl", [{"text": "x" * 5000}])
    write_rows(tmp_path / "no_text.jsonl", [{"sentence": "Fine."}])
    (tmp_path / "two.toml").write_text(RECIPE)
    (tmp_path / "five.toml").write_text(RECIPE.replace("= 2", "= 5"))
    command, *arguments = line.format(model=tiny_model_directory, run=tiny_run).split()
    if "full" in arguments:
        monkeypatch.setattr(LocalStorage, "get_free_bytes", lambda storage: 10)
    exit_code, _, stderr = cli(command, *arguments)
    assert exit_code == 1 and expected in stderr, stderr
    options = {option for param in COMMANDS[command].params for option in (*param.opts, *param.secondary_opts)}
    assert set(re.findall(r"--[a-z-]+", stderr)) <= options, stderr


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("too long; shorten it, or pass --truncate to drop its start", "too long; shorten it"),
        ("no column (the nearest is 'a'): use --column a=B, or --read names=A,B", "no column (the nearest is 'a')"),
        ("too long; shorten it (in run, --truncate drops its start)", "too long; shorten it"),
        ("no column: '--read'", "no column: '--read'"),
        ("invalid: pass --reader", "invalid: pass --reader"),
    ],
)
def test_omit_advice_deletes_only_final_clauses(message, expected):
    with pytest.raises(ps.InvalidInputError) as caught, omit_advice("--truncate", "--column", "--read"):
        raise ps.InvalidInputError(message)
    assert str(caught.value) == expected
