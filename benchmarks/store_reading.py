"""Reading a cached local store, against zarr-python on the same files.

Each store holds one layer of 2.1 GB, in parts of about 4,096 tokens as a store of all layers has them. The states are a
random model's embeddings, which are quick to harvest; nothing here is compressed, so their values do not matter.
"""

import random
import string
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import zarr

import probestore as ps
from benchmarks.common import measure_min_seconds, report_results
from probestore.harvesting import partitioner
from probestore.store import Store
from probestore.store.catalog import Catalog
from probestore.store.parts import TokenIndex, as_tensor
from probestore.store.storage import LocalStorage
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

LAYER, LAYER_BYTES, ROW_TOKENS = "embed", 2.15e9, 40


def build_benchmark_store(hidden_size: int) -> Store:
    """Kept under build/, so that a second run does not harvest again."""
    rng = random.Random(0)
    row_count = int(LAYER_BYTES / (2 * hidden_size * ROW_TOKENS))
    prompts = ["".join(rng.choices(string.ascii_letters, k=ROW_TOKENS + 2)) for _ in range(row_count)]
    model = build_tiny_model(hidden_size=hidden_size, num_hidden_layers=1, head_dim=8)
    with patch.object(partitioner, "COMPUTED_TOKENS", 4096):
        store_path = Path(f"build/store-reading-{hidden_size}.zarr")
        return ps.harvest(prompts, model, store_path, tokenizer=build_tiny_tokenizer(), layers=LAYER)


def consume_batches(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def measure_reads(store: Store) -> list[dict[str, object]]:
    manifests = [manifest for manifest in Catalog.load(LocalStorage(store.location)).part_manifests if manifest]
    arrays = [
        zarr.open_array(f"{store.location}/{manifest.arrays['activations'].path}", mode="r") for manifest in manifests
    ]
    total_bytes = sum(array.nbytes for array in arrays)
    weights, bias = torch.randn(1, store.width), torch.zeros(1)
    last_token_indices = [
        index.locate_tokens(np.arange(len(index.prefix_lengths)), index.lengths - 1)
        for index in map(TokenIndex.from_manifest, manifests)
    ]

    def compare_readers(
        case_name: str, read_store: Callable[[], object], **baselines: Callable[[], object]
    ) -> dict[str, object]:
        seconds = measure_min_seconds(read_store)
        baseline_seconds, name = min(
            (measure_min_seconds(read_baseline, 2, warm_up=False), name) for name, read_baseline in baselines.items()
        )
        rate = {} if case_name == "last tokens" else {"GB/s": total_bytes / seconds / 1e9}
        metrics = {
            "seconds": seconds,
            "best baseline": name,
            "its seconds": baseline_seconds,
            "ratio": baseline_seconds / seconds,
        }
        return {"work": case_name, "width": store.width, **metrics, **rate}

    def read_shuffled() -> None:
        consume_batches(store.token_batches(LAYER))

    return [
        compare_readers(
            "score",
            lambda: store.score(weights, bias, LAYER, tokens="all"),
            zarr_float32=lambda: [as_tensor(array[0]).float() @ weights[0] + bias for array in arrays],
            zarr_bfloat16=lambda: [as_tensor(array[0]) @ weights[0].bfloat16() + bias for array in arrays],
        ),
        compare_readers(
            "last tokens",
            lambda: store.last(LAYER),
            zarr_select=lambda: [array.oindex[0, rows] for array, rows in zip(arrays, last_token_indices, strict=True)],
            zarr_slice=lambda: [array[0][rows] for array, rows in zip(arrays, last_token_indices, strict=True)],
        ),
        compare_readers(
            "shuffled",
            read_shuffled,
            batches_in_order=lambda: consume_batches(store.token_batches(LAYER, shuffle=False)),
        ),
        compare_readers(
            "shuffled",
            read_shuffled,
            bare_chunks=lambda: [
                consume_batches(manifest.open_layer("activations").iterate_blocks()) for manifest in manifests
            ],
        ),
    ]


if __name__ == "__main__":
    hidden_sizes = [int(hidden_size) for hidden_size in sys.argv[1:]] or [576, 4096]
    report_results(
        "store_reading",
        [row for hidden_size in hidden_sizes for row in measure_reads(build_benchmark_store(hidden_size))],
    )
