"""Removes from an error message the advice that the caller cannot follow.

Shared code ends a message with a clause for each remedy, and does not know which command reached it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from probestore.errors import InvalidInputError


@contextmanager
def omit_advice(*options: str) -> Iterator[None]:
    """Delete an InvalidInputError's final clauses that name one of `options`, such as "--append". Also a decorator."""
    try:
        yield
    except InvalidInputError as error:
        option = rf"(?:{'|'.join(options)})(?![\w-])"
        clause = rf"[,;:] [^,;:'\"]*{option}(?:[^,;:'\"]|,(?! ))*"
        parenthesis = rf" \([^()'\"]*{option}[^()'\"]*\)"
        error.args = (re.sub(rf"(?:{parenthesis}|{clause})+$", "", str(error)),)
        raise
