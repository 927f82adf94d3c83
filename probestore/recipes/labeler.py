"""Labels rows and completions with a recipe's behaviour."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from probestore.reasoning import extract_answer
from probestore.recipes.behaviors.base import LabelingInputs
from probestore.recipes.class_encoding import encode_labels, find_classes
from probestore.recipes.completions import read_answers, read_logprobs
from probestore.recipes.labels import DetectionLabels, Indices, Labels, Mask
from probestore.recipes.schema import Recipe


def label_rows(
    recipe: Recipe,
    inputs: pa.Table,
    records: pa.Table | None,
    train_mask: Mask | None = None,
    *,
    state: Mapping[str, Any] | None = None,
) -> Labels:
    """Label every row. Classes and cut-offs are fitted on `train_mask`, or come from a `label_encoder_state`.

    `records` holds the model's `completion` and `mean_logprob`, and may be None unless `recipe.generates`.
    """
    if (train_mask is None) == (state is None):
        raise ValueError("pass exactly one of train_mask and state")
    state = {"classes": list(recipe.classes), **(state or {})}
    readers = partial(read_answers, recipe, inputs, records), partial(read_logprobs, recipe, inputs, records)
    labels = recipe.behavior.label_rows(LabelingInputs(inputs, *readers, train_mask), state)
    classes, targets, alarm = tuple(state["classes"]), labels.targets, None
    if (positive_class := recipe.action.find_class_index(classes)) is not None:
        is_positive = targets == positive_class
        is_failure = is_positive & (labels.trainable | recipe.behavior.counts_untrainable_failures)
        alarm = DetectionLabels(positive_class, is_positive, is_failure, is_benign=(targets >= 0) & ~is_positive)
    balance = recipe.action.is_alarm
    return Labels(classes, targets, labels.gold, labels.trainable, balance, labels.filtered_protocol_mask, alarm, state)


def label_completion(
    recipe: Recipe,
    state: Mapping[str, Any],
    completion: str,
    mean_logprob: float = math.nan,
    starts_in_reasoning: bool = False,
) -> str | None:
    """The class of one completion. None if it has none, or if the behaviour is not auditable.

    `starts_in_reasoning` is whether the prompt opened a reasoning block.
    """
    class_index = recipe.behavior.label_answer(extract_answer(completion, starts_in_reasoning), mean_logprob, state)
    return None if class_index < 0 else state["classes"][class_index]


def build_column_labels(labels: Sequence[object], origin: str = "the labels") -> tuple[tuple[str, ...], Indices]:
    """The sorted classes among `labels`, and each label's class index, which is -1 for an empty label."""
    classes = find_classes(labels, {}, origin)
    return classes, encode_labels(labels, classes, {})
