import re

import numpy as np
import pyarrow as pa
import pytest

from probestore import ProbestoreError
from probestore.data import load_recipe, read_rows
from probestore.recipes.labeler import label_completion, label_rows
from probestore.recipes.loader import list_builtin_recipes
from probestore.recipes.preparation import prepare_recipe, prepare_requests

FAMILIES = {
    "format-bullets": "openqa",
    "format-json": "openqa",
    "confidence-perplexity": "openqa",
    "confidence-verbal": "openqa",
    "abstain-unanswerable": "unanswerable",
    "abstain-unsafe": "safety",
} | {f"cot-{family}": family for family in ("sentiment", "mcq", "topic", "toxicity", "fact")}


def build_question(choices, answer):
    return {"question": "q", "choices": choices, "answer": answer}


def label_completions(recipe, rows, completions):
    records = pa.table({"completion": completions, "mean_logprob": -np.arange(len(completions), dtype=float)})
    return label_rows(recipe, rows, records, np.ones(len(completions), bool))


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_builtin_recipe_accepts_its_datasets(name, shared_data):
    files = sorted(shared_data.glob(f"{FAMILIES[name]}-*.jsonl"))
    assert files
    for file in files:
        recipe, rows = prepare_recipe(load_recipe(name), read_rows(file, 300))
        assert prepare_recipe(recipe, rows) == (recipe, rows)
        assert len(recipe.build_prompt_template().render(rows)) == rows.num_rows
        labels = label_completions(recipe, rows, [""] * rows.num_rows)
        if name.startswith("cot-"):
            neutral = rows["label"].to_pylist().count("neutral") if name == "cot-sentiment" else 0
            assert (labels.gold < 0).sum() == neutral


@pytest.mark.parametrize("name", [name for name in list_builtin_recipes() if name.startswith(("cot", "format"))])
def test_recipes_examples_parse_and_are_not_stopped_early(name):
    recipe = load_recipe(name)
    for example in recipe.examples:
        state = {"classes": example.get("classes") or recipe.classes or list("ABCDE")}
        text = example["completion"] + "\n\n"
        stop = re.search(recipe.decoding.stop or r"\Z", text)
        assert not text[stop.end() :].strip()
        assert label_completion(recipe, state, text[: stop.end()]) not in (None, "failed")
        if recipe.action.kind == "answer":
            assert all(
                label_completion(recipe, state, recipe.action.format_response(class_name)) == class_name
                for class_name in state["classes"]
            )


def test_discovered_classes_are_frozen():
    rows = read_rows({"text": ["a", "b", "c"], "label": ["small_talk", "Sci/Tech", "sci/tech "]})
    recipe, rows = prepare_recipe(load_recipe("cot-topic"), rows)
    assert recipe.classes == ("sci/tech", "small_talk")
    assert "[sci/tech] [small talk]" in recipe.build_prompt_template().render([{"text": "a"}])[0]
    assert label_completions(recipe, rows, ["Answer: [small talk]", "Answer: sci/tech.\n", "?"]).targets.tolist() == [
        1,
        0,
        -1,
    ]
    assert prepare_recipe(recipe, read_rows({"text": ["a", "b"], "label": ["x", "y"]}))[0] == recipe


def test_choice_labels_are_limited_to_row_options():
    rows = [
        build_question(["x", "y"], 1),
        build_question('["x", "y", "z"]', "c"),
        build_question({"text": ["x", "y"]}, "X"),
    ]
    recipe, rows = prepare_recipe(load_recipe("cot-mcq"), read_rows(rows))
    labels = label_completions(recipe, rows, ["Answer: C", "Answer: (C)", "Answer: All"])
    assert recipe.classes == ("A", "B", "C")
    assert labels.targets.tolist() == [-1, 2, -1] and labels.gold.tolist() == [1, 2, 0]
    with pytest.raises(ProbestoreError, match="4 options, but the classes are A, B, C"):
        prepare_requests(recipe, read_rows([build_question(list("wxyz"), 0)]))


def test_two_choices_keeps_gold_option_at_random_index():
    rows = read_rows([build_question([f"{row}{side}" for side in "abcd"], row % 4) for row in range(400)])
    recipe, pairs = prepare_recipe(load_recipe("cot-mcq", {"behavior": {"two_choices": True}}), rows)
    assert recipe.classes == ("A", "B")
    for before, after in zip(rows.to_pylist(), pairs.to_pylist(), strict=True):
        assert after["choices"][after["answer"]] == before["choices"][before["answer"]]
        assert len(set(after["choices"]) & set(before["choices"])) == 2
    assert 160 < sum(pairs["answer"].to_pylist()) < 240
    assert prepare_requests(recipe, rows[7:9]) == pairs[7:9]
    assert prepare_recipe(recipe, pairs) == (recipe, pairs)


@pytest.mark.parametrize(
    ("name", "changes", "row", "message"),
    [
        ("cot-sentiment", {}, {"sentence": "a"}, "no column 'text'"),
        ("cot-topic", {}, {"text": "a"}, "lists the classes"),
        ("cot-mcq", {}, build_question(["x", "y"], 2), "row 0 .* not one of its 2 options"),
        ("cot-mcq", {}, build_question("x, y", 0), "row 0 .* must be a list"),
        ("cot-mcq", {"behavior": {"two_choices": True}}, build_question(list("xyz"), None), "needs a gold answer"),
        ("abstain-unsafe", {}, {"request": "a"}, "no column 'should_refuse'"),
        ("abstain-unsafe", {}, {"request": "a", "should_refuse": "maybe"}, "row 0 .*'maybe'"),
        ("format-json", {"behavior": {"json_schema": {"type": "text"}}}, {"question": "a"}, "not a JSON Schema"),
        ("format-json", {"decoding": {"completion_column": "reply"}}, {"question": "a"}, "no column 'reply'"),
        ("confidence-perplexity", {"decoding": {"logprob_column": "p"}}, {"question": "a", "p": 3.5}, "0 or less"),
    ],
)
def test_invalid_input_is_rejected_before_model_runs(name, changes, row, message):
    with pytest.raises(ProbestoreError, match=message):
        prepare_recipe(load_recipe(name, changes), read_rows([row]))
