"""Fits and calibrates linear probes on arrays of activations.

The documented names are imported on first access. Code in probestore imports them from the modules that define them.
"""

from typing import TYPE_CHECKING, Any

from probestore.lazy_exports import import_export

if TYPE_CHECKING:
    from probestore.calibration.binomial import rows_needed as rows_needed
    from probestore.calibration.certificate import Certificate as Certificate
    from probestore.calibration.merit import coverage_merit as coverage_merit
    from probestore.calibration.merit import recall_merit as recall_merit
    from probestore.calibration.metrics import Estimate as Estimate
    from probestore.calibration.metrics import alarm_metrics as alarm_metrics
    from probestore.calibration.metrics import auroc as auroc
    from probestore.calibration.metrics import operating_point as operating_point
    from probestore.calibration.metrics import paired_difference as paired_difference
    from probestore.calibration.metrics import proportion as proportion
    from probestore.calibration.metrics import tradeoff_curve as tradeoff_curve
    from probestore.calibration.prediction_sets import prediction_sets as prediction_sets
    from probestore.calibration.sequences import plan_candidates as plan_candidates
    from probestore.calibration.splits import assign_splits as assign_splits
    from probestore.calibration.splits import one_per_group as one_per_group
    from probestore.calibration.thresholds import calibrate as calibrate
    from probestore.calibration.thresholds import calibrate_recall as calibrate_recall
    from probestore.probes.classifier import ProbeClassifier as ProbeClassifier
    from probestore.probes.linear import LinearProbe as LinearProbe
    from probestore.probes.logistic import fit_probes as fit_probes

_EXPORT_MODULES = {
    "Certificate": "probestore.calibration.certificate",
    "Estimate": "probestore.calibration.metrics",
    "LinearProbe": "probestore.probes.linear",
    "ProbeClassifier": "probestore.probes.classifier",
    "alarm_metrics": "probestore.calibration.metrics",
    "assign_splits": "probestore.calibration.splits",
    "auroc": "probestore.calibration.metrics",
    "calibrate": "probestore.calibration.thresholds",
    "calibrate_recall": "probestore.calibration.thresholds",
    "coverage_merit": "probestore.calibration.merit",
    "fit_probes": "probestore.probes.logistic",
    "one_per_group": "probestore.calibration.splits",
    "operating_point": "probestore.calibration.metrics",
    "paired_difference": "probestore.calibration.metrics",
    "plan_candidates": "probestore.calibration.sequences",
    "prediction_sets": "probestore.calibration.prediction_sets",
    "proportion": "probestore.calibration.metrics",
    "recall_merit": "probestore.calibration.merit",
    "rows_needed": "probestore.calibration.binomial",
    "tradeoff_curve": "probestore.calibration.metrics",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    return import_export(__name__, _EXPORT_MODULES, name)


def __dir__() -> list[str]:
    return __all__
