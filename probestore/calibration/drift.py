"""An anytime-valid test that a guard's guarantee has stopped holding.

There is one likelihood ratio for each audit at which a change might have begun, and each of a few alternative error
rates. Their weighted sum (a Shiryaev-Roberts e-process) starts at 1 and is a supermartingale while the guarantee holds,
so by Ville's inequality it reaches 1 / alpha with probability at most alpha.
"""

import math
import threading
from collections.abc import Mapping
from typing import Any

from probestore.errors import InvalidInputError
from probestore.probes.validation import validate_fractions

# Each alternative's odds of an error, as a multiple of the certified odds.
_ODDS_RATIOS = (1.5, 2.0, 3.0, 5.0, 10.0)
# The median of the prior on the change point, in audits. The prior has a heavy tail, so late changes are detected too.
_MEDIAN_CHANGE_POINT = 5000


class DriftMonitor:
    """Detects that audits are correct with a probability below `target`. It is thread-safe.

    Args:
        target: The certified consistency or recall.
        alpha: The maximum probability of ever reporting drift while `target` is met.
        certificate_id: Identifies the audited certificate, or None if it is unknown.

    Raises:
        InvalidInputError: `target` or `alpha` is not above 0 and below 1.

    Example:
        monitor = DriftMonitor(0.9)
        monitor.update(False)
        print(monitor.drifted, monitor.audits, monitor.errors, monitor.evidence)
    """

    def __init__(self, target: float, alpha: float = 0.05, certificate_id: str | None = None) -> None:
        validate_fractions(target=target, alpha=alpha)
        self.target, self.alpha, self.certificate_id = target, alpha, certificate_id
        self.audits = self.errors = 0
        self.drifted_at: int | None = None
        self._e_values = [0.0] * len(_ODDS_RATIOS)
        self._lock = threading.Lock()

    @property
    def drifted(self) -> bool:
        """Whether `evidence` has ever reached 1 / alpha."""
        return self.drifted_at is not None

    @property
    def evidence(self) -> float:
        """The e-value."""
        return sum(self._e_values) / len(_ODDS_RATIOS) + _compute_prior_tail(self.audits)

    def update(self, is_correct: bool) -> bool:
        """Add one audit. Returns True only for the audit at which drift is detected."""
        with self._lock:
            prior_weight = _compute_prior_tail(self.audits) - _compute_prior_tail(self.audits + 1)
            self.audits += 1
            self.errors += not is_correct
            if self.drifted:
                return False
            self._e_values = [
                (e_value + prior_weight) * (1 if is_correct else ratio) / (self.target + ratio * (1 - self.target))
                for e_value, ratio in zip(self._e_values, _ODDS_RATIOS, strict=True)
            ]
            if self.evidence >= 1 / self.alpha:
                self.drifted_at = self.audits
            return self.drifted

    def to_dict(self) -> dict[str, Any]:
        """The state as JSON, for `from_dict` and `Guard.load(monitor=)`."""
        with self._lock:
            return {
                "target": self.target,
                "alpha": self.alpha,
                "certificate_id": self.certificate_id,
                "audits": self.audits,
                "errors": self.errors,
                "drifted_at": self.drifted_at,
                "bets": list(self._e_values),
            }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> DriftMonitor:
        """The inverse of `to_dict`. Raises InvalidInputError if a key is missing or a value is invalid."""
        try:
            monitor = cls(state["target"], state["alpha"], state.get("certificate_id"))
            monitor.audits, monitor.errors = int(state["audits"]), int(state["errors"])
            monitor.drifted_at, e_values = state["drifted_at"], [float(value) for value in state["bets"]]
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidInputError(f"this is not a saved drift monitor: {type(error).__name__}: {error}") from None
        if len(e_values) != len(_ODDS_RATIOS) or not all(0 <= value < math.inf for value in e_values):
            raise InvalidInputError(
                f"a drift monitor's 'bets' must be {len(_ODDS_RATIOS)} finite numbers of 0 or more, not {e_values}"
            )
        monitor._e_values = e_values
        return monitor

    def __repr__(self) -> str:
        status = f"drifted at audit {self.drifted_at}" if self.drifted else f"evidence {self.evidence:.3g}"
        return f"<DriftMonitor: {self.errors} errors in {self.audits} audits, {status}>"


def _compute_prior_tail(audit_count: int) -> float:
    """The prior probability that the change comes after `audit_count` audits."""
    return _MEDIAN_CHANGE_POINT / (_MEDIAN_CHANGE_POINT + audit_count)
