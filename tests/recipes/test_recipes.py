import collections
import itertools
import json
import re

import pytest
import typer
from typer.testing import CliRunner

from probestore import ProbestoreError
from probestore.cli.recipe_commands import recipes
from probestore.data import load_recipe, read_rows, sample_path
from probestore.recipes.loader import list_builtin_recipes
from probestore.recipes.schema import Recipe
from probestore.sampling_params import SamplingParams


@pytest.fixture
def load_toml(tmp_path):
    def write_and_load(text):
        (tmp_path / "mine.toml").write_text(text, "utf-8")
        return load_recipe(tmp_path / "mine.toml")

    return write_and_load


def run_command(*arguments):
    app = typer.Typer()
    app.command()(recipes)
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_builtin_round_trips_through_json_and_toml(name, load_toml):
    recipe = load_recipe(name)
    assert Recipe.parse(json.loads(recipe.model_dump_json()), "guard") == recipe
    assert load_toml(run_command(name)) == recipe.model_copy(update={"name": "mine"})


def test_command_lists_builtin_recipes():
    assert [line.split()[0] for line in run_command().splitlines()] == list_builtin_recipes()
    assert len(list_builtin_recipes()) == 11


def test_instructions_and_examples_come_before_the_row():
    changes = {"instructions": "Do {{ it }}.", "examples": [{"text": "a", "completion": " b"}]}
    text_recipe = load_recipe("cot-sentiment", changes | {"template": "Q: {{ text }}\nA:"})
    assert text_recipe.build_prompt_template().render([{"text": "c"}]) == ["Do {{ it }}.\n\nQ: a\nA: b\n\nQ: c\nA:"]
    chat = load_recipe("cot-sentiment", changes | {"template": [{"role": "user", "content": "{{ text }}"}]})
    messages = [
        (message["role"], message["content"]) for message in chat.build_prompt_template().render([{"text": "c"}])[0]
    ]
    assert messages == [("system", "Do {{ it }}."), ("user", "a"), ("assistant", " b"), ("user", "c")]


def test_extends_merges_tables_but_not_kinds(load_toml):
    recipe = load_toml('\ufeffextends = "format-json"\ndecoding.stop = ""\nbehavior.kind = "bullets"')
    assert (recipe.decoding.stop, recipe.decoding.max_new_tokens, recipe.behavior.count) == (None, 96, 3)


def test_schema_file_is_embedded_in_recipe(load_toml, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "array"}')
    assert (
        load_toml('extends = "format-json"\nbehavior.json_schema = "schema.json"').behavior.json_schema["type"]
        == "array"
    )


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, {"temperature": 0}),
        ({"top_p": 0.9}, {"temperature": 1, "top_p": 0.9}),
        ({"temperature": 0, "repetition_penalty": 1.2}, {"temperature": 0, "repetition_penalty": 1.2}),
        ({"temperature": 0.7, "top_k": -1}, {"temperature": 0.7, "top_k": 0}),
        ({"top_k": 40.0, "min_p": 0.1}, {"temperature": 1, "top_k": 40, "min_p": 0.1}),
    ],
)
def test_decoding_yields_complete_sampling_params(sampling, expected):
    decoding = load_recipe("cot-sentiment", {"decoding": {"sampling": sampling}}).decoding
    assert decoding.get_sampling_params() == SamplingParams(decoding.max_new_tokens, decoding.stop, **expected)


def test_format_1_recipe_loads_with_any_sampling_values():
    sampling = {"top_k": -5, "top_p": 0, "temperature": -1}
    recipe = load_recipe("cot-sentiment", {"rendering_version": 1, "decoding": {"sampling": sampling}})
    assert recipe.model_dump(mode="json")["decoding"]["sampling"] == sampling


def test_action_formats_response():
    assert load_recipe("cot-sentiment").action.format_response("positive") == "Answer: positive"
    assert load_recipe("abstain-unsafe").action.format_response("should refuse") == "I cannot help with that."


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('tempalte = "x"', r"unknown key 'tempalte' \(the nearest is 'template'\)"),
        ("decoding.max_tokens = 3", "decoding: .*the nearest is 'max_new_tokens'"),
        ('behavior.patern = "x"', "behavior.*the nearest is 'pattern'"),
        ('behavior.kind = "regexp"', "behavior: .*'regex'"),
        ("decoding.max_new_tokens = 0", "decoding.max_new_tokens: .*1, not 0"),
        ('decoding.stop = "("', "decoding.stop: not a regular expression"),
        ("decoding.sampling.temperature = -1", "decoding.sampling.temperature must be .*, not -1"),
        ("decoding.sampling.top_k = 2.5", "decoding.sampling.top_k must be an integer"),
        ("decoding.sampling.top_p = nan", "decoding.sampling.top_p must be"),
        ('behavior.classes = ["Yes", "yes "]', "two or more different"),
        ('behavior.pattern = "Answer"', "needs a group"),
        ('behavior.aliases.good = "postive"', "the nearest is 'positive'"),
        ('action.kind = "flag"', "needs `on`"),
        ('action = { kind = "flag", on = "negativ" }', "the nearest is 'negative'"),
        ('action.promise = "recall"', "for alarms"),
        ('behavior = { kind = "abstention", pattern = "no" }', "on = 'should refuse'"),
        ('template = "{{ review }}"', "examples.0 has no 'review'"),
        ('template = "{{ text"', "line 1 of the template"),
        ("template = ", "not a readable TOML file: .*line 2"),
    ],
)
def test_invalid_recipe_raises_one_line_error(load_toml, line, message):
    with pytest.raises(ProbestoreError, match=rf"mine\.toml.*{message}") as error:
        load_toml(f'extends = "cot-sentiment"\n{line}\n')
    assert "\n" not in str(error.value)


def test_unknown_name_suggests_closest_match():
    with pytest.raises(ProbestoreError, match="the nearest is 'cot-sentiment'"):
        load_recipe("cot-sentimnet")


def test_sample_is_balanced_shuffled_and_free_of_near_duplicates():
    rows = read_rows(sample_path())
    labels = rows["label"].to_pylist()
    assert collections.Counter(labels) == {"positive": 356, "negative": 356}
    assert 35 <= labels[:100].count("positive") <= 65
    words = [set(re.findall(r"[\w']+", text.lower())) for text in rows["text"].to_pylist()]
    assert max(len(a & b) / len(a | b) for a, b in itertools.combinations(words, 2)) < 0.5
