"""A recipe and rows on which a tiny random model's behaviour can be learnt, but not perfectly."""

import json

import numpy as np

from probestore.recipes.schema import Recipe

COLUMN_BEHAVIOR = {"kind": "column", "column": "judged"}


def generate_tiny_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"text": "".join(rng.choice(list("abcdefgh"), rng.integers(4, 9))) + rng.choice(list("xyz")), "id": row}
        for row in range(row_count)
    ]


def build_tiny_recipe(**changes):
    """The behaviour: does the completion start with an ASCII character?"""
    table = {
        "name": "tiny",
        "template": "A fixed opening. {{ text }}",
        "decoding": {"max_new_tokens": 5},
        "behavior": {"kind": "regex", "pattern": "^[\\x00-\\x7f]"},
    }
    return Recipe.parse(table | changes, "tiny")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def generate_labeled_rows(row_count, noise=0.03, seed=0):
    """A third of the rows are "bad", mostly those that end in x."""
    is_flipped = np.random.default_rng(seed).random(row_count) < noise
    rows = generate_tiny_rows(row_count, seed)
    return [
        row | {"judged": "bad" if row["text"].endswith("x") != flip else "fine"}
        for row, flip in zip(rows, is_flipped, strict=True)
    ]


def fail_on_model_load(*_):
    raise AssertionError("the model was loaded")
