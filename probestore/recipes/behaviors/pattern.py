"""The base of the kinds that extract the label with a regular expression."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from probestore.recipes.behaviors.base import LabelingInputs
from probestore.recipes.behaviors.classifier import ClassifierBehavior
from probestore.recipes.class_encoding import encode_labels


class PatternBehavior(ClassifierBehavior):
    is_auditable: ClassVar[bool] = True

    if TYPE_CHECKING:  # Each kind declares the field, so that it is serialized after `kind`.
        pattern: str

    @property
    def has_group(self) -> bool:
        return re.compile(self.pattern).groups > 0

    def extract_labels(self, inputs: LabelingInputs) -> Sequence[object]:
        parse_answer = self.create_parser()
        return [None if answer is None else parse_answer(answer) for answer in inputs.read_answers()]

    def label_answer(self, answer: str | None, mean_logprob: float, state: Mapping[str, Any]) -> int:
        if answer is None:
            return -1
        return int(encode_labels([self.create_parser()(answer)], state["classes"], self.aliases)[0])

    def create_parser(self) -> Callable[[str], str | None]:
        """A function from an answer to the text of the first group that participates in the first match."""
        pattern = re.compile(self.pattern)

        def parse_answer(answer: str) -> str | None:
            match = pattern.search(answer)
            return next((group for group in match.groups() if group is not None), None) if match else None

        return parse_answer
