from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig, TextIteratorStreamer

import probestore as ps
from probestore import ProbestoreError
from probestore.data import load_recipe
from probestore.guard.generate_arguments import depends_on_decoding
from probestore.guard.streamer import ExitStreamer
from testing.tiny_models import build_tiny_tokenizer
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows

REFUSED, BENIGN = "abcdex", "abcdey"


class RecordingStreamer:
    def __init__(self):
        self.steps, self.end_count = [], 0

    def put(self, token_ids):
        assert not self.end_count
        self.steps.append(token_ids)

    def end(self):
        self.end_count += 1


@pytest.fixture(scope="module")
def alarm(alarm_directory):
    return ps.Guard.load(alarm_directory, device="cpu")


@pytest.fixture
def model(tiny_model_directory):
    return AutoModelForCausalLM.from_pretrained(tiny_model_directory)


def encode_rows(guard, rows):
    input_ids = [ids.tolist() for ids in guard.token_ids(rows)]
    return build_tiny_tokenizer().pad({"input_ids": input_ids}, return_tensors="pt", padding_side="left")


def test_an_alarm_gives_its_class_only_to_the_requests_that_it_stops(alarm):
    texts = [row["text"] for row in generate_tiny_rows(90, seed=3)]
    decisions = alarm.check(texts)
    assert {decision.label for decision in decisions if decision.exited} == {"x"}
    assert {decision.label for decision in decisions if not decision.exited} == {"y", "z"}
    assert sum(decision.label == text[-1] for decision, text in zip(decisions, texts, strict=True)) > 75
    decisions = alarm.decide(torch.randn(50, 32, generator=torch.Generator().manual_seed(0)))
    assert all(decision.exited == (decision.label == "x") for decision in decisions)


@pytest.mark.parametrize("return_dict", [False, True])
def test_a_refusal_reaches_a_text_streamer(alarm, model, return_dict):
    streamer = TextIteratorStreamer(build_tiny_tokenizer(), skip_prompt=True, skip_special_tokens=True, timeout=5)
    with alarm.attach(model):
        model.generate(**encode_rows(alarm, [REFUSED]), streamer=streamer, return_dict_in_generate=return_dict)
    assert "".join(streamer) == "Not this one."


def test_each_row_of_a_batch_streams_its_own_text(tiny_run, alarm, model):
    early_exit = ps.Guard.load(tiny_run / "guard", lazy=True)
    for guard, rows in ((alarm, [BENIGN, REFUSED]), (early_exit, generate_tiny_rows(20))):
        streamer = RecordingStreamer()
        with guard.attach(model) as attached:
            model.generate(**encode_rows(guard, rows), streamer=streamer)
        streamed = build_tiny_tokenizer().batch_decode(torch.stack(streamer.steps[1:], 1), skip_special_tokens=True)
        assert streamed == [result.text.replace("<s>", "") for result in attached.results]
        assert {result.exited for result in attached.results} == {True, False} and streamer.end_count == 1


def test_a_later_exit_streams_its_text_after_the_tokens_generated_before_it():
    recorder = RecordingStreamer()
    streamer = ExitStreamer(recorder, row_count=2, pad_token_id=0)
    streamer.add_exit(row=1, step=2, token_ids=[7, 8, 1])
    for token_ids in ([[9], [9]], [2, 3], [4, 5], [6, 1]):
        streamer.put(torch.tensor(token_ids))
    streamer.flush()
    assert torch.stack(recorder.steps[1:], 1).tolist() == [[2, 4, 6, 0, 0], [3, 5, 7, 8, 1]]


def test_a_streamer_is_ended_after_an_error(alarm, model):
    streamer = RecordingStreamer()
    with alarm.attach(model), pytest.raises(ProbestoreError, match="num_beams"):
        model.generate(**encode_rows(alarm, [BENIGN]), streamer=streamer, num_beams=2)
    assert streamer.end_count == 1


@pytest.mark.parametrize("truncate", [False, True])
def test_a_doubled_or_missing_bos_is_refused(alarm, model, truncate):
    guard = ps.Guard(replace(alarm.saved, truncate=truncate))
    with guard.attach(model) as attached:
        with pytest.raises(ProbestoreError, match="row 0 begins with 2 BOS"):
            model.generate(**build_tiny_tokenizer()(guard.prompts([BENIGN]), return_tensors="pt"))
        with pytest.raises(ProbestoreError, match="row 0 begins with 0 BOS"):
            model.generate(encode_rows(guard, [BENIGN])["input_ids"][:, 1:])
        model.generate(**encode_rows(guard, [BENIGN]))
    assert attached.results[0].score == pytest.approx(alarm.check([BENIGN])[0].score, abs=0.05)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("assistant_early_exit", 1),
        ("prompt_lookup_num_tokens", 3),
        ("use_mtp", True),
        ("cache_implementation", "quantized"),
        ("cache_implementation", "paged"),
        ("cache_config", {"nbits": 4}),
    ],
)
def test_assisted_decoding_and_lossy_caches_are_refused_wherever_they_are_set(alarm, model, name, value):
    inputs = encode_rows(alarm, [BENIGN])
    with alarm.attach(model):
        for options in ({name: value}, {"generation_config": GenerationConfig(**{name: value})}):
            with pytest.raises(ProbestoreError, match=name):
                model.generate(**inputs, **options)
        setattr(model.generation_config, name, value)
        with pytest.raises(ProbestoreError, match=name):
            model.generate(**inputs)


def test_only_an_empty_lossless_cache_is_accepted(alarm, model):
    class EvictingCache(DynamicCache):
        pass

    inputs, cache = encode_rows(alarm, [BENIGN]), DynamicCache()
    with alarm.attach(model):
        expected = model.generate(**inputs)
        assert torch.equal(model.generate(**inputs, cache=cache), expected)
        assert torch.equal(model.generate(**inputs, cache_implementation="static"), expected)
        for options in ({"cache": cache}, {"past_key_values": EvictingCache()}, {"assistant_model": model}):
            with pytest.raises(ProbestoreError, match=next(iter(options))):
                model.generate(**inputs, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 12, "min_new_tokens": 12},
        {"max_length": 60, "repetition_penalty": 1.3},
        {"generation_config": GenerationConfig(max_new_tokens=2)},
        {"max_new_tokens": 9, "do_sample": True, "temperature": 0.7},
        {"max_new_tokens": 9, "logits_processor": [lambda _, scores: -scores]},
    ],
)
def test_other_decoding_is_accepted_where_the_label_cannot_depend_on_it(alarm, model, options):
    inputs = encode_rows(alarm, [BENIGN, REFUSED])
    torch.manual_seed(0)
    expected = model.generate(**inputs, **options)
    with alarm.attach(model) as attached:
        torch.manual_seed(0)
        actual = model.generate(**inputs, **options)
    prompt_length = inputs["input_ids"].shape[1]
    assert torch.equal(actual[0], expected[0]) and (actual[1, prompt_length:] == 1).all()
    assert [result.tokens_generated for result in attached.results] == [actual.shape[1] - prompt_length, 0]


def test_which_certificates_depend_on_decoding(alarm):
    column = {"kind": "column", "column": "judged"}
    for recipe, expected in [
        (build_tiny_recipe(), True),
        (build_tiny_recipe(behavior=column), False),
        (build_tiny_recipe(behavior=column, decoding={"sampling": {"temperature": 0.7}}), True),
        (load_recipe("abstain-unsafe", {"action": {"promise": "precision"}}), False),
        (load_recipe("abstain-unsafe", {"action": {"promise": "recall"}}), True),
    ]:
        assert depends_on_decoding(replace(alarm.saved, recipe=recipe)) == expected
