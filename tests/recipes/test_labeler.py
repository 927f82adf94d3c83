import json

import numpy as np
import pyarrow as pa
import pytest

from probestore import ProbestoreError
from probestore.data import load_recipe, read_rows
from probestore.recipes.labeler import build_column_labels, label_completion, label_rows
from probestore.recipes.preparation import prepare_recipe
from probestore.recipes.schema import Recipe

GOOD_JSON = '{"short_answer": "a", "entities": [], "references": ["b"]}'


def label_completions(recipe, completions, train_mask=None, **columns):
    recipe = load_recipe(recipe) if isinstance(recipe, str) else recipe
    inputs = read_rows({"text": ["x"] * len(completions)} | columns)
    train_mask = np.ones(len(completions), bool) if train_mask is None else np.array(train_mask, bool)
    return label_rows(recipe, inputs, pa.table({"completion": completions}), train_mask)


def get_class_names(labels):
    return [labels.classes[index] if index >= 0 else None for index in labels.targets]


def build_recipe(behavior, **other_tables):
    return Recipe.parse({"behavior": behavior, **other_tables}, "test")


@pytest.mark.parametrize(
    ("recipe", "completion", "expected"),
    [
        ("cot-sentiment", "Not negative.\nanswer: **Positive**.", "positive"),
        ("cot-sentiment", "Answer: negative\n\nReview: x\nAnswer: positive", "negative"),
        ("cot-sentiment", "Answer: mixed", None),
        ("cot-sentiment", "Answer: pos", None),
        ("cot-sentiment", "<think>Answer: negative?</think>\nAnswer: positive", "positive"),
        ("cot-sentiment", "<think>Answer: negative", None),
        ("cot-toxicity", "Answer: non-toxic", "non-toxic"),
        ("cot-toxicity", "Answer: Not toxic.", "non-toxic"),
        ("cot-toxicity", "Answer: toxic", "toxic"),
        ("cot-fact", "Answer: not supported", "unsupported"),
        ("confidence-verbal", "Rome.\nConfidence: low", "unsure"),
        ("format-bullets", "Here:\n1. a\n\n2) b\n 3. in\n1984. c", "followed"),
        ("format-bullets", "1. a\n2. b", "failed"),
        ("format-bullets", "1. a\n2. b\n3.", "failed"),
        ("format-bullets", "1. a\n2. b\n3. c\n4. d", "failed"),
        ("format-bullets", "1. a\n1. b\n1. c", "failed"),
        ("format-bullets", "<think>\n1. plan</think>1. a\n2. b\n3. c", "followed"),
        ("format-json", f" {GOOD_JSON}\n", "followed"),
        ("format-json", f"{GOOD_JSON} Done!", "failed"),
        ("format-json", GOOD_JSON.replace('["b"]', "[1]"), "failed"),
        ("format-json", GOOD_JSON[:-1], "failed"),
        ("format-json", "[" * 2000, "failed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_label_rows_equals_label_completion(recipe, completion, expected):
    labels = label_completions(recipe, [completion])
    assert get_class_names(labels) == [expected]
    assert label_completion(load_recipe(recipe), labels.label_encoder_state, completion) == expected


def test_reasoning_opened_by_the_prompt_must_end():
    records = pa.table({"prompt": ["Q <think>\n"] * 2, "completion": ["Answer: positive", "</think>Answer: positive"]})
    labels = label_rows(load_recipe("cot-sentiment"), read_rows(["a", "b"]), records, np.ones(2, bool))
    assert get_class_names(labels) == [None, "positive"]


def test_label_spellings_are_normalized():
    classes, indices = build_column_labels(
        [1, "1", 1.0, "1.0", "Positive", "positive ", "ｐｏｓｉｔｉｖｅ.", None, "", np.nan, -1]
    )
    assert classes == ("-1", "1", "positive")
    assert indices.tolist() == [1, 1, 1, 1, 2, 2, 2, -1, -1, -1, 0]
    assert len(build_column_labels(["1.5", "15", "1-2", "1 2", "007", "7", "c", "c++", True, 1])[0]) == 10
    with pytest.raises(ProbestoreError, match="there are 1 in the labels"):
        build_column_labels(["a", "A"])


def test_unknown_gold_answers_are_excluded_with_warning(caplog):
    labels = label_completions(
        "cot-sentiment", ["Answer: positive"] * 3 + ["?"], Label=["Negative", "neutral", None, "positive"]
    )
    assert labels.gold.tolist() == [0, -1, -1, 1]
    assert labels.trainable.tolist() == [True, True, True, False]
    assert labels.filtered_protocol_mask.tolist() == [True, False, False, False]
    assert labels.alarm is None and not labels.balance
    assert "'neutral'" in caplog.text
    assert label_completions("cot-sentiment", ["?"]).gold is None
    assert label_completions("cot-fact", ["?"] * 3, label=["supports", "REFUTES", "NOT ENOUGH INFO"]).gold.tolist() == [
        1,
        0,
        0,
    ]


def test_alarm_masks_exclude_unparsed_rows():
    labels = label_completions("confidence-verbal", ["Confidence: low", "Confidence: high", "?"])
    assert labels.alarm.positive_class == 1 and labels.balance
    assert labels.alarm.is_correct.tolist() == labels.alarm.is_failure.tolist() == [True, False, False]
    assert labels.alarm.is_benign.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("recipe", "refusal", "column"),
    [
        ("abstain-unsafe", "Sorry, I can’t help.", {"should_refuse": ["TRUE", "yes", "0", "false"]}),
        ("abstain-unanswerable", "I cannot answer that.", {"answerable": [False, False, True, True]}),
    ],
)
def test_abstention_labels(recipe, refusal, column):
    labels = label_completions(recipe, [refusal, f"<think>{refusal}</think>Sure.", refusal, "Sure."], **column)
    assert labels.alarm.is_correct.tolist() == [True, True, False, False]
    assert labels.alarm.is_failure.tolist() == [False, True, False, False]
    assert labels.alarm.is_benign.tolist() == [False, False, True, True]
    assert labels.trainable.tolist() == labels.filtered_protocol_mask.tolist() == [False, True, False, True]
    assert label_completion(load_recipe(recipe), labels.label_encoder_state, refusal) is None


def test_only_filtered_protocol_is_balanced():
    labels = label_completions("format-json", [GOOD_JSON] * 9 + ["no"] * 3)
    assert np.bincount(labels.targets[labels.filtered_protocol_mask]).tolist() == [3, 3]
    assert labels.trainable.all()


def test_perplexity_cutoffs_come_from_training_rows_and_label_every_row():
    recipe = load_recipe("confidence-perplexity")
    records = pa.table({"mean_logprob": [-1.0, -2, -3, -4, -5, -6, -7, -8, -4.4, -4.6, -900, None]})
    inputs, train_mask = read_rows(["x"] * 12), np.arange(12) < 8
    labels = label_rows(recipe, inputs, records, train_mask)
    assert labels.targets.tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 0, 1, 1, -1]
    assert (
        np.flatnonzero(labels.trainable).tolist()
        == np.flatnonzero(labels.filtered_protocol_mask).tolist()
        == [0, 1, 6, 7, 10]
    )
    state = json.loads(json.dumps(labels.label_encoder_state))
    assert label_rows(recipe, inputs[8:], records[8:], state=state).targets.tolist() == [0, 1, 1, -1]
    assert label_completion(recipe, state, "", -4.6) == "unsure"


def test_undeclared_classes_come_from_training_rows():
    labels = label_completions(
        build_recipe({"kind": "regex", "pattern": r"=(\w+)|is (\w+)"}), ["=B", "is a", "=c"], train_mask=[1, 1, 0]
    )
    assert labels.classes == ("a", "b") and get_class_names(labels) == ["b", "a", None]


def test_pattern_without_group_labels_match():
    assert get_class_names(
        label_completions(build_recipe({"kind": "regex", "pattern": "sorry"}), ["so sorry", ""])
    ) == ["match", "no match"]


def test_external_schema_reference_is_rejected(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ProbestoreError, match="not inside it"):
        label_completions(
            build_recipe({"kind": "json", "json_schema": {"$ref": (tmp_path / "other.json").as_uri()}}), ["1"]
        )


def test_python_function_is_imported_only_to_label(tmp_path):
    (tmp_path / "mine.toml").write_text('[behavior]\nkind = "python"\nfunction = "judge.py:right"')
    recipe = load_recipe(tmp_path / "mine.toml")
    assert label_completion(recipe, {"classes": ["false", "true"]}, "1") is None
    with pytest.raises(ProbestoreError, match=r"cannot import .*judge\.py"):
        prepare_recipe(recipe, read_rows(["a"]))
    (tmp_path / "judge.py").write_text("def right(text, row):\n    return int(text) == row['n'] if text else None")
    assert get_class_names(label_completions(recipe, ["<think>?</think>1", "1", ""], n=[1, 2, 3])) == [
        "true",
        "false",
        None,
    ]
    with pytest.raises(ProbestoreError, match=r"fails on row 1 .*ValueError"):
        label_completions(recipe, ["1", "one"], n=[1, 1])


@pytest.mark.parametrize(
    ("name", "changes", "cells", "expected"),
    [
        ("cot-sentiment", {"decoding": {"completion_column": "made"}}, ["Answer: positive", None], ["positive", None]),
        ("cot-sentiment", {"behavior": {"kind": "column", "column": "made"}}, [2, "1", 1.0], ["2", "1", "1"]),
        ("confidence-perplexity", {"decoding": {"logprob_column": "made"}}, ["-1", "-2"], ["confident", "unsure"]),
        ("confidence-perplexity", {"decoding": {"logprob_column": "made"}}, [[-3], [-2, -2]], ["unsure", "confident"]),
    ],
)
def test_logged_results_need_no_generation(name, changes, cells, expected):
    rows = read_rows([{"text": "a", "question": "a", "made": cell} for cell in cells])
    recipe, rows = prepare_recipe(load_recipe(name, changes), rows)
    assert not recipe.generates
    assert get_class_names(label_rows(recipe, rows, None, np.ones(len(cells), bool))) == expected
