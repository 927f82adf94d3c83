import numpy as np
import pyarrow.parquet as pq

import probestore as ps
from probestore.data import load_recipe
from probestore.sweeps import direct_answers
from probestore.workflows.outputs import LABELS_FILE
from testing.tiny_runs import COLUMN_BEHAVIOR, build_tiny_recipe, generate_labeled_rows


def test_direct_answer_prompt_has_no_reasoning():
    recipe = direct_answers.remove_reasoning(load_recipe("cot-sentiment"))
    prompt = recipe.build_prompt_template().render([{"text": "Fine."}])[0]
    assert prompt.endswith("Review: Fine.\nAnswer:") and "Answer: positive\n" in prompt and "Reasoning" not in prompt


def test_every_held_out_request_has_the_answer_of_its_prompt(tiny_model_directory, tmp_path, monkeypatch):
    """The stand-in parser returns the true label of the prompt that was run, so any other answer is an error."""
    rows = generate_labeled_rows(150, noise=0) * 2
    monkeypatch.setattr(
        direct_answers,
        "_parse_answer",
        lambda _, classes, record: (classes.index("bad" if "x\nAnswer:" in record["prompt"] else "fine"), -0.5),
    )
    recipe = build_tiny_recipe(template="Text: {{ text }}\nReasoning:", behavior=COLUMN_BEHAVIOR)
    for seed in (0, 1):  # The second run finds the first one's answers to other rows in direct.zarr.
        results = ps.run(
            recipe, rows, tiny_model_directory, tmp_path, layers="0", tokens="last", seed=seed, direct_baseline=True
        )
        (trial,) = (row for row in results["sweeps"] if row["method"] == "direct answer")
        assert trial["consistency"] == 1 and trial["judged_rows"] == results["test"]["rows"]
    labels = pq.read_table(tmp_path / LABELS_FILE).to_pydict()
    assert np.any(np.equal(labels["split"], "train") & np.equal(labels["request_split"], "test"))
    assert -1 in labels["direct_label"]
    assert "direct answer" not in ps.sweep(tmp_path, over="baselines", seeds=1)["method"].to_pylist()
