"""Ablations over a store: which layer, position, training size, target and kind of probe, against baselines.

A `SweepDataset` is a store with labels and splits. A `Trial` is one task on it, and returns rows of the table.
"""

from probestore.sweeps.datasets import SweepDataset
from probestore.sweeps.grids import SWEEPS, plan_trials
from probestore.sweeps.table import run_trials, save_table
from probestore.sweeps.trials import Trial, TrialConfig

__all__ = ["SWEEPS", "SweepDataset", "Trial", "TrialConfig", "plan_trials", "run_trials", "save_table"]
