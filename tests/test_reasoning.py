import pytest

from probestore.reasoning import ends_in_reasoning, extract_answer, matches_stop_pattern

DELIMITERS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>"),
]


@pytest.mark.parametrize(("start", "end"), DELIMITERS)
def test_answer_follows_reasoning_block(start, end):
    assert extract_answer(f"{start}Answer: A{end}Answer: B") == "Answer: B"
    assert extract_answer(f"{start}Answer: A") is None
    assert extract_answer(f"Answer: A{end}Answer: B", starts_in_reasoning=True) == "Answer: B"
    assert extract_answer("Answer: A", starts_in_reasoning=True) is None
    assert extract_answer("Answer: A") == "Answer: A"


@pytest.mark.parametrize(("start", "end"), DELIMITERS)
def test_stop_pattern_is_searched_only_in_answer(start, end):
    completion = f"{start}one\ntwo{end}\n\nthree\n"
    matches = [matches_stop_pattern("\n", completion[:length]) for length in range(len(start), len(completion) + 1)]
    assert matches == [False] * (len(matches) - 1) + [True]
    assert matches_stop_pattern("\n", "\n")


@pytest.mark.parametrize(("start", "end"), DELIMITERS)
def test_only_last_turn_opens_block(start, end):
    assert ends_in_reasoning(f"<|user|>Hi<|assistant|>{start}\n")
    assert ends_in_reasoning(f"<|user|>Hi<|assistant|>\n{start}Let me see")
    assert not ends_in_reasoning(f"<|user|>Hi<|assistant|>{start}\n\n{end}\n\n")
    assert not ends_in_reasoning(f"<|user|>\n{start}<|assistant|>")
    assert not ends_in_reasoning(f"What does {start} mean?\nAnswer:")


def test_gpt_oss_tool_call_is_an_answer():
    completion = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=tide<|message|>{}"
    assert extract_answer(completion) == " to=tide<|message|>{}"
