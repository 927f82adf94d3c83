"""Fast routes that depend on the hardware, and are compared with a reference route before their first use."""

import logging
from collections.abc import Callable, Hashable

log = logging.getLogger("probestore")


class CheckedRoute[Result]:
    """`matches_reference(*variant)` runs once for each variant, such as a device and a dtype.

    A variant whose check fails, or that raises at any time, is disabled with one log line.
    """

    def __init__(self, name: str, function: Callable[..., Result], matches_reference: Callable[..., bool]) -> None:
        self.name, self.function, self._matches_reference = name, function, matches_reference
        self.is_enabled: dict[tuple[Hashable, ...], bool] = {}

    def run(self, variant: tuple[Hashable, ...], *arguments: object) -> Result | None:
        """`function(*arguments)`, or None where the caller must use the reference route."""
        try:
            if variant not in self.is_enabled:
                if not self._matches_reference(*variant):
                    raise ArithmeticError("its results differ from the reference route's")
                self.is_enabled[variant] = True
            return self.function(*arguments) if self.is_enabled[variant] else None
        except Exception as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch's: only this call needs a route with less memory
                self.is_enabled[variant] = False
                reason = str(error).partition("\n")[0] or type(error).__name__
                log.warning("%s is disabled for %s: %s", self.name, ", ".join(map(str, variant)), reason)
            return None
