"""Frozen groups of options. A public function or a command builds each once, and internals take the objects."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from probestore.errors import InvalidInputError
from probestore.layers import RESIDUAL, LayerChoice
from probestore.sampling_params import SamplingParams

TokenSelection = Literal["all", "last"]
FloatDtype = Literal["bfloat16", "float16", "float32"]
StoreDtype = Literal[FloatDtype, "int8"]
ComputeDtype = Literal["auto", FloatDtype]
OnConflict = Literal["error", "new-rows", "update-columns"]
CalibrationRule = Literal["certified", "empirical"]
SplitProtocol = Literal["traffic", "paper"]
KeyValuePairs = Mapping[str, Any] | Sequence[str]
Checkpoints = str | Iterable[int] | None

_SAMPLING_KEYWORDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def validate_choice(name: str, value: object, literal_type: Any) -> None:
    """Raise unless `value`, the argument for parameter `name`, is a member of `literal_type`."""
    if value not in (choices := get_args(literal_type)):
        raise InvalidInputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Each field has the name of a public keyword, whose docstring describes it."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Build the config from the entries of `keywords` that are its fields. None selects the field's default."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: keywords[name] for name in names if keywords.get(name) is not None})


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Config):
    """How the model is loaded and where it runs."""

    tokenizer: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    compute_dtype: ComputeDtype = "auto"
    device: str = "auto"

    def __post_init__(self) -> None:
        validate_choice("compute_dtype", self.compute_dtype, ComputeDtype)
        object.__setattr__(self, "device", str(self.device))  # accepts a torch.device


@dataclass(frozen=True, kw_only=True)
class InputConfig(Config):
    """How rows are read and rendered as prompts."""

    limit: int | None = None
    columns: KeyValuePairs = ()
    read: KeyValuePairs = ()
    truncate: bool = False
    chat_template_kwargs: Mapping[str, Any] | str | None = None
    continue_final_message: bool = False


@dataclass(frozen=True, kw_only=True)
class HarvestConfig(Config):
    """What is generated and stored."""

    layers: LayerChoice = "all"
    hook_points: str | Sequence[str] = RESIDUAL
    tokens: TokenSelection = "all"
    window: int | None = None
    max_new_tokens: int = 0
    stop: str | None = None
    checkpoints: Checkpoints = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    sampling_seed: int = 0
    store_dtype: StoreDtype = "bfloat16"
    compress: bool = False
    append: bool = False
    on_conflict: OnConflict = "error"

    def __post_init__(self) -> None:
        validate_choice("tokens", self.tokens, TokenSelection)
        validate_choice("store_dtype", self.store_dtype, StoreDtype)
        validate_choice("on_conflict", self.on_conflict, OnConflict)
        if self.on_conflict != "error" and not self.append:
            raise InvalidInputError(f"--on-conflict {self.on_conflict} applies only with --append")
        if self.window is not None and not (hasattr(self.window, "__index__") and self.window > 0):
            raise InvalidInputError(f"window must be a positive integer, not {self.window!r}")
        if not hasattr(self.sampling_seed, "__index__"):
            raise InvalidInputError(f"sampling_seed must be an integer, not {self.sampling_seed!r}")
        for name in _SAMPLING_KEYWORDS:
            if (value := getattr(self, name)) is not None and self.max_new_tokens == 0:
                raise InvalidInputError(f"{name}={value!r} applies to generated tokens, but max_new_tokens is 0")
        if self.store_dtype == "int8" and self.tokens == "last":
            raise InvalidInputError(
                "store_dtype='int8' needs tokens='all', not 'last': last tokens are always stored in 16 bits or more"
            )
        if self.stores_completions and self.tokens == "last":
            raise InvalidInputError("checkpoints='all' needs tokens='all', not 'last'")
        if self.checkpoints is not None and not self.stores_completions:  # An iterator can be read only once.
            object.__setattr__(self, "checkpoints", _parse_checkpoints(self.checkpoints))

    @property
    def stores_completions(self) -> bool:
        return isinstance(self.checkpoints, str) and self.checkpoints.strip().lower() == "all"

    def get_sampling_params(self) -> SamplingParams:
        """Greedy if no sampling keyword is set. Otherwise `temperature` defaults to 1."""
        keywords: dict[str, Any] = {
            name: value for name in _SAMPLING_KEYWORDS if (value := getattr(self, name)) is not None
        }
        stop = self.stop if self.stop and self.max_new_tokens else None
        keywords.setdefault("temperature", 1.0 if keywords else 0.0)
        return SamplingParams(self.max_new_tokens, stop, **keywords)

    def with_sampling_params(self, params: SamplingParams) -> Self:
        """Return a copy that generates with `params`."""
        return replace(self, **asdict(params))

    def resolve_decode_steps(self) -> tuple[int, ...]:
        """The distinct values of `checkpoints`, in ascending order. "all" has none."""
        if self.stores_completions and not self.max_new_tokens:
            raise InvalidInputError("checkpoints='all' applies to generated tokens, but max_new_tokens is 0")
        decode_steps = () if self.stores_completions else _parse_checkpoints(self.checkpoints or ())
        for decode_step in decode_steps:
            if not 1 <= decode_step < self.max_new_tokens:
                raise InvalidInputError(
                    f"checkpoint {decode_step} must be at least 1 and less than max_new_tokens={self.max_new_tokens}"
                )
        return decode_steps


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    """How a run splits its rows, what it certifies, and what its report contains."""

    target: float = 0.9
    confidence: float = 0.9
    rule: CalibrationRule = "certified"
    recall: bool = False
    protocol: SplitProtocol = "traffic"
    group: str | None = None
    split_column: str | None = None
    seed: int = 0
    sweeps: bool = True
    direct_baseline: bool = False

    def __post_init__(self) -> None:
        validate_choice("rule", self.rule, CalibrationRule)
        validate_choice("protocol", self.protocol, SplitProtocol)
        if self.direct_baseline and not self.sweeps:
            raise InvalidInputError("--direct-baseline is one of the report's sweeps, so it conflicts with --no-sweeps")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(Config):
    """How rows are grouped, sampled and stored when an existing guard is evaluated or recalibrated."""

    store: str | os.PathLike[str] | None = None
    group: str | None = None
    sampling_seed: int = 0


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(Config):
    """The workers that do the work. The fields are the parameters of `open_cluster`."""

    workers: int | None = None
    address: str | None = None
    accelerator: str | None = None
    gpus_per_worker: float | None = None


def _parse_checkpoints(checkpoints: str | Iterable[int]) -> tuple[int, ...]:
    try:
        if isinstance(checkpoints, str):
            checkpoints = [int(count) for count in checkpoints.split(",") if count.strip()]
        return tuple(sorted(set(map(operator.index, checkpoints))))
    except TypeError, ValueError:
        raise InvalidInputError(f"checkpoints must be integers, as in 4,8,16, or 'all', not {checkpoints!r}") from None
