"""Sampling, `recall` and `sweeps`, through run, evaluate and recalibrate."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import probestore as ps
from probestore.guard import GuardArtifact
from probestore.models.source import ModelSource
from probestore.workflows import evaluation_data, run_job
from testing.store_helpers import snapshot_directory
from testing.tiny_models import save_tiny_model
from testing.tiny_runs import (
    COLUMN_BEHAVIOR,
    build_tiny_recipe,
    fail_on_model_load,
    generate_labeled_rows,
    generate_tiny_rows,
)

OPTIONS = {"layers": 0, "tokens": "last"}
REPEATED_ROW = {"text": "repeated", "id": -1}
ROWS = generate_tiny_rows(150) + [REPEATED_ROW] * 20


@pytest.fixture(scope="module")
def sampled_run(tiny_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sampled_run")
    recipe = build_tiny_recipe(decoding={"max_new_tokens": 6, "sampling": {"top_p": 0.99}})
    ps.run(recipe, ROWS, tiny_model_directory, directory, sweeps=False, **OPTIONS)
    return directory


@pytest.fixture
def labeled_completions(monkeypatch):
    """The token ids of the completions that `evaluate` or `recalibrate` last labeled."""
    completions, label_rows = [], evaluation_data.label_rows

    def record_completions(recipe, rows, records, **options):
        completions[:] = map(tuple, records["completion_ids"].to_pylist())
        return label_rows(recipe, rows, records, **options)

    monkeypatch.setattr(evaluation_data, "label_rows", record_completions)
    return completions


def read_completion_ids(path):
    return list(map(tuple, ps.open(path).records["completion_ids"].to_pylist()))


def test_run_samples_with_the_recipes_settings(sampled_run, tiny_model_directory, tmp_path):
    completions = read_completion_ids(sampled_run / "store.zarr")
    options = {"template": "A fixed opening. {{ text }}", "max_new_tokens": 6, "top_p": 0.99}
    ps.harvest(ROWS, tiny_model_directory, tmp_path, **options, **OPTIONS)
    assert completions == read_completion_ids(tmp_path) and len(set(completions[150:])) == 20
    recipe = GuardArtifact.load(sampled_run / "guard").recipe
    with pytest.raises(ps.InvalidInputError, match="what differs: seed"):
        ps.run(recipe, ROWS, tiny_model_directory, sampled_run, sampling_seed=1, **OPTIONS)


def test_evaluate_and_recalibrate_sample(sampled_run, labeled_completions, tmp_path):
    rows = [{"text": "new prompt"}] * 10
    ps.evaluate(sampled_run / "guard", rows)
    default_samples = list(labeled_completions)
    ps.recalibrate(sampled_run / "guard", rows, tmp_path / "guard", sampling_seed=1)
    assert len({*default_samples, *labeled_completions}) == 20


def test_repeated_prompts_get_distinct_samples_from_a_store(sampled_run, labeled_completions, tmp_path, monkeypatch):
    guard, store = sampled_run / "guard", sampled_run / "store.zarr"
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "load", fail_on_model_load)
        ps.evaluate(guard, ROWS, store=store, sampling_seed=7)
    assert labeled_completions == read_completion_ids(store)

    rows = [{"text": "new prompt"}] * 25
    ps.evaluate(guard, rows[:10], store=tmp_path / "store.zarr")
    ps.evaluate(guard, rows, store=tmp_path / "store.zarr")
    assert labeled_completions[:10] == read_completion_ids(tmp_path / "store.zarr")
    assert len(set(labeled_completions)) == 25


def test_store_with_other_sampling_is_refused(sampled_run, tiny_run):
    for guard, store in ((sampled_run, tiny_run), (tiny_run, sampled_run)):
        with pytest.raises(ps.InvalidInputError, match=r"what differs: .*sampling"):
            ps.evaluate(guard / "guard", generate_tiny_rows(20, seed=9), store=store / "store.zarr")


def test_sweeps_do_not_affect_the_guard_and_get_its_confidence(tiny_model_directory, tmp_path, monkeypatch):
    recipe = build_tiny_recipe(behavior=COLUMN_BEHAVIOR, action={"kind": "flag", "on": "bad"})
    arguments = recipe, generate_labeled_rows(300, noise=0), tiny_model_directory, tmp_path
    options = OPTIONS | {"recall": True, "target": 0.7, "confidence": 0.8}
    results = ps.run(*arguments, sweeps=False, **options)
    guard_files = snapshot_directory(tmp_path / "guard")
    assert results["certificate"]["metric"] == "recall" and results["sweeps"] == []
    assert json.loads((tmp_path / "results.json").read_text())["sweeps"] == [] and (tmp_path / "report.html").exists()

    trials, run_trials = [], run_job.run_trials
    monkeypatch.setattr(run_job, "run_trials", lambda new, *args: (trials.extend(new), run_trials(new, *args))[1])
    assert ps.run(*arguments, **options)["sweeps"]
    assert {trial.confidence for trial in trials} == {0.8}
    assert snapshot_directory(tmp_path / "guard") == guard_files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recall": True}, "recall promise are for alarms"),
        ({"sweeps": False, "direct_baseline": True}, "conflicts with --no-sweeps"),
        ({"rule": "exact"}, "rule must be one of 'certified', 'empirical', not 'exact'"),
        ({"protocol": "all"}, "protocol must be one of"),
    ],
)
def test_invalid_run_option_writes_nothing(tiny_model_directory, tmp_path, options, message):
    with pytest.raises(ps.InvalidInputError, match=message):
        ps.run(build_tiny_recipe(), ROWS, tiny_model_directory, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_store_of_rendering_version_1_is_not_read_for_a_row_whose_ids_changed(tmp_path):
    fixture = shutil.copytree(Path(__file__).parents[1] / "compatibility/format1", tmp_path / "format1")
    old_guard, model, store = GuardArtifact.load(fixture / "run/guard"), fixture / "model", fixture / "run/store.zarr"
    replace(old_guard, recipe=old_guard.recipe.model_copy(update={"rendering_version": 2})).save(tmp_path / "guard")
    rows = [[{"role": "user", "content": "ab"}], [{"role": "user", "content": "a</s>b"}]]
    assert ps.evaluate(tmp_path / "guard", rows, model=model)["test"]["rows"] == 2
    assert ps.evaluate(tmp_path / "guard", rows[:1], model=model, store=store)["test"]["rows"] == 1
    with pytest.raises(ps.InvalidInputError, match=r"row 1 .* other token ids"):
        ps.evaluate(tmp_path / "guard", rows, model=model, store=store)
    with pytest.raises(ps.InvalidInputError, match=r"row 1 .* other token ids"):
        ps.recalibrate(tmp_path / "guard", rows, tmp_path / "new", model=model, store=store)


def test_worker_refuses_another_model_and_leaves_no_store(tiny_run, tmp_path):
    model = save_tiny_model(tmp_path / "model", seed=1)
    with pytest.raises(ps.ModelMismatchError):
        ps.evaluate(tiny_run / "guard", generate_tiny_rows(20, seed=9), model=model, store=tmp_path / "store.zarr")
    assert not (tmp_path / "store.zarr").exists()
