"""The description of a model that stores, guards and harvests share. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelDescription:
    """The hashes identify the model. `name` and `revision` only locate it, and are in no fingerprint.

    `layer_count` and `hidden_size` are 0 if the file that the description was read from does not record them.
    """

    name: str
    revision: str | None
    weights_hash: str
    tokenizer_hash: str
    layer_count: int = 0
    hidden_size: int = 0

    def has_same_hashes(self, other: "ModelDescription") -> bool:  # noqa: UP037
        return (self.weights_hash, self.tokenizer_hash) == (other.weights_hash, other.tokenizer_hash)
