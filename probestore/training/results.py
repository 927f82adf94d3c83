"""The schema of results.json, and of what `evaluate` and `recalibrate` return. docs/reference.md documents it.

These names are file keys. Removing a key or changing its meaning needs a new `RESULTS_VERSION`.
"""

from typing import Any, Final, Literal, NotRequired, TypedDict

# An existing results.json is replaced only if it contains this string near its start.
RESULTS_FORMAT: Final = "probestore-results"
EVALUATION_FORMAT: Final = "probestore-evaluation"
RESULTS_VERSION: Final = 2  # A file with no `version` key has version 1.

type Unit = Literal["request", "prompt", "group"]


class EstimateRecord(TypedDict):
    value: float | None
    low: float
    high: float
    rows: int


class CertificateRecord(TypedDict):
    threshold: float | None
    metric: Literal["consistency", "recall"]
    rule: Literal["certified", "empirical"]
    target: float
    confidence: float
    rows: int
    counted: int
    errors: int
    more_rows: int | None


class ActionRecord(TypedDict):
    kind: Literal["answer", "abstain", "flag"]
    on: str | None


class GuardDescription(TypedDict):
    recipe: str
    action: ActionRecord
    model: str
    compute_dtype: str
    protocol: str
    seed: int
    layer: int | str
    certificate: CertificateRecord
    certified_units: list[Unit]
    group_column: str | None


class ExitRecord(TypedDict):
    after: int
    layer: int | str
    consistency: EstimateRecord


class GuardMetrics(TypedDict):
    """Fractions, None where undefined. `intervals` maps a metric's name to the ends of its 95% interval."""

    rows: int
    coverage: float | None
    consistency: float | None
    accuracy_before: float | None
    accuracy_after: float | None
    accuracy_loss: float | None
    recall: float | None
    failure_rate_before: float | None
    failure_rate_after: float | None
    benign_blocked: float | None
    cost_reduction: float | None
    token_reduction: float | None
    exits: list[ExitRecord]
    intervals: dict[str, list[float]]
    consistency_by_class: dict[str, EstimateRecord]


class UnitMetrics(GuardMetrics):
    unit: Unit
    group_column: NotRequired[str]


class UnitVerdict(TypedDict):
    unit: Unit
    successes: int
    rows: int
    p_value: float
    status: Literal["refuted", "supported", "inconclusive"]


class VerdictRecord(TypedDict):
    status: Literal["refuted", "supported", "inconclusive", "no_promise"]
    refuted: bool
    significance_level: float
    tests: list[UnitVerdict]


class RowReference(TypedDict):
    row: int


class CompletionStatistics(TypedDict):
    classes: dict[str, int]
    unlabeled: int
    unparsed: int
    unparsed_examples: list[RowReference]
    hit_length_limit: int
    hit_length_limit_examples: list[RowReference]


class GuardResults(GuardDescription):
    """The keys that a run and an evaluation have in common."""

    test: UnitMetrics
    test_new_prompts: UnitMetrics | None
    verdict: VerdictRecord
    completions: CompletionStatistics


class EvaluationResults(GuardResults):
    """What `evaluate` and `recalibrate` return."""

    format: Literal["probestore-evaluation"]
    version: Literal[2]
    rows_left_out: int


class LayerRecord(TypedDict):
    layer: int | str
    C: float
    select_merit: float
    coverage: float | None
    consistency: float | None
    cost_reduction: float | None
    accuracy_loss: float | None
    intervals: dict[str, list[float]]


class OperatingPointRecord(TypedDict):
    threshold: float
    coverage: EstimateRecord
    consistency: EstimateRecord


class ErrorRecord(TypedDict):
    row: int
    predicted: str | None
    observed: str | None
    score: float


class TrainingResults(GuardResults):
    C: float
    rows: dict[str, int]
    layers: list[LayerRecord]
    tradeoff: list[OperatingPointRecord]
    mistakes: list[ErrorRecord]


class RunResults(TrainingResults):
    """What results.json holds and `run` returns. `sweeps` has rows of the table that docs/sweeps.md describes."""

    format: Literal["probestore-results"]
    version: Literal[2]
    sweeps: list[dict[str, Any]]
    command: str | None
