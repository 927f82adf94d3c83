from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

import probestore as ps
from probestore import ProbestoreError
from probestore.guard import GuardArtifact
from probestore.models.source import ModelSource
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows, write_rows


@pytest.mark.parametrize("reference", ["{directory}/guard_labels.py:get_label", "guard_labels:get_label"])
def test_a_guards_function_is_imported_only_when_trusted(tiny_run, tmp_path, cli, monkeypatch, reference):
    marker_path = tmp_path / "imported"
    source = f"open({str(marker_path)!r}, 'w').close()\nget_label = lambda completion, row: 'match'\n"
    (tmp_path / "guard_labels.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    artifact = GuardArtifact.load(tiny_run / "guard")
    behavior = {"kind": "python", "function": reference.format(directory=tmp_path), "classes": artifact.classes}
    replace(artifact, recipe=build_tiny_recipe(behavior=behavior)).save(directory := tmp_path / "guard")
    rows_path = write_rows(tmp_path / "rows.jsonl", generate_tiny_rows(20, seed=5))
    for command in (["evaluate"], ["calibrate", "--out", tmp_path / "new"]):
        code, _, errors = cli(*command, directory, rows_path)
        assert code == 1 and "--trust-remote-code" in errors and "guard_labels" in errors
    assert cli("generate", directory, rows_path)[0] == 0 and not marker_path.exists()
    assert ps.evaluate(directory, rows_path, trust_remote_code=True)["completions"]["classes"]["match"] == 20
    assert marker_path.exists()


@pytest.mark.parametrize("is_trusted", [False, True])
def test_the_option_reaches_every_model_that_a_guard_loads(
    tiny_run, tiny_model_directory, tmp_path, cli, monkeypatch, is_trusted
):
    values, initialize = [], ModelSource.__init__

    def record_option(source, *arguments, **options):
        initialize(source, *arguments, **options)
        values.append(source.trust_remote_code)
        raise ProbestoreError("recorded")

    directory, model = tiny_run / "guard", AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    guard, loaded_guard = (
        ps.Guard.load(directory, lazy=True, trust_remote_code=value) for value in (False, is_trusted)
    )
    monkeypatch.setattr(ModelSource, "__init__", record_option)
    arguments = [
        directory,
        write_rows(tmp_path / "rows.jsonl", generate_tiny_rows(5)),
        *["--trust-remote-code"] * is_trusted,
    ]
    for command in (
        ["generate"],
        ["evaluate"],
        ["evaluate", "--model", tiny_model_directory],
        ["calibrate", "--out", tmp_path],
    ):
        assert "recorded" in cli(*command, *arguments)[2]
    for attach in (lambda: guard.attach(model, trust_remote_code=is_trusted), lambda: loaded_guard.attach(model)):
        with pytest.raises(ProbestoreError, match="recorded"):
            attach()
    assert values == [is_trusted] * 6
