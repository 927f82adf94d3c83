"""Character offsets of tokens, computed from their ids alone."""

import json
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, decoders

Offsets = NDArray[np.int32]

_LENGTH_PRESERVING_NORMALIZERS = ({"type": "NFC"}, {"type": "Sequence", "normalizers": []})
_TRIAL_TEXT = "Two  wörds,\n\n 日本 "


class ByteOffsets:
    """In a byte-level vocabulary each token has a fixed byte count, so offsets are a cumulative sum.

    That costs far less than asking the tokenizer to track offsets and converting its tuples.
    """

    def __init__(self, backend: Tokenizer) -> None:
        vocabulary = backend.get_vocab()
        self._byte_counts = np.zeros(max(vocabulary.values()) + 1, np.int32)
        self._byte_counts[list(vocabulary.values())] = list(map(len, vocabulary))
        for token_id, token in backend.get_added_tokens_decoder().items():
            self._byte_counts[token_id] = len(token.content.encode())

    @classmethod
    def create(cls, backend: Tokenizer) -> "ByteOffsets | None":  # noqa: UP037
        """None unless the tokens of `backend` spell their text byte for byte."""
        normalizer = backend.normalizer and json.loads(backend.normalizer.__getstate__())
        if not isinstance(backend.decoder, decoders.ByteLevel):
            return None
        if normalizer and normalizer not in _LENGTH_PRESERVING_NORMALIZERS:
            return None
        byte_offsets = cls(backend)
        trial_ids = np.array(backend.encode(_TRIAL_TEXT, add_special_tokens=False).ids, np.int32)
        return None if byte_offsets.compute_offsets(trial_ids, _TRIAL_TEXT) is None else byte_offsets

    def compute_offsets(
        self, ids: NDArray[np.int32], text: str, prepended_count: int = 0, appended_count: int = 0
    ) -> Offsets | None:
        """None if the byte counts of `ids`, without those that the tokenizer added, do not sum to that of `text`."""
        byte_counts = self._byte_counts.take(ids, mode="clip")
        byte_counts[:prepended_count] = byte_counts[len(ids) - appended_count :] = 0
        offsets = np.empty((len(ids), 2), np.int32)
        starts, ends = offsets.T
        np.add.accumulate(byte_counts, out=ends)
        np.subtract(ends, byte_counts, out=starts)
        encoded = text.encode()
        if (ends[-1] if len(ids) else 0) != len(encoded):
            return None
        if len(encoded) != len(text):
            is_first_byte = (np.frombuffer(encoded + b" ", np.uint8) & 0xC0) != 0x80
            character_indices = np.cumsum(is_first_byte, dtype=np.int32) - 1
            starts[:] = character_indices[starts]
            ends[:] = character_indices[ends] + ~is_first_byte[ends]
        return offsets


def get_encoding_offsets(encoding: Encoding) -> Offsets:
    return np.fromiter(chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding)).reshape(-1, 2)


def compute_decoded_offsets(backend: Tokenizer, ids: NDArray[np.int32], text: str) -> Offsets:
    """The range of each of `ids` in `text`, their decoding. Tokens that decode only together share one range."""
    offsets = np.empty((len(ids), 2), np.int32)
    stream, first_pending, start = decoders.DecodeStream(skip_special_tokens=False), 0, 0
    for index, token_id in enumerate(ids.tolist()):
        try:
            piece = stream.step(backend, token_id)
        except Exception:  # The library's only error type. Invalid UTF-8 can change text that was already returned.
            break
        if piece is not None:
            end = min(start + len(piece), len(text))
            offsets[first_pending : index + 1] = start, end
            first_pending, start = index + 1, end
    offsets[first_pending:] = start, len(text)
    return offsets
