"""A validated and planned run."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from probestore.cluster import Cluster
from probestore.config import RunConfig
from probestore.engine import Engine
from probestore.errors import ProbestoreError
from probestore.files import lock_directory
from probestore.guard import GuardArtifact
from probestore.guard.fingerprint import ModelFingerprint
from probestore.harvesting.job import HarvestJob
from probestore.models.source import ModelSource
from probestore.models.tokenizer import TokenIds
from probestore.recipes.schema import Recipe
from probestore.report.examples import collect_examples
from probestore.store import Store
from probestore.sweeps import SweepDataset, plan_trials, run_trials
from probestore.sweeps.direct_answers import add_direct_answers
from probestore.sweeps.labels_file import add_guard_settings, write_labels_file
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.results import RESULTS_FORMAT, RESULTS_VERSION, RunResults
from probestore.training.splits import Splits
from probestore.training.train import TrainedGuard, train_guard
from probestore.workflows.outputs import LABELS_FILE, publish_guard, publish_report

# The report's sweeps use a sample of about this many rows, which is enough for its plots.
_SWEEP_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class RunJob:
    recipe: Recipe
    harvest: HarvestJob
    splits: Splits
    guarantee_spec: GuaranteeSpec
    config: RunConfig
    output_directory: Path

    def run(self, cluster: Cluster, command: str | None = None) -> RunResults:
        """`command` is shown in the report, as the way to run it again."""
        with lock_directory(self.output_directory):
            return self._run_locked(cluster, command)

    def _run_locked(self, cluster: Cluster, command: str | None) -> RunResults:
        store = self.harvest.run(cluster)
        trained = train_guard(
            self.recipe,
            self.harvest.table,
            store,
            self.splits,
            self.guarantee_spec,
            self._get_model_fingerprint(store, cluster),
            cluster,
            protocol=self.config.protocol,
            group_column=self.config.group,
            truncate=self.harvest.truncate,
            device=self.harvest.device,
        )
        dataset = SweepDataset.from_activations(self.recipe.name, trained.activations, self.splits)
        dataset = add_guard_settings(dataset, trained.guard)
        publish_guard(self.output_directory, trained.guard, dataset)

        # The guard is final. The rest describes it, and decides nothing.
        results: RunResults = {
            "format": RESULTS_FORMAT,
            "version": RESULTS_VERSION,
            **trained.compute_results(),
            "sweeps": self._run_report_sweeps(dataset, trained, cluster) if self.config.sweeps else [],
            "command": command,
        }
        publish_report(self.output_directory, results, collect_examples(trained, results))
        return results

    def _run_report_sweeps(
        self, dataset: SweepDataset, trained: TrainedGuard, cluster: Cluster
    ) -> list[dict[str, Any]]:
        directory, spec = self.output_directory / "analysis", self.guarantee_spec
        if self.config.direct_baseline:
            dataset = add_direct_answers(dataset, self.recipe, self.harvest, cluster, directory / "direct.zarr")
            write_labels_file(self.output_directory / LABELS_FILE, dataset)
        sample = dataset.filter_rows(
            trained.row_mask & (dataset["group"] % -(-len(dataset.table) // _SWEEP_SAMPLE_SIZE) == 0)
        )
        plan_sweeps = partial(plan_trials, [sample], target=spec.target, confidence=spec.confidence)
        trials = plan_sweeps(["baselines", "train-size"])
        if dataset.store.settings.tokens == "all":  # Every C at every position would take longer than the run.
            trials += plan_sweeps(["layer-position"], c_values=[trained.c_value])
        return run_trials(trials, cluster, self.harvest.device, directory / "cells").to_pylist()

    def _get_model_fingerprint(self, store: Store, cluster: Cluster) -> ModelFingerprint:
        """Reuse that of the guard in the output directory if it records the same model, to avoid loading weights."""
        settings, model = store.settings, self.harvest.model
        source = model.source if isinstance(model, Engine) else model
        with suppress(ProbestoreError):
            previous_fingerprint = GuardArtifact.load(self.output_directory / "guard").model
            if previous_fingerprint.is_reusable_for(source, settings.compute_dtype, store.prefix):
                return previous_fingerprint
        return cluster.map(
            partial(_compute_model_fingerprint, model, settings.compute_dtype, self.harvest.device), [store.prefix]
        )[0]


def _compute_model_fingerprint(
    model: ModelSource | Engine, dtype: str, device: str, prefix: TokenIds
) -> ModelFingerprint:
    return ModelFingerprint.from_engine(model if isinstance(model, Engine) else Engine(model, dtype, device), prefix)
