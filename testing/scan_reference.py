"""Quantiles and top tokens by sorting the scores of every row, and stores on which to compare them."""

import numpy as np
import torch

from testing.synthetic_stores import write_synthetic_store

HIDDEN_SIZE, PREFIX = 8, [3, 1, 2]
QUANTILES = [0, 0.125, 0.5, 0.96875, 1]  # exact in binary, for NumPy


def generate_probes(probe_count=3, hidden_size=HIDDEN_SIZE):
    """Integers, whose products add exactly on any device and give many equal scores."""
    generator = torch.Generator().manual_seed(0)
    shapes = (probe_count, hidden_size), (probe_count,)
    return [torch.randint(-3, 4, shape, generator=generator).float() for shape in shapes]


def write_branching_store(location, part_count, **options):
    """The same 90 rows for any `part_count`. They share beginnings, repeat, and contain one another."""
    rng = np.random.default_rng(0)
    token_ids = [PREFIX[: rng.choice([1, 3, 3])] + rng.integers(3, size=rng.integers(8)).tolist() for _ in range(90)]
    embeddings = rng.integers(100, size=(4, 10, HIDDEN_SIZE))

    def compute_activations(index):
        activations = np.empty((len(index.token_ids), HIDDEN_SIZE))
        for tokens in map(index.locate_row, range(len(index.lengths))):
            activations[tokens] = embeddings[index.token_ids[tokens], np.arange(len(tokens))].cumsum(0) % 9 - 4
        return torch.from_numpy(activations)

    rows_by_part = np.array_split(rng.permutation(90), part_count)
    return write_synthetic_store(location, token_ids, rows_by_part, compute_activations, HIDDEN_SIZE, PREFIX, **options)


def sort_tokens(store, probes, layer, k, rows=None, own=False, context_tokens=16, is_causal=True):
    """Returns the scores at QUANTILES, and the top tokens as a list of dictionaries."""
    scores, tokens = store.score(*probes, layer, tokens="all", device="cpu"), []
    for row in range(len(store)) if rows is None else rows:
        ids, texts = tuple(store.token_ids(row).tolist()), store.token_texts(row)
        for position, token_scores in enumerate(scores[row].tolist()):
            if position >= len(ids) - (len(store.token_ids(row, own=True)) if own else len(ids)):
                context = "".join(texts[max(position - context_tokens, 0) : position + 1])
                fields = {"row": row, "position": position, "token": texts[position], "context": context}
                tokens.append((token_scores, (position, ids[: position + 1] if is_causal else ids), fields))
    top_tokens = []
    for probe in range(len(probes[0])):
        by_key = {}
        for token_scores, key, fields in sorted(tokens, key=lambda t: (-t[0][probe], t[2]["row"], t[2]["position"])):
            by_key.setdefault(key, {"probe": probe, "score": token_scores[probe]} | fields)
        top_tokens += list(by_key.values())[:k]
    all_scores = np.array([token[0] for token in tokens], np.float32)
    return np.quantile(all_scores, QUANTILES, axis=0, method="inverted_cdf").tolist(), top_tokens


def scan_tokens(store, probes, layer, k, **options):
    """`Store.scan_scores`, in the form of `sort_tokens`."""
    quantiles, table = store.scan_scores(*probes, layer=layer, quantiles=QUANTILES, k=k, **options)
    return quantiles.tolist(), table.to_pylist()
