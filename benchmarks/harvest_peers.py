"""The baselines of benchmarks.harvest. It imports nothing of probestore, so it runs in the peers' environment.

Each takes length-sorted batches, keeps every block's output for every token, computes no logits, and saves each batch
as bfloat16 safetensors, without flushing. Reads a job as JSON on standard input, and prints its timing as JSON.
"""

import copy
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

# Padding goes on the right, where causal attention needs no mask.
Forward = Callable[[torch.Tensor], list[torch.Tensor]]


def transformers_hooks(job: dict[str, Any]) -> Forward:
    model, states = _load_hooked_model(job)

    def forward(ids: torch.Tensor) -> list[torch.Tensor]:
        states.clear()
        model(ids, use_cache=False)
        return states

    return forward


def transformers_prefix_cache(job: dict[str, Any]) -> Forward:
    """The shared prefix is run once, and its cache is copied for each batch. Only own tokens are saved."""
    (model, states), shared = _load_hooked_model(job), job["shared"]
    prefix = model(torch.tensor([job["ids"][0][:shared]]), use_cache=True).past_key_values

    def forward(ids: torch.Tensor) -> list[torch.Tensor]:
        states.clear()
        cache = copy.deepcopy(prefix)
        cache.batch_repeat_interleave(len(ids))
        model(ids[:, shared:], past_key_values=cache, use_cache=True)
        return states

    return forward


def transformer_lens(job: dict[str, Any]) -> Forward:
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(job["model"], dtype=getattr(torch, job["dtype"]), device="cpu")
    names = [f"blocks.{layer}.hook_out" for layer in range(model.cfg.n_layers)]

    def forward(ids: torch.Tensor) -> list[torch.Tensor]:
        _, cache = model.run_with_cache(ids, prepend_bos=False, stop_at_layer=len(names), names_filter=names)
        return [cache[name] for name in names]

    return forward


def nnsight(job: dict[str, Any]) -> Forward:
    from nnsight import TransformersModel

    model = TransformersModel(job["model"], dispatch=True, dtype=getattr(torch, job["dtype"]))

    def forward(ids: torch.Tensor) -> list[torch.Tensor]:
        states = []
        with model.trace(ids, use_cache=False) as tracer:
            for block in model.model.layers:
                states.append(block.output)
            tracer.stop()
        return states

    return forward


def _load_hooked_model(job: dict[str, Any]) -> tuple[Any, list[torch.Tensor]]:
    model, states = AutoModel.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"])), []
    for block in model.layers:
        block.register_forward_hook(lambda _, __, output: states.append(output))
    return model, states


def seconds(forward: Forward, rows: list[list[int]], batch: int) -> float:
    rows = sorted(rows, key=len)
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        for first in range(0, len(rows), batch):
            ids = pad_sequence([torch.tensor(row) for row in rows[first : first + batch]], batch_first=True)
            states = {str(layer): hidden.bfloat16().contiguous() for layer, hidden in enumerate(forward(ids))}
            assert len(states) > 1
            save_file(states, Path(directory, f"{first}.safetensors"))
        return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    job = json.load(sys.stdin)
    torch.set_num_threads(job["threads"])
    forward = globals()[job["peer"]](job)
    # The batch size is tried on rows of one length, as neighbours in a large sorted file are.
    trial = [sorted(job["ids"], key=len)[len(job["ids"]) // 2]] * max(job["batches"])
    seconds(forward, trial[:2], 1)
    batch = min(job["batches"], key=lambda size: seconds(forward, trial, size))
    print(json.dumps({"seconds": seconds(forward, job["ids"], batch), "batch": batch}))


if __name__ == "__main__":
    main()
