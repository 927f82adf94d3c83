"""Each token's character range and role. They are stored once for each distinct token, with a list of exceptions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from probestore.errors import InvalidInputError
from probestore.prompt_types import ROLE_CODES, TokenizedPrompt
from probestore.store.format import ANNOTATIONS_ARRAY
from probestore.store.manifests import Manifest

if TYPE_CHECKING:
    from probestore.store.parts import TokenIndex

START_COLUMN, END_COLUMN, ROLE_COLUMN = range(3)


@dataclass(frozen=True)
class TokenAnnotations:
    """`values` is int32 [distinct tokens, 3]: start, end and role code, in the first row that has the token.

    `exceptions` is int32 [count, 5], sorted: row, position, start, end and role code, wherever a later row differs.
    Rows share a token whenever their ids agree up to it, even if truncation or normalization makes their texts differ.
    """

    values: np.ndarray
    exceptions: np.ndarray

    @staticmethod
    def build(index: TokenIndex, prompts: Iterable[TokenizedPrompt]) -> TokenAnnotations:
        """`prompts` has an entry for each row of `index`, without its generated tokens."""
        values, is_set = np.zeros((len(index.token_ids), 3), np.int32), np.zeros(len(index.token_ids), bool)
        exceptions = [np.empty((0, 5), np.int32)]
        spans, span_offsets = index.spans.tolist(), index.span_offsets.tolist()
        for row, prompt in enumerate(prompts):
            row_values, position = np.column_stack([prompt.offsets, prompt.roles]), 0
            for start, length in spans[span_offsets[row] : span_offsets[row + 1]]:
                expected = row_values[position : position + length]
                tokens = slice(start, start + len(expected))
                if not is_set[tokens].all():
                    np.copyto(values[tokens], expected, where=~is_set[tokens, None])
                    is_set[tokens] = True
                if values[tokens].tobytes() != expected.tobytes():
                    positions = position + np.flatnonzero((values[tokens] != expected).any(axis=1))
                    exceptions.append(np.column_stack([np.full(len(positions), row), positions, row_values[positions]]))
                position += length
        return TokenAnnotations(values, np.concatenate(exceptions, dtype=np.int32))

    def to_array(self) -> np.ndarray:
        """Gaps and lengths are small, so they compress far better than starts and ends."""
        starts, ends, roles = self.values.T
        gaps = starts - np.concatenate([[0], ends[:-1]])
        return np.concatenate([gaps, ends - starts, roles, self.exceptions.ravel()], dtype=np.int32)

    @staticmethod
    def from_manifest(manifest: Manifest) -> TokenAnnotations:
        if ANNOTATIONS_ARRAY not in manifest.arrays:
            raise InvalidInputError(
                f"{manifest.name} of {manifest.storage.location} has no token roles or offsets, because it was "
                "written in store format 1: harvest the rows again into a new store"
            )
        boundaries = manifest.part.distinct_token_count * np.arange(1, 4)
        gaps, lengths, roles, exceptions = np.split(manifest.open_layer(ANNOTATIONS_ARRAY).read_all(), boundaries)
        ends = np.cumsum(gaps + lengths, dtype=np.int32)
        return TokenAnnotations(np.column_stack([ends - lengths, ends, roles]), exceptions.reshape(-1, 5))

    def get_row(self, index: TokenIndex, row: int) -> np.ndarray:
        """[tokens, 3] for one row. Generated tokens have an empty range, at the end of the prompt's last token."""
        result = self.values[index.locate_row(row)]
        exceptions = self.exceptions[slice(*self.exceptions[:, 0].searchsorted(np.array([row, row + 1], np.int32)))]
        result[exceptions[:, 1]] = exceptions[:, 2:]
        prompt_length = len(result) - (0 if index.generated_counts is None else index.generated_counts[row])
        prompt_end = result[prompt_length - 1, END_COLUMN]
        result[prompt_length:] = prompt_end, prompt_end, ROLE_CODES["completion"]
        return result


def get_role_code(role: str) -> int:
    if role not in ROLE_CODES:
        raise InvalidInputError(f"role must be one of {', '.join(ROLE_CODES)}, not {role!r}")
    return ROLE_CODES[role]


def locate_role_tokens(
    manifest: Manifest, index: TokenIndex, rows: np.ndarray, role: str
) -> tuple[np.ndarray, np.ndarray]:
    """As `index.locate_rows`, for the tokens that have `role`."""
    role_code, annotations = get_role_code(role), TokenAnnotations.from_manifest(manifest)
    token_indices = [
        index.locate_tokens(row, np.flatnonzero(annotations.get_row(index, row)[:, ROLE_COLUMN] == role_code))
        for row in rows.tolist()
    ]
    token_counts = np.array(list(map(len, token_indices)))
    return np.concatenate(token_indices), np.cumsum(token_counts) - token_counts
