"""A distributed activation store, and certified guards that predict what a language model will do.

Names load on first use, so importing the package does not import torch, Ray or Zarr.
"""

import importlib
from typing import TYPE_CHECKING, Any

from probestore.errors import ClusterError as ClusterError
from probestore.errors import CorruptStoreError as CorruptStoreError
from probestore.errors import InvalidInputError as InvalidInputError
from probestore.errors import ModelMismatchError as ModelMismatchError
from probestore.errors import ProbestoreError as ProbestoreError
from probestore.errors import TransientStorageError as TransientStorageError
from probestore.lazy_exports import import_export

if TYPE_CHECKING:
    from probestore import kernels as kernels
    from probestore.calibration.drift import DriftMonitor as DriftMonitor
    from probestore.calibration.prediction_sets import prediction_sets as prediction_sets
    from probestore.calibration.thresholds import calibrate as calibrate
    from probestore.calibration.thresholds import calibrate_recall as calibrate_recall
    from probestore.guard import Guard as Guard
    from probestore.harvesting.api import harvest as harvest
    from probestore.probes.classifier import ProbeClassifier as ProbeClassifier
    from probestore.probes.linear import LinearProbe as LinearProbe
    from probestore.probes.logistic import fit_probes as fit_probes
    from probestore.store import Store as Store
    from probestore.store import open as open
    from probestore.store.copying import copy as copy
    from probestore.store.exporting import export as export
    from probestore.workflows.guard_workflows import evaluate as evaluate
    from probestore.workflows.guard_workflows import recalibrate as recalibrate
    from probestore.workflows.run_workflow import run as run
    from probestore.workflows.sweep_workflow import sweep as sweep

_EXPORT_MODULES = {
    "DriftMonitor": "probestore.calibration.drift",
    "Guard": "probestore.guard",
    "LinearProbe": "probestore.probes.linear",
    "ProbeClassifier": "probestore.probes.classifier",
    "Store": "probestore.store",
    "calibrate": "probestore.calibration.thresholds",
    "calibrate_recall": "probestore.calibration.thresholds",
    "copy": "probestore.store.copying",
    "evaluate": "probestore.workflows.guard_workflows",
    "export": "probestore.store.exporting",
    "fit_probes": "probestore.probes.logistic",
    "harvest": "probestore.harvesting.api",
    "open": "probestore.store",
    "prediction_sets": "probestore.calibration.prediction_sets",
    "recalibrate": "probestore.workflows.guard_workflows",
    "run": "probestore.workflows.run_workflow",
    "sweep": "probestore.workflows.sweep_workflow",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module("probestore.kernels")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("probestore")
    return import_export(__name__, _EXPORT_MODULES, name)


def __dir__() -> list[str]:
    return sorted([*_EXPORT_MODULES, *(name for name in globals() if name.endswith("Error")), "kernels"])
