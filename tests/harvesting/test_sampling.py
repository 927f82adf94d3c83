import shutil

import pytest

import probestore as ps
from probestore.engine import SamplingParams
from testing.store_helpers import generate_reviews, read_shards, snapshot_directory
from testing.tiny_runs import write_rows

OPTIONS = {"max_new_tokens": 8, "layers": 0, "tokens": "last"}


def read_completion_ids(store):
    return [tuple(ids) for ids in store.records["completion_ids"].to_pylist()]


@pytest.mark.parametrize(
    ("keywords", "temperature"),
    [
        ({}, 0),
        ({"temperature": 0.7}, 0.7),
        ({"top_k": 5}, 1),
        ({"top_p": 0.5}, 1),
        ({"min_p": 0.2}, 1),
        ({"repetition_penalty": 3}, 1),
        ({"temperature": 0, "repetition_penalty": 3}, 0),
    ],
)
def test_completions_equal_the_engines(tiny_engine, tmp_path, keywords, temperature):
    prompts = generate_reviews(12)
    store = ps.harvest(prompts, tiny_engine, tmp_path, sampling_seed=3, **OPTIONS, **keywords)
    params = SamplingParams(8, **keywords | {"temperature": temperature})
    expected = tiny_engine.complete(tiny_engine.prompt_tokenizer.encode(prompts), params, seed=3)
    assert read_completion_ids(store) == [tuple(expected[row].ids) for row in range(12)]


def test_samples_depend_on_the_seed_and_the_index_in_the_store(tiny_engine, tmp_path, small_parts):
    options, prompts = OPTIONS | {"temperature": 1.5}, ["Same prompt"] * 60
    store = ps.harvest(prompts, tiny_engine, tmp_path / "whole", **options)
    expected = read_completion_ids(store)
    assert len(set(expected)) == 60 and store.get_summary()["parts"] > 1

    ps.harvest(prompts, tiny_engine, tmp_path / "grown", limit=25, **options)
    assert read_completion_ids(ps.harvest(prompts, tiny_engine, tmp_path / "grown", **options)) == expected
    ps.harvest(generate_reviews(25), tiny_engine, tmp_path / "appended", **options)
    appended = ps.harvest(prompts[25:], tiny_engine, tmp_path / "appended", append=True, **options)
    assert read_completion_ids(appended)[25:] == expected[25:]

    shards = read_shards(store)
    shutil.rmtree(tmp_path / "whole/part-000001")
    assert read_shards(ps.harvest(prompts, tiny_engine, tmp_path / "whole", **options)) == shards
    other_seed = ps.harvest(prompts, tiny_engine, tmp_path / "seed", sampling_seed=1, **options)
    assert not set(read_completion_ids(other_seed)) & set(expected)


@pytest.mark.parametrize("changes", [{"temperature": 0.6}, {"temperature": None}, {"top_k": 4}, {"sampling_seed": 1}])
def test_changed_sampling_is_refused(tiny_engine, tmp_path, changes):
    options = OPTIONS | {"temperature": 0.7}
    ps.harvest(generate_reviews(2), tiny_engine, tmp_path, **options)
    expected = snapshot_directory(tmp_path)
    with pytest.raises(ps.InvalidInputError, match=r"what differs: (sampling|temperature|top_k|seed)"):
        ps.harvest(generate_reviews(3), tiny_engine, tmp_path, **options | changes)
    assert snapshot_directory(tmp_path) == expected


def test_settings_without_effect_leave_a_greedy_store_resumable(tiny_engine, tmp_path):
    ps.harvest(generate_reviews(2), tiny_engine, tmp_path, **OPTIONS)
    store = ps.harvest(generate_reviews(3), tiny_engine, tmp_path, temperature=0, top_k=4, sampling_seed=9, **OPTIONS)
    assert len(store) == 3 and store.settings.sampling is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"top_p": 0.9}, "top_p=0.9 applies to generated tokens, but max_new_tokens is 0"),
        ({"max_new_tokens": 2, "temperature": -1}, "temperature must be"),
        ({"max_new_tokens": 2, "top_k": 1.5}, "top_k must be"),
        ({"max_new_tokens": 2, "sampling_seed": "a"}, "sampling_seed must be an integer, not 'a'"),
    ],
)
def test_invalid_sampling_writes_nothing(tiny_engine, tmp_path, keywords, message):
    with pytest.raises(ps.InvalidInputError, match=message):
        ps.harvest(["A prompt"], tiny_engine, tmp_path / "store", **keywords)
    assert not any(tmp_path.iterdir())


def test_command_samples_as_the_function_does(cli, tiny_model_directory, tiny_engine, tmp_path):
    keywords = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
    keywords |= OPTIONS | {"sampling_seed": 5}
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "Same prompt"}] * 6)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
    exit_code, stdout, _ = cli(
        "harvest", data, "--model", tiny_model_directory, "--out", tmp_path / "command", *options
    )
    assert exit_code == 0 and "temperature=0.8" in stdout and "seed=5" in stdout
    expected = ps.harvest(data, tiny_engine, tmp_path / "function", **keywords)
    assert read_completion_ids(ps.open(tmp_path / "command")) == read_completion_ids(expected)
