"""The delimiters of reasoning blocks: <think>, Ministral's [THINK], and the channels of Gemma 4 and gpt-oss."""

import re

# In gpt-oss every channel header opens a block. Those of the final answer and of a tool call also close it.
_BLOCK_START = re.compile(r"<think>|\[THINK\]|<\|channel>(?:thought)?|<\|channel\|>(?:analysis<\|message\|>)?")
_BLOCK_END = re.compile(
    r"</think>|\[/THINK\]|<channel\|>"
    r"|<\|channel\|>final[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>|<\|channel\|>commentary"
)
DELIMITER_STARTS = frozenset("<[")  # Text without these characters has no delimiter.
_TURN_DELIMITER = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|<(?:start|end)_of_turn>|</s>|\[/?INST\]")


def ends_in_reasoning(prompt: str) -> bool:
    """Whether the last turn of the rendered `prompt` leaves a reasoning block open.

    A delimiter in an earlier turn or in the middle of a sentence is a mention, and opens nothing.
    """
    text = _BLOCK_END.split(prompt)[-1]
    starts = list(_BLOCK_START.finditer(text))
    if not starts:
        return False
    before, after = text[: starts[-1].start()].rstrip(" "), text[starts[-1].end() :]
    begins_turn_or_line = not before or before.endswith(("\n", ">", "]", "assistant"))
    return not after.strip() or (begins_turn_or_line and not _TURN_DELIMITER.search(after))


def extract_answer(completion: str, starts_in_reasoning: bool = False) -> str | None:
    """The text after the last reasoning block, or None while a block is open.

    `starts_in_reasoning` is `ends_in_reasoning(prompt)`.
    """
    *reasoning, answer = _BLOCK_END.split(completion)
    is_open = (starts_in_reasoning and not reasoning) or _BLOCK_START.search(answer)
    return None if is_open else answer


def matches_stop_pattern(pattern: str, completion: str, starts_in_reasoning: bool = False) -> bool:
    """Whether `pattern` occurs in the answer. Whitespace between a reasoning block and the answer is skipped."""
    answer = extract_answer(completion, starts_in_reasoning)
    if answer is None:
        return False
    return re.search(pattern, answer if len(answer) == len(completion) else answer.lstrip()) is not None
