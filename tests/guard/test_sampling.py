"""Guards whose recipe samples. They reuse one probe, since only the deferred completions matter here."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chi2_contingency
from transformers import AutoModelForCausalLM

import probestore as ps
from probestore.errors import InvalidInputError
from probestore.guard import GuardArtifact, decision_tracker
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows, write_rows
from tests.guard.test_guard import encode_rows, get_outcome

ROWS = generate_tiny_rows(40, seed=2)


@pytest.fixture(scope="module")
def build_guard(tiny_run):
    """By default the threshold defers every row."""
    artifact, engine = GuardArtifact.load(tiny_run / "guard"), ps.Guard.load(tiny_run / "guard", device="cpu").engine

    def build(threshold=1e9, max_new_tokens=5, **sampling):
        recipe = build_tiny_recipe(decoding={"max_new_tokens": max_new_tokens, "sampling": sampling})
        certificate = replace(artifact.certificate, threshold=threshold or artifact.certificate.threshold)
        return ps.Guard(replace(artifact, recipe=recipe, certificate=certificate), engine)

    return build


@pytest.fixture
def model(tiny_model_directory):
    return AutoModelForCausalLM.from_pretrained(tiny_model_directory)


def generate_texts(guard, rows, **options):
    return [result.text for result in guard.generate(rows, **options)]


def test_a_deferred_row_gets_the_engines_sample_for_its_seed_and_index(build_guard):
    guard = build_guard(threshold=None, temperature=0.9, top_p=0.95)
    guard._block_size = 16
    completions = guard.engine.complete(
        guard.token_ids(ROWS), guard.saved.recipe.decoding.get_sampling_params(), seed=7
    )
    deferred = {row: result.text for row, result in enumerate(guard.stream(ROWS, seed=7)) if not result.exited}
    assert max(deferred) > 16 and len(deferred) < len(ROWS)
    assert deferred == {row: completions[row].text for row in deferred}


def test_only_a_seed_makes_samples_repeatable(build_guard):
    guard, rows = build_guard(temperature=1.0), ROWS[:1] * 8
    seeded = generate_texts(guard, rows, seed=0)
    assert len(set(seeded)) > 1 and seeded == generate_texts(guard, rows, seed=0) != generate_texts(guard, rows, seed=1)
    assert generate_texts(guard, rows) != generate_texts(guard, rows)
    with pytest.raises(InvalidInputError, match=r"seed must be an integer or None, not 0\.5"):
        guard.generate(rows, seed=0.5)


def test_the_command_takes_a_seed(build_guard, cli, tmp_path):
    (guard := build_guard(temperature=1.0)).saved.save(tmp_path / "guard")
    code, output, _ = cli("generate", tmp_path / "guard", write_rows(tmp_path / "rows.jsonl", ROWS[:6]), "--seed", 3)
    assert code == 0
    assert [json.loads(line)["text"] for line in output.splitlines()] == generate_texts(guard, ROWS[:6], seed=3)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 0, "top_k": 5, "repetition_penalty": 3},
        {"temperature": 0, "repetition_penalty": 0.05},  # favours the end token if padding is counted as seen
        {"temperature": 2, "top_k": 1},
        {"top_p": 1e-6, "top_k": -1},
        {"min_p": 1, "repetition_penalty": 1.5},
    ],
)
def test_attach_equals_the_engine_where_the_settings_leave_one_token(build_guard, model, monkeypatch, sampling):
    guard, mean_logprobs = build_guard(**sampling), []
    monkeypatch.setattr(decision_tracker, "label_completion", lambda *arguments: mean_logprobs.append(arguments[3]))
    expected = guard.generate(ROWS)
    with guard.attach(model) as attached:
        model.generate(**encode_rows(guard, ROWS))
    assert list(map(get_outcome, attached.results)) == list(map(get_outcome, expected))
    assert mean_logprobs[len(ROWS) :] == pytest.approx(mean_logprobs[: len(ROWS)], abs=1e-3)


def test_attach_samples_the_engines_distribution_whatever_the_checkpoint_sets(build_guard, model):
    guard, rows = build_guard(max_new_tokens=1, temperature=0.3, top_k=4), ROWS[:1] * 400
    model.generation_config.update(do_sample=True, temperature=5.0, top_k=2, top_p=0.1, min_p=0.9)
    torch.manual_seed(0)
    with guard.attach(model) as attached:
        model.generate(**encode_rows(guard, rows))
    expected, actual = Counter(generate_texts(guard, rows, seed=0)), Counter(result.text for result in attached.results)
    assert len(expected) > 1 and actual.keys() == expected.keys()
    assert chi2_contingency([[expected[text], actual[text]] for text in expected]).pvalue > 0.001


@pytest.mark.slow
def test_a_run_calibrates_on_the_samples_that_its_guard_serves(tiny_model_directory, tmp_path):
    recipe = build_tiny_recipe(decoding={"max_new_tokens": 5, "sampling": {"temperature": 0.8, "top_k": 20}})
    rows = generate_tiny_rows(200)
    ps.run(
        recipe, rows, tiny_model_directory, tmp_path, target=0.99, workers=1, device="cpu", layers="2", tokens="last"
    )
    guard, stored = ps.Guard.load(tmp_path / "guard", device="cpu"), ps.open(tmp_path / "store.zarr").records
    assert (
        generate_texts(guard, rows, seed=0) == stored["completion"].to_pylist() != generate_texts(guard, rows, seed=1)
    )
