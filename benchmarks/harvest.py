"""Harvest every layer and token to disk: `ps.harvest` against its peers, and against the matrix-product rate.

Models are loaded beforehand on both sides. probestore's time includes tokenising, checksums and flushing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import probestore as ps
from benchmarks.common import report_results
from benchmarks.workloads import Workload, create_parser, load_engine
from probestore.data import read_rows
from probestore.engine import Engine, PrefixTrie, SamplingParams
from probestore.engine.cpu_layers import replace_cpu_layers

PEERS = {
    "transformers_hooks": "transformers, length-sorted batches",
    "transformer_lens": "TransformerLens",
    "nnsight": "nnsight",
    "transformers_prefix_cache": "transformers, prefix cache reused by hand",
}


def measure_matrix_rate(engine: Engine, prepacked: bool) -> float:
    """Operations a second, kept up for 0.2 s or more, in the model's own largest product or a square one."""
    config, dtype, rates = engine.model.config, engine.model.dtype, []
    for rows, inner, outer in [(1024, config.hidden_size, config.intermediate_size), (2048, 2048, 2048)]:
        layer, x = torch.nn.Linear(inner, outer, bias=False, dtype=dtype), torch.randn(rows, inner).to(dtype)
        if prepacked:
            replace_cpu_layers(layer)
        with torch.inference_mode():
            layer(x)
            calls, seconds = timeit.Timer(partial(layer, x)).autorange()
        rates.append(2 * rows * inner * outer * calls / seconds)
    return max(rates)


def count_operations(engine: Engine, workload: Workload) -> float:
    """Weights and attention, on distinct tokens."""
    config, sequences = engine.model.config, PrefixTrie(workload.ids).sequences
    weights = sum(item.numel() for item in engine.model.get_decoder().layers.parameters() if item.ndim == 2)
    keys_seen = sum(sum(range(sequence.shared_length + 1, len(sequence.ids) + 1)) for sequence in sequences)
    return 2 * weights * workload.distinct_tokens + 4 * keys_seen * config.hidden_size * engine.n_layers


def measure_probestore(engine: Engine, workload: Workload) -> dict[str, Any]:
    """The quicker of two harvests. A shared machine's rate wanders, so it is measured before and after each."""
    times, products = [], [[measure_matrix_rate(engine, prepacked) for prepacked in (False, True)]]
    for _ in range(2):
        engine.generate(["Another prompt, so that no prefix is kept."], SamplingParams(1))
        with tempfile.TemporaryDirectory() as directory:
            start = time.perf_counter()
            store = ps.harvest(workload.prompts, engine, f"{directory}/store.zarr")
            times.append(time.perf_counter() - start)
            size = sum(file.stat().st_size for file in Path(directory).rglob("*") if file.is_file())
        products.append([measure_matrix_rate(engine, prepacked) for prepacked in (False, True)])
    torch_rate, own_rate = np.mean(products[np.argmin(times) :][:2], axis=0)
    token_bytes, rate = engine.n_layers * store.width * 2, count_operations(engine, workload) / min(times)
    return {
        "route": "probestore",
        "rows timed": len(workload.ids),
        "prompts/s": len(workload.ids) / min(times),
        "GFLOP/s": rate / 1e9,
        "of torch's product": rate / torch_rate,
        "of the engine's": rate / own_rate,
        "disk / distinct": (size - len(workload.ids) * token_bytes) / (workload.distinct_tokens * token_bytes),
    }


def measure_peer(name: str, engine: Engine, workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    is_cheap = name == "transformers_prefix_cache" or not len(workload.prefix)
    timed_workload = workload if is_cheap else workload.sample(options.peer_rows)
    job = {"peer": name, "model": options.model, "dtype": engine.dtype, "threads": options.threads}
    job |= {"ids": [item.tolist() for item in timed_workload.ids], "shared": len(workload.prefix)}
    job["batches"] = (8, 16, 32) if is_cheap else (1, 2, 4)
    python = sys.executable if name.startswith("transformers_") else options.peers_python
    command = [python, "-m", "benchmarks.harvest_peers"]
    process = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(f"{name} failed:\n{process.stderr[-2000:]}")
    timing = json.loads(process.stdout.splitlines()[-1])
    rows = len(timed_workload.ids)
    return {
        "route": f"{PEERS[name]} (batch {timing['batch']})",
        "rows timed": rows,
        "prompts/s": rows / timing["seconds"],
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--recipe", default="cot-sentiment", help='a built-in recipe, or "none" for bare texts')
    parser.add_argument("--file", default="sentiment-newsmtsc.jsonl")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--peer-rows", type=int, default=256, help="rows for the peers that share nothing")
    parser.add_argument("--peers-python", default=".venv-peers/bin/python")
    options = parser.parse_args()
    engine, file = load_engine(options), options.data / options.file
    if options.recipe == "none":
        texts = read_rows(file, options.rows)["text"].to_pylist()
        workload = Workload(texts, engine.prompt_tokenizer.encode(texts), SamplingParams())
    else:
        workload = Workload.few_shot(engine, options.recipe, file, options.rows)
    rows = [measure_probestore(engine, workload)]
    rows += [
        measure_peer(name, engine, workload, options)
        for name in options.peers
        if len(workload.prefix) or "cache" not in name
    ]
    for row in rows[1:]:
        row["probestore is"] = f"{rows[0]['prompts/s'] / row['prompts/s']:.2f}x"
    print(f"{workload.describe()}; all / distinct tokens = {workload.tokens / workload.distinct_tokens:.2f}")
    report_results(f"harvest-{Path(options.model).name}-{engine.dtype}-{options.recipe}", rows)


if __name__ == "__main__":
    main()
