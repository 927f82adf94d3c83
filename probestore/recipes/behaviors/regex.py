"""`kind = "regex"`: the label is the text of the pattern's first group. With no group it is "match" or "no match"."""

import re
from collections.abc import Callable
from typing import Literal, Self

from pydantic import model_validator

from probestore.recipes.behaviors.pattern import PatternBehavior
from probestore.recipes.field_types import Pattern

_MATCH_CLASSES = ("no match", "match")


class RegexBehavior(PatternBehavior):
    kind: Literal["regex"]
    pattern: Pattern

    @model_validator(mode="after")
    def _validate_group(self) -> Self:
        if self.classes and not self.has_group:
            raise ValueError(r"pattern needs a group around the label, as in 'Answer: (\w+)', or else classes = []")
        return self

    def get_classes(self) -> tuple[str, ...]:
        return self.classes if self.has_group else _MATCH_CLASSES

    def create_parser(self) -> Callable[[str], str | None]:
        if self.has_group:
            return super().create_parser()
        pattern = re.compile(self.pattern)
        return lambda answer: _MATCH_CLASSES[bool(pattern.search(answer))]
