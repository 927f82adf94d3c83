"""`kind = "bullets"`: whether the answer is a list numbered from 1 to `count`."""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from probestore.recipes.behaviors.output_format import FormatBehavior

_BULLET = re.compile(r"^[ \t]*(\d{1,3})[.)][ \t]+\S", re.MULTILINE)


class BulletsBehavior(FormatBehavior):
    kind: Literal["bullets"]
    count: Annotated[int, Field(ge=1, le=1_000)] = 3

    def create_format_check(self) -> Callable[[str], bool]:
        expected_numbers = list(range(1, self.count + 1))
        return lambda answer: list(map(int, _BULLET.findall(answer))) == expected_numbers
