import json
import runpy
from compression import zstd
from pathlib import Path

import pytest
import torch

from testing.store_helpers import generate_reviews


@pytest.mark.slow
def test_sparse_autoencoder_learns_from_sharded_corpus(tiny_model_directory, tmp_path, small_parts):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sparse_autoencoder.py"))
    for shard in range(3):
        lines = (json.dumps({"text": " ".join(generate_reviews(5, 10 * shard + row))}) + "\n" for row in range(6))
        (tmp_path / f"shard-{shard}.jsonl.zst").write_bytes(zstd.compress("".join(lines).encode()))
    store = example["harvest_corpus"](
        f"{tmp_path}/*.jsonl.zst", tiny_model_directory, str(tmp_path / "store"), window=64
    )
    assert (store.settings.store_dtype, store.widths, store.lengths().max()) == ("int8", {"mlp_output": 32}, 64)
    assert set(store.records["document_index"].to_pylist()) == set(range(18))
    torch.manual_seed(0)
    _, losses = example["train_autoencoder"](store, epoch_count=5, batch_size=128)
    assert losses[0] > 0.9 and max(losses[-10:]) < 0.4
