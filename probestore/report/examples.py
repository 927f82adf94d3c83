"""Example rows. results.json lists their indices, and only examples.html quotes their text."""

from typing import Any

import numpy as np

from probestore.store import Store
from probestore.sweeps.trials import get_prompt_suffixes
from probestore.training.results import TrainingResults
from probestore.training.train import TrainedGuard

_TOKEN_SCORE_ROW_COUNT, _MAX_TOKEN_COUNT, _MAX_CHARACTER_COUNT = 4, 200, 600
# The text that all prompts have in common is found from this many test rows.
_TEMPLATE_SAMPLE_SIZE = 50


def collect_examples(trained: TrainedGuard, results: TrainingResults) -> dict[str, Any]:
    """The text of the rows that `results` lists, by row index, and the token scores of the first test rows."""
    store, test_rows = trained.activations.store, trained.partition.test.representatives
    assert isinstance(store, Store)
    error_rows, completions = [error["row"] for error in results["mistakes"]], results["completions"]
    sample_rows = np.r_[error_rows, test_rows[:_TEMPLATE_SAMPLE_SIZE]].astype(np.int64)
    prompts = get_prompt_suffixes(store.records["prompt"].take(sample_rows).to_pylist())
    completion_rows = []
    if store.settings.max_new_tokens:
        examples = completions["unparsed_examples"] + completions["hit_length_limit_examples"]
        completion_rows = error_rows + [example["row"] for example in examples]
    token_score_rows = test_rows[:_TOKEN_SCORE_ROW_COUNT].tolist() if store.settings.tokens == "all" else []
    return {
        "prompt_texts": {row: text[-_MAX_CHARACTER_COUNT:] for row, text in zip(error_rows, prompts, strict=False)},
        "completion_texts": {row: store.records["completion"][row].as_py() for row in completion_rows},
        "token_scores": [_score_prompt_tokens(trained, store, row) for row in token_score_rows],
    }


def _score_prompt_tokens(trained: TrainedGuard, store: Store, row: int) -> dict[str, Any]:
    """The probe's margin for its final prediction, at each of the row's suffix tokens."""
    head = trained.guard.exit_heads[0]
    states = store.activations(row, head.layer, own=True)[-_MAX_TOKEN_COUNT:]
    (predicted,), scores = head.score_states(states[-1:])
    margins = head.probe.margin_for(states, head.probe.classes.index(predicted))
    if head.positive_class is not None and not trained.guard.certificate.acts_on(scores)[0]:
        predicted, margins = head.predict_states(states[-1:])[0][0], -margins
    tokens = list(zip(store.token_texts(row, own=True)[-_MAX_TOKEN_COUNT:], margins.tolist(), strict=True))
    return {"row": row, "label": trained.activations.labels.classes[predicted], "tokens": tokens}
