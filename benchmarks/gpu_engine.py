"""The engine on a GPU, with random weights in the shape of Llama-3.1-8B. It needs no download, Ray or Zarr."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

from benchmarks.common import measure_min_seconds, report_results
from probestore.engine import EarlyExitHook, Engine, SamplingParams
from probestore.guard import ExitHead
from probestore.models.source import ModelSource
from probestore.models.tokenizer import TokenIds
from probestore.probes import LinearProbe
from testing.tiny_models import build_tiny_tokenizer

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
PREFIX_LENGTH, SUFFIX_LENGTH, NEW_TOKEN_COUNT = 300, 40, 32
Row = dict[str, Any]
RNG = np.random.default_rng(0)


def draw_ids(length: int) -> TokenIds:
    return RNG.integers(3, 100_000, length, dtype=np.int32)


def draw_few_shot_prompts(prefix: TokenIds, row_count: int) -> list[TokenIds]:
    return [np.concatenate([prefix, draw_ids(SUFFIX_LENGTH)]) for _ in range(row_count)]


def measure_seconds(function: Callable[[], object], repeats: int = 2, warm_up: bool = True) -> float:
    return measure_min_seconds(lambda: (function(), torch.cuda.synchronize()), repeats, warm_up)


def measure_prefill(engine: Engine) -> Iterator[Row]:
    """Distinct tokens to host memory, against a second of large matrix products."""
    left = torch.randn(8192, 8192, device=engine.device, dtype=engine.model.dtype)
    matrix_rate = 600 * 2 * 8192**3 / measure_seconds(lambda: [left @ left is None for _ in range(600)], 1)
    flops_per_token = 2 * sum(parameter.numel() for parameter in engine.model.get_decoder().layers.parameters())
    prompts = [draw_ids(512) for _ in range(64)]
    for name, layers in (("the last layer", -1), ("all layers", "all")):
        token_rate = 64 * 512 / measure_seconds(lambda layers=layers: engine.harvest(prompts, layers))
        fraction = token_rate * flops_per_token / matrix_rate
        yield {"work": f"prefill, {name} stored", "tokens/s": token_rate, "share of the matrix rate": fraction}


def measure_decode_step(engine: Engine, row_count: int, params: SamplingParams, hook: Any = None) -> float:
    """The mean of a run's decode steps, in milliseconds, for the second of two runs."""
    prefix = draw_ids(PREFIX_LENGTH)
    for _ in range(2):
        for ids in draw_few_shot_prompts(prefix, row_count):
            engine.add_request(ids, params, hook)
        seconds = []
        while engine.has_unfinished_requests:
            start = time.perf_counter()
            assert not any(request.error for request in engine.step())
            seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.mean(seconds[1:])


def measure_decoding(engine: Engine) -> Iterator[Row]:
    greedy = SamplingParams(NEW_TOKEN_COUNT)
    for row_count in (1, 32, 256):
        yield {"work": f"decode step, {row_count} rows", "ms": (ms := measure_decode_step(engine, row_count, greedy))}
    weights = RNG.normal(size=(1, SHAPE["hidden_size"])).astype(np.float32)
    scorer = ExitHead(LinearProbe(weights, np.zeros(1, np.float32), (0, 1)), engine.n_layers // 2, "bfloat16", None)
    exit_layers = dict.fromkeys((0, 4, 8, 16), scorer.layer)
    hook = EarlyExitHook(exit_layers, lambda _, __, states: (scorer.score_states(states)[1] == np.inf).tolist())
    for name, params, guard in (
        ("a guard at tokens 4, 8 and 16", greedy, hook),
        ("temperature 0.7", SamplingParams(NEW_TOKEN_COUNT, temperature=0.7), None),
        ("top-p 0.9", SamplingParams(NEW_TOKEN_COUNT, temperature=0.7, top_p=0.9), None),
    ):
        other_ms = measure_decode_step(engine, 256, params, guard)
        yield {"work": f"decode step, 256 rows, {name}", "ms": other_ms, "extra time": other_ms / ms - 1}


def measure_labelling(engine: Engine, with_baselines: bool) -> Iterator[Row]:
    prefix = draw_ids(PREFIX_LENGTH)
    params, prompts = SamplingParams(NEW_TOKEN_COUNT), draw_few_shot_prompts(prefix, 256)
    seconds = measure_seconds(lambda: engine.harvest(prompts, tokens="last", params=params, prefix=prefix))
    yield {"work": "few-shot labelling, 256 rows", "prompts/s": len(prompts) / seconds}
    batch, model = torch.tensor(np.stack(prompts), dtype=torch.int64, device=engine.device), engine.model
    config = GenerationConfig(max_new_tokens=NEW_TOKEN_COUNT, do_sample=False, eos_token_id=-1, pad_token_id=0)
    baselines = {
        "generate": lambda: model.generate(batch, config, attention_mask=torch.ones_like(batch)),
        "generate_batch": lambda: model.generate_batch(batch.tolist(), config, progress_bar=False),
    }
    for name, baseline in baselines.items() if with_baselines else ():
        torch.cuda.empty_cache()
        baseline_seconds = measure_seconds(baseline, 1)
        yield {"work": name, "prompts/s": len(prompts) / baseline_seconds, "probestore is": baseline_seconds / seconds}


def build_engine(layer_count: int) -> Engine:
    config = LlamaConfig(**SHAPE, num_hidden_layers=layer_count, vocab_size=128256, max_position_embeddings=8192)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return Engine(ModelSource(model, build_tiny_tokenizer()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--no-baselines", action="store_true")
    options = parser.parse_args()
    engine = build_engine(options.layers)
    for name in ("eager", "compiled"):
        if name == "compiled":
            print(f"compiling took {measure_seconds(engine.compile, 1, warm_up=False):.0f} s")
        rows = []
        with_baselines = name == "compiled" and not options.no_baselines
        try:
            for measurements in (
                measure_prefill(engine),
                measure_decoding(engine),
                measure_labelling(engine, with_baselines),
            ):
                for row in measurements:
                    rows.append(row)
        finally:
            report_results(f"gpu-engine-{name}", rows)


if __name__ == "__main__":
    main()
