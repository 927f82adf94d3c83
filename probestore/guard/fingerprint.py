"""Verifies that a model is the one on which a guard was calibrated."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probestore.engine import Engine
from probestore.errors import ModelMismatchError
from probestore.models.description import ModelDescription
from probestore.models.hashes import compute_parameter_checksum, hash_model_state, hash_tokenizer
from probestore.models.source import ModelSource
from probestore.models.tokenizer import TokenIds

REFERENCE_PROMPTS = (
    " The ferry leaves at seven, whatever the weather.",
    " Which weighs more, 40 litres of oil or 38 of water?",
    " I had hoped for better; it was loud, long and dull.",
    " def area(r):\n    return 3.14 * r * r",
)
# The relative error of a state: several times the effect of other hardware or another batch.
_TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelFingerprint(ModelDescription):
    """The hashes detect any change of a weight, and `reference_states` detect a change in how the weights are used.

    `state_hashes` covers hooks, buffers and code. It and `split_special_tokens`, which `tokenizer_hash` does not cover,
    are None and are not checked in a guard that was written without them.
    """

    parameter_checksum: int
    eos_ids: list[int]
    compute_dtype: str
    reference_prompts: list[str]
    prefix: TokenIds
    reference_states: NDArray[np.float32]  # the last layer's, at each reference prompt's last token
    state_hashes: dict[str, str] | None = None
    split_special_tokens: bool | None = None

    @staticmethod
    def from_engine(engine: Engine, prefix: TokenIds) -> ModelFingerprint:
        description = engine.source.identity
        return ModelFingerprint(
            name=description.name,
            revision=description.revision,
            weights_hash=description.weights_hash,
            tokenizer_hash=description.tokenizer_hash,
            parameter_checksum=compute_parameter_checksum(engine.model),
            eos_ids=sorted(engine.source.eos_ids),
            compute_dtype=engine.dtype,
            reference_prompts=list(REFERENCE_PROMPTS),
            prefix=prefix,
            reference_states=_compute_final_states(engine, prefix, list(REFERENCE_PROMPTS)),
            state_hashes=hash_model_state(engine.model),
            split_special_tokens=_splits_special_tokens(engine.source),
        )

    def is_reusable_for(self, source: ModelSource, compute_dtype: str, prefix: TokenIds) -> bool:
        """Whether a new guard on `source` can take this fingerprint, and so need not load the weights."""
        return (
            self.has_same_hashes(source.identity)
            and (self.name, self.compute_dtype) == (source.identity.name, compute_dtype)
            and self.split_special_tokens == _splits_special_tokens(source)
            and np.array_equal(self.prefix, prefix)
        )

    def check(self, engine: Engine) -> None:
        if difference := self._find_difference(engine):
            raise ModelMismatchError(f"the guard was calibrated on {self.name}, and this model differs in {difference}")

    def _find_difference(self, engine: Engine) -> str | None:
        source = engine.source
        if hash_tokenizer(engine.prompt_tokenizer) != self.tokenizer_hash:
            return "its tokenizer or chat template"
        if self.split_special_tokens not in (None, actual_setting := _splits_special_tokens(source)):
            return f"its tokenizer's split_special_tokens ({actual_setting}, not {self.split_special_tokens})"
        if sorted(source.eos_ids) != self.eos_ids:
            return f"its end tokens ({sorted(source.eos_ids)}, not {self.eos_ids})"
        if engine.dtype != self.compute_dtype:
            return f"its dtype ({engine.dtype}, not {self.compute_dtype})"
        has_same_files = source.loaded is None and source.identity.weights_hash == self.weights_hash
        if not has_same_files and compute_parameter_checksum(engine.model) != self.parameter_checksum:
            return "its weights"
        if self.state_hashes is not None and (
            changed_entries := self.state_hashes.items() ^ hash_model_state(engine.model).items()
        ):
            return min(changed_entries)[0]
        differences = _compute_final_states(engine, self.prefix, self.reference_prompts) - self.reference_states
        error = np.max(np.linalg.norm(differences, axis=1) / np.linalg.norm(self.reference_states, axis=1))
        if not error <= _TOLERANCES[self.compute_dtype]:
            return f"its states on the canary prompts (by {error:.1%}): check its config and adapters"
        return None


def _splits_special_tokens(source: ModelSource) -> bool:
    return bool(source.prompt_tokenizer.tokenizer.split_special_tokens)


def _compute_final_states(engine: Engine, prefix: TokenIds, texts: list[str]) -> NDArray[np.float32]:
    tokenizer = engine.prompt_tokenizer
    prompts = [np.concatenate([prefix, suffix]) for suffix in tokenizer.tokenize(texts, True)]
    prompts = tokenizer.validate_and_truncate(prompts, truncate=True)
    return engine.harvest(prompts, -1, "last", "float32", prefix=prefix).last[0].numpy()
