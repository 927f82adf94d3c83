"""Connects a guard to its drift monitor."""

import logging
from collections.abc import Mapping
from typing import Any

from probestore.calibration.drift import DriftMonitor
from probestore.errors import InvalidInputError
from probestore.guard.artifact import GuardArtifact

log = logging.getLogger("probestore")


def validate_audit_rate(artifact: GuardArtifact, audit: float) -> None:
    if not 0 <= audit <= 1:
        raise InvalidInputError(f"audit must be a fraction from 0 to 1, not {audit}")
    if audit and artifact.recipe.action.is_alarm:
        raise InvalidInputError(
            f"audit={audit} would let a flagged request through: give an alarm labels with guard.feedback"
        )
    if audit and not artifact.recipe.behavior.is_auditable:
        raise InvalidInputError(
            f"audit={audit} needs a label from the completion alone, and behaviour "
            f"{artifact.recipe.behavior.kind!r} has none: give labels with guard.feedback"
        )


def restore_monitor(artifact: GuardArtifact, state: Mapping[str, Any] | None) -> DriftMonitor:
    """Audits of another certificate are discarded. A state without a certificate_id is kept if its target matches."""
    target, certificate_id = artifact.certificate.target, artifact.certificate_id
    if state is None:
        return DriftMonitor(target, certificate_id=certificate_id)
    monitor = DriftMonitor.from_dict(state)
    if monitor.target != target or monitor.certificate_id not in (None, certificate_id):
        log.warning("the monitor state is for another certificate: its %d audits are discarded", monitor.audits)
        return DriftMonitor(target, monitor.alpha, certificate_id)
    monitor.certificate_id = certificate_id
    return monitor


def record_audit(artifact: GuardArtifact, monitor: DriftMonitor, is_correct: bool) -> None:
    if monitor.update(is_correct):
        consequence = "it goes on acting" if artifact.recipe.action.is_alarm else "it now defers every request"
        log.warning(
            "drift: after %d audits the guard's %s is significantly below %g, and %s; calibrate it on current traffic",
            *(monitor.audits, artifact.certificate.metric, monitor.target, consequence),
        )
