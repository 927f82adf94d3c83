"""Validated field types that several tables of a recipe use."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    return pattern


Pattern = Annotated[str, Field(min_length=1), AfterValidator(_validate_pattern)]
ClassName = Annotated[
    str, Field(pattern=r"\S"), BeforeValidator(lambda name: str(name) if isinstance(name, int | float) else name)
]
