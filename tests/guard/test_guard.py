import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import probestore as ps
from probestore import ProbestoreError
from probestore.engine.step_loop import StepLoop
from probestore.errors import ModelMismatchError
from probestore.models.source import ModelSource
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer, save_tiny_model
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows

ROWS = generate_tiny_rows(1200)[:160]


@pytest.fixture(scope="module")
def guard(tiny_run):
    return ps.Guard.load(tiny_run / "guard", device="cpu")


@pytest.fixture(scope="module")
def results(guard):
    return guard.generate(ROWS)


@pytest.fixture
def model(tiny_model_directory):
    return AutoModelForCausalLM.from_pretrained(tiny_model_directory)


def encode_rows(guard, rows, side="left"):
    return build_tiny_tokenizer()(guard.prompts(rows), return_tensors="pt", padding=True, padding_side=side)


def get_outcome(result):
    return result.text, result.exited, result.label, result.tokens_generated


def test_exits_generate_nothing_and_deferred_rows_are_the_unguarded_ones(tiny_run, results):
    stored = ps.open(tiny_run / "store.zarr").records.to_pylist()
    assert 10 < sum(result.exited for result in results) < len(ROWS) - 10
    for result, record in zip(results, stored, strict=False):
        if result.exited:
            assert (result.text, result.tokens_generated) == (result.label, 0)
        else:
            assert (result.text, result.tokens_generated) == (record["completion"], len(record["completion_ids"]))


def test_every_interface_makes_the_stored_decision(tiny_run, guard, results):
    stored = guard.decide(ps.open(tiny_run / "store.zarr").last(guard.layer, slice(len(ROWS))))
    single_decisions = [guard.check([row["text"]])[0] for row in ROWS]
    for decisions in (results, guard.check(ROWS), single_decisions):
        assert [result.exited for result in decisions] == [result.exited for result in stored]
        np.testing.assert_allclose(
            [result.score for result in decisions], [result.score for result in stored], atol=0.02
        )
    assert guard.generate([]) == guard.check([]) == []


def test_threads_get_the_results_of_one_call(guard, results):
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(lambda row: guard.generate([row])[0], ROWS[:40])
    assert list(map(get_outcome, actual)) == list(map(get_outcome, results[:40]))


def test_threads_share_the_engines_batches(guard, results, monkeypatch):
    rows = [index for index, result in enumerate(results) if result.tokens_generated == 5][:4]
    barrier, batch_sizes, add, step = threading.Barrier(4, timeout=60), [], StepLoop.add, StepLoop.step

    def record_step(loop):
        requests = step(loop)
        batch_sizes.append(sum(request.output is not None for request in requests))
        return requests

    monkeypatch.setattr(StepLoop, "add", lambda *arguments: (add(*arguments), barrier.wait()))
    monkeypatch.setattr(StepLoop, "step", record_step)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda row: get_outcome(guard.generate([ROWS[row]])[0]), rows))
    assert actual == [get_outcome(results[row]) for row in rows]
    assert [size for size in batch_sizes if size] == [4] * 5


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_states_that_are_not_finite_never_exit(guard, value):
    states = np.zeros((1, 32), np.float32)
    states[0, 0] = value
    assert not guard.decide(states)[0].exited


def test_attach_gives_the_results_of_generate(guard, results, model):
    inputs = encode_rows(guard, ROWS)
    model.generation_config.repetition_penalty = 1.5
    with guard.attach(model) as attached:
        generated_ids = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
        with ThreadPoolExecutor(4) as pool:
            single_results = list(
                pool.map(lambda row: (model.generate(**encode_rows(guard, [row])), attached.results)[1], ROWS[:12])
            )
    assert list(map(get_outcome, attached.results)) == list(map(get_outcome, results))
    assert [get_outcome(result) for (result,) in single_results] == list(map(get_outcome, results[:12]))
    assert all((tokens == 1).all() for tokens, result in zip(generated_ids, results, strict=True) if result.exited)
    assert "generate" not in vars(model) and not any(block._forward_hooks for block in model.model.layers)


def test_a_lone_exit_inside_generate_stops_at_the_probes_layer(guard, results, model):
    row = next(row for row, result in zip(ROWS, results, strict=True) if result.exited)
    inputs, calls = encode_rows(guard, [row]), []
    with guard.attach(model) as attached:
        model.model.norm.register_forward_hook(lambda *_: calls.append(1))
        output = model.generate(**inputs)
    assert attached.results[0].exited and not calls and output.tolist() == [[*inputs["input_ids"][0].tolist(), 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"do_sample": True}, "do_sample=False, not True"),
        ({"max_new_tokens": 9}, "max_new_tokens=5, not 9"),
        ({"repetition_penalty": 1.2}, "repetition_penalty"),
        ({"num_beams": 2}, "num_beams"),
        ({"logits_processor": [lambda _, scores: scores]}, "logits_processor"),
        ({"input_ids": torch.full((1, 30), 7), "attention_mask": None}, "template"),
    ],
)
def test_generate_refuses_other_settings(guard, model, change, message):
    with guard.attach(model), pytest.raises(ProbestoreError, match=message):
        model.generate(**{**encode_rows(guard, ROWS[:1]), **change})


def test_generate_refuses_padding_on_the_right(guard, model):
    with guard.attach(model), pytest.raises(ProbestoreError, match="on the left"):
        model.generate(**encode_rows(guard, ROWS, side="right"))


def test_sampled_completions_certify_that_sampling(tiny_model_directory, tmp_path, model):
    rows = [row | {"log": "yes" if row["text"].endswith("x") else "é"} for row in generate_tiny_rows(400)]
    decoding = {"max_new_tokens": 3, "completion_column": "log", "sampling": {"temperature": 0.7}}
    assert (
        ps.run(build_tiny_recipe(decoding=decoding), rows, tiny_model_directory, tmp_path)["test"]["cost_reduction"]
        is None
    )
    guard = ps.Guard.load(tmp_path / "guard")
    assert any(decision.exited for decision in guard.check(rows[:20]))
    assert len(guard.generate(rows[:4])) == 4
    with guard.attach(model) as attached:
        model.generate(**encode_rows(guard, rows[:4]), do_sample=True, temperature=0.7)
        assert len(attached.results) == 4
        with pytest.raises(ProbestoreError, match=r"temperature=0\.7, not 1\.1"):
            model.generate(**encode_rows(guard, rows[:4]), temperature=1.1)


def test_a_model_mismatch_names_the_difference(tiny_run, tiny_model_directory, tmp_path):
    def load_guard(*model):
        return ps.Guard.load(tiny_run / "guard", *model, device="cpu")

    perturbed_model, other_template = build_tiny_model(), build_tiny_tokenizer()
    perturbed_model.lm_head.weight.data[0, 0] += 1e-4
    other_template.chat_template = "{{ messages[0].content }}"
    for model, message in [
        ((perturbed_model, build_tiny_tokenizer()), "its weights"),
        ((build_tiny_model(), other_template), "tokenizer or chat template"),
        ((build_tiny_model().bfloat16(), build_tiny_tokenizer()), "bfloat16, but float32"),
        ((save_tiny_model(tmp_path / "eps", rms_norm_eps=0.1),), "canary prompts"),
        ((save_tiny_model(tmp_path / "eos", eos_token_id=5),), "end tokens"),
    ]:
        with pytest.raises(ProbestoreError, match=message):
            load_guard(*model)
    assert load_guard(shutil.copytree(tiny_model_directory, tmp_path / "moved")).check(ROWS[:1])
    assert load_guard(build_tiny_model(), AutoTokenizer.from_pretrained(tiny_model_directory)).check(ROWS[:1])


def test_split_special_tokens_is_checked_where_it_was_recorded(guard, tiny_model_directory):
    tokenizer, fingerprint = (
        AutoTokenizer.from_pretrained(tiny_model_directory, split_special_tokens=True),
        guard.saved.model,
    )
    with pytest.raises(ModelMismatchError, match=r"split_special_tokens \(True, not False\)"):
        ps.Guard(guard.saved, tokenizer=tokenizer).check(ROWS[:1])
    unrecorded = replace(guard.saved, model=replace(fingerprint, split_special_tokens=None))
    assert ps.Guard(unrecorded, tokenizer=tokenizer).check(ROWS[:1])
    sources = ModelSource(tiny_model_directory), ModelSource(tiny_model_directory, tokenizer)
    assert [fingerprint.is_reusable_for(source, "float32", fingerprint.prefix) for source in sources] == [True, False]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda guard: guard["recipe"].update(template="Other {{ text }}"), "its template"),
        (lambda guard: guard["recipe"]["decoding"].update(max_new_tokens=6), "its decoding"),
        (lambda guard: guard["certificate"].update(threshold=0.0), "its certificate"),
        (lambda guard: guard["looks"][0].update(layer="embed"), "its probe"),
        (lambda guard: guard.update(version=3), "upgrade probestore"),
        (lambda guard: guard.pop("model"), "damaged"),
    ],
)
def test_an_edited_guard_is_refused(tiny_run, tmp_path, edit, message):
    path = shutil.copytree(tiny_run / "guard", tmp_path / "guard") / "guard.json"
    metadata = json.loads(path.read_text())
    edit(metadata)
    path.write_text(json.dumps(metadata))
    with pytest.raises(ProbestoreError, match=message):
        ps.Guard.load(path.parent)


@pytest.mark.slow
def test_a_guard_works_without_ray_and_zarr(tiny_run):
    script = (
        "import sys; sys.modules.update(ray=None, zarr=None, numcodecs=None); import probestore as ps;"
        "print(len(ps.Guard.load(sys.argv[1]).generate(['abx', 'cdy'])))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_run / "guard"], text=True) == "2\n"
