"""A probe and its certificate, as hooks on the engine. It needs neither Ray nor Zarr."""

from probestore.guard.artifact import GuardArtifact
from probestore.guard.contents import DataProvenance
from probestore.guard.core import Guard
from probestore.guard.exit_head import ExitHead
from probestore.guard.outcomes import Decision, Result

__all__ = ["DataProvenance", "Decision", "ExitHead", "Guard", "GuardArtifact", "Result"]
