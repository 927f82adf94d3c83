"""The interface of behaviour kinds, and the keys of the recipe format."""

import typing
from typing import Annotated, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pytest
from pydantic import Field

from probestore.data import load_recipe, read_rows
from probestore.recipes.behaviors import AnyBehavior
from probestore.recipes.behaviors.base import Behavior, BehaviorLabels
from probestore.recipes.labeler import label_completion, label_rows
from probestore.recipes.preparation import prepare_recipe
from probestore.recipes.schema import Action, Recipe, RecipeDecoding


class LengthBehavior(Behavior):
    """An answer is "long" if it exceeds `factor` times the training rows' median length."""

    is_auditable: ClassVar[bool] = True

    kind: Literal["length"]
    factor: float = 1.0

    def get_classes(self):
        return ("short", "long")

    def label_rows(self, inputs, state):
        lengths = np.array([len(answer) for answer in inputs.read_answers()])
        if inputs.train_mask is not None:
            state["max_length"] = self.factor * np.median(lengths[inputs.train_mask])
        return BehaviorLabels((lengths > state["max_length"]).astype(np.int64), lengths > 0, lengths > 0)

    def label_answer(self, answer, mean_logprob, state):
        return int(len(answer) > state["max_length"])


class ExtendedRecipe(Recipe):
    behavior: Annotated[AnyBehavior | LengthBehavior, Field(discriminator="kind")]


def test_new_kind_needs_only_its_class_and_the_union():
    table = {"behavior": {"kind": "length", "factor": 2}, "action": {"kind": "flag", "on": "long"}}
    recipe, rows = prepare_recipe(ExtendedRecipe.parse(table, "test"), read_rows(list("abcd")))
    assert recipe.generates and recipe.depends_on_decoding and recipe.behavior.find_labeled_rows(rows).all()
    records = pa.table({"completion": ["x", "xx", "<think>a long plan</think>xxx", "xxxxx"]})
    labels = label_rows(recipe, rows, records, np.array([True, True, True, False]))
    assert labels.targets.tolist() == labels.alarm.is_failure.tolist() == [0, 0, 0, 1]
    state = labels.label_encoder_state
    assert state == {"classes": ["short", "long"], "max_length": 4}
    assert label_rows(recipe, rows[3:], records[3:], state=state).targets.tolist() == [1]
    assert label_completion(recipe, state, "xxxxx") == "long"
    assert ExtendedRecipe.parse(recipe.model_dump(mode="json"), "guard") == recipe


def test_recipe_keys_are_pinned():
    """These names are keys in users' TOML files and in guard.json, whose checksums cover them."""
    keys = {table.__name__: " ".join(table.model_fields) for table in (Recipe, RecipeDecoding, Action)}
    for behavior_type in typing.get_args(AnyBehavior):
        (kind,) = typing.get_args(behavior_type.model_fields["kind"].annotation)
        keys[kind] = " ".join(behavior_type.model_fields)
    assert keys == {
        "Recipe": "name description instructions template examples chat_template_kwargs continue_final_message "
        "rendering_version decoding behavior action",
        "RecipeDecoding": "max_new_tokens stop checkpoints completion_column logprob_column sampling",
        "Action": "kind on promise message answer",
        "regex": "classes aliases gold kind pattern",
        "choice": "classes aliases gold kind pattern choices two_choices",
        "python": "classes aliases gold kind function",
        "column": "classes aliases gold kind column",
        "bullets": "kind count",
        "json": "kind json_schema",
        "abstention": "kind pattern column refuse_when",
        "perplexity": "kind quantile",
    }


COLUMN = {"behavior": {"kind": "column", "column": "label"}}


@pytest.mark.parametrize(
    ("name", "changes", "is_auditable", "code_reference", "depends_on_decoding"),
    [
        ("cot-sentiment", {}, True, None, True),
        ("cot-mcq", {}, True, None, True),
        ("format-bullets", {}, True, None, True),
        ("format-json", {}, True, None, True),
        ("confidence-perplexity", {}, True, None, True),
        ("abstain-unsafe", {"action": {"promise": "precision"}}, False, None, False),
        ("abstain-unsafe", {"action": {"promise": "recall"}}, False, None, True),
        ("cot-sentiment", {"behavior": {"kind": "python", "function": "judge:label"}}, False, "judge:label", True),
        ("cot-sentiment", COLUMN, False, None, False),
        ("cot-sentiment", COLUMN | {"decoding": {"sampling": {"top_p": 0.9}}}, False, None, True),
    ],
)
def test_kind_reports_its_capabilities(name, changes, is_auditable, code_reference, depends_on_decoding):
    recipe = load_recipe(name, changes)
    assert (recipe.behavior.is_auditable, recipe.behavior.get_code_reference()) == (is_auditable, code_reference)
    assert recipe.depends_on_decoding == depends_on_decoding
