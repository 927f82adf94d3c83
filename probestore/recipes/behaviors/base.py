"""The interface of a behaviour kind. Its pydantic fields are the keys of the `[behavior]` table."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probestore.data.spec import Spec
from probestore.recipes.labels import Indices, Mask


@dataclass(frozen=True)
class LabelingInputs:
    """The rows to label. A reader raises if its values were neither generated nor logged."""

    rows: pa.Table
    read_answers: Callable[[], list[str | None]]  # each completion's text after its reasoning, or None
    read_logprobs: Callable[[], NDArray[np.float64]]  # each completion's mean log-probability, or NaN
    train_mask: Mask | None  # None if the state is already fitted


@dataclass(frozen=True)
class BehaviorLabels:
    """The fields of `Labels` that depend on the kind."""

    targets: Indices
    trainable: Mask
    filtered_protocol_mask: Mask
    gold: Indices | None = None


class Behavior(Spec):
    """A kind declares `kind: Literal["name"]`, implements the abstract methods, and overrides what it needs."""

    # What labels are computed from: the completion's text, its log-probability, or a column of the row.
    source: ClassVar[Literal["completion", "logprob", "column"]] = "completion"
    # Whether `label_answer` can label a live completion without its row.
    is_auditable: ClassVar[bool] = False
    # Whether recall counts the rows of the alarm's class that are not trainable.
    counts_untrainable_failures: ClassVar[bool] = True

    @abstractmethod
    def get_classes(self) -> tuple[str, ...]:
        """Empty if the classes come from the data."""

    @abstractmethod
    def label_rows(self, inputs: LabelingInputs, state: dict[str, Any]) -> BehaviorLabels:
        """`state` is JSON, and holds "classes". With `inputs.train_mask`, fitted values are written into it."""

    def label_answer(self, answer: str | None, mean_logprob: float, state: Mapping[str, Any]) -> int:
        """The class index of one completion, or -1."""
        return -1

    def get_code_reference(self) -> str | None:
        """The user's code that labelling runs, if any."""
        return None

    def get_label_column(self) -> str | None:
        """The column that holds the user's labels or gold answers, if any."""
        return None

    def depends_on_decoding(self, guarantee_metric: str, is_decoding_declared: bool) -> bool:
        """Whether a certificate on `guarantee_metric`, the recipe's `action.promise`, depends on generated tokens.

        `is_decoding_declared` is whether the recipe sets `decoding.sampling` or `decoding.completion_column`.
        """
        return True

    def validate_alarm_class(self, alarm_class: str | None) -> None:
        """Raise ValueError if the kind does not support `alarm_class` as the recipe's `action.on`."""

    def prepare_requests(self, rows: pa.Table) -> pa.Table:
        """The rows that the template renders. Each result depends on its own row alone."""
        return rows

    def validate_inputs(self, rows: pa.Table) -> None:
        """Raise, before the model runs, the errors that labelling `rows` would raise."""

    def discover_classes(self, rows: pa.Table) -> tuple[str, ...]:
        """The classes that `rows` determine before the model runs, if `get_classes` is empty."""
        return ()

    def find_labeled_rows(self, rows: pa.Table) -> Mask:
        """False where the label comes from a column, and the row's cell is empty."""
        return np.ones(len(rows), bool)
