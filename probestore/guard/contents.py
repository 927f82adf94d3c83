"""What a guard consists of, independent of its file format."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probestore.calibration.certificate import Certificate
from probestore.guard.exit_head import ExitHead
from probestore.guard.fingerprint import ModelFingerprint
from probestore.recipes.schema import Recipe


@dataclass(frozen=True, eq=False)
class DataProvenance:
    """Hashes of the prompts and groups that fitted and calibrated the guard, so that evaluation can exclude them."""

    seed: int
    group_column: str | None
    fitted_hashes: NDArray[np.int64]
    calibrated_hashes: NDArray[np.int64]
    covers_requests: bool = False  # whether a random request is certified, as well as a random new prompt or group


@dataclass(frozen=True, eq=False)
class GuardContents:
    recipe: Recipe
    label_state: dict[str, Any]
    truncate: bool
    model: ModelFingerprint
    exit_heads: tuple[ExitHead, ...]  # the first reads the prompt's last token
    certificate: Certificate
    protocol: str
    provenance: DataProvenance

    @property
    def classes(self) -> list[str]:
        return self.label_state["classes"]

    @property
    def certificate_id(self) -> str:
        """A hash of the certificate, its probes and its calibration rows. Monitor states store it: never change it."""
        certificate = self.certificate
        settings = [certificate.metric, certificate.rule, certificate.threshold, certificate.target]
        counts = [certificate.rows, certificate.counted, certificate.errors]
        digest = hashlib.sha256(json.dumps([*settings, certificate.confidence, *counts]).encode())
        for head in self.exit_heads:
            digest.update(head.probe.weights.tobytes())
        digest.update(self.provenance.calibrated_hashes.tobytes())
        return digest.hexdigest()[:32]
