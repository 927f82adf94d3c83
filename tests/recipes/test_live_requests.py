"""A live guard gives a row the same prompt and token ids alone as in any batch."""

import dataclasses
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import probestore as ps
from testing.tiny_runs import build_tiny_recipe

RUN_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "format1"
SCALARS = st.sampled_from([True, 1, 3, 1.0, 2.5, 2**70, "3", "x", "</s>"])
FIELDS = st.dictionaries(st.sampled_from("ab"), st.none() | SCALARS | st.lists(SCALARS, max_size=2), min_size=1)
TEXTS = st.sampled_from(["a", "b </s>"])
CONTENTS = TEXTS | st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": TEXTS}), min_size=1, max_size=2)
CHATS = st.lists(CONTENTS, min_size=1, max_size=3).map(
    lambda contents: [
        {"role": "assistant" if index % 2 else "user", "content": content} for index, content in enumerate(contents)
    ]
)
CHOICE_BEHAVIOR = {"kind": "choice", "pattern": "(.)", "gold": "answer", "two_choices": True, "classes": ["A", "B"]}
CASES = {
    "text": ({"template": "{{ text }} {{ fields | tojson }}"}, {"text": SCALARS, "fields": FIELDS}),
    "chat": ({"template": "{{ messages }}"}, {"messages": CHATS}),
    "choice": (
        {"template": "{{ choices | join(' ') }}", "behavior": CHOICE_BEHAVIOR},
        {"choices": st.lists(SCALARS, min_size=2, max_size=4), "answer": st.sampled_from([0, 1, "B"])},
    ),
}


@st.composite
def draw_row(draw, columns):
    spellings = st.sampled_from([str.lower, str.title, str.upper])
    return {draw(spellings)(name): draw(values) for name, values in columns.items()}


@pytest.mark.parametrize(("changes", "columns"), CASES.values(), ids=CASES)
def test_row_alone_equals_row_in_any_batch(changes, columns):
    model = str(RUN_DIRECTORY / "model")
    artifact = ps.Guard.load(RUN_DIRECTORY / "run" / "guard", model, lazy=True).saved
    guard = ps.Guard(dataclasses.replace(artifact, recipe=build_tiny_recipe(**changes)), model)

    @given(st.lists(draw_row(columns), min_size=2, max_size=5))
    def check_batch(rows):
        assert guard.prompts(rows) == [guard.prompts([row])[0] for row in rows]
        assert [ids.tolist() for ids in guard.token_ids(rows)] == [guard.token_ids([row])[0].tolist() for row in rows]

    check_batch()
