"""Harvesting a corpus: `python -m benchmarks.corpus scaling [MEGABYTES]`, or the same with `windows [COUNT]`.

scaling  a corpus of MEGABYTES (2,000) against a tenth of it, each in a new process; then a resume of the finished store
windows  one layer of COUNT (8) windows of 1,024 tokens, to disk, against plain hooks and against the engine alone
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import probestore as ps
from benchmarks.common import measure_min_seconds, report_results
from probestore.engine import Engine
from probestore.models.source import ModelSource

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_BYTES = 10_000  # of which the text is a tenth
WINDOW, WINDOW_LAYER = 1024, 5
BASELINE_BATCH_SIZES = (1, 4)


def generate_text(words: np.ndarray, rng: np.random.Generator, word_count: int) -> str:
    return " ".join(words[rng.integers(len(words), size=word_count)])


def list_words() -> np.ndarray:
    """Words that are one token each."""
    tokens = AutoTokenizer.from_pretrained(MODEL_NAME).convert_ids_to_tokens(range(12_000))
    return np.array(
        [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()], object
    )


def write_corpus(path: Path, row_count: int) -> None:
    words, rng = list_words(), np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(row_count):
            text = generate_text(words, rng, ROW_BYTES // 40)[: ROW_BYTES // 10]
            file.write(f'{{"text": "{text}", "unused": "{rng.bytes((ROW_BYTES - len(text) - 27) // 2).hex()}"}}\n')


def save_tiny_model(directory: Path) -> None:
    """One block of width 32, with SmolLM2's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def time_harvest(corpus: Path, model: Path) -> tuple[float, float]:
    """Seconds, and this process's peak memory in GB. It is the one worker too."""
    start = time.perf_counter()
    assert ps.harvest(corpus, model, corpus.with_suffix(".zarr"), tokens="last", workers=1, device="cpu").finished
    seconds = time.perf_counter() - start
    # Unlike `ru_maxrss`, VmHWM is not inherited from the parent process.
    return seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def time_tokenizer(corpus: Path, model: Path) -> float:
    backend = ModelSource(model).prompt_tokenizer.backend
    with corpus.open() as file:
        texts = [json.loads(line)["text"] for line in file]
    start = time.perf_counter()
    for first_row in range(0, len(texts), 2048):
        [encoding.ids for encoding in backend.encode_batch_fast(texts[first_row : first_row + 2048])]
    return time.perf_counter() - start


def call_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_scaling(directory: Path, megabytes: int = 2000) -> list[dict[str, Any]]:
    model, small_corpus, large_corpus = directory / "model", directory / "small.jsonl", directory / "large.jsonl"
    save_tiny_model(model)
    rows: list[dict[str, Any]] = []
    for corpus, size in ((small_corpus, megabytes // 10), (large_corpus, megabytes)):
        write_corpus(corpus, size * 10**6 // ROW_BYTES)
        launch_time = time.time()
        seconds, peak_gigabytes = call_in_new_process(time_harvest, corpus, model)
        first_part_seconds = (corpus.with_suffix(".zarr") / "part-000000/zarr.json").stat().st_mtime - launch_time
        rows.append(
            {"work": f"{size:,} MB", "seconds": seconds, "peak GB": peak_gigabytes, "first part s": first_part_seconds}
        )
    small, large = rows
    large |= {"time ratio": large["seconds"] / small["seconds"], "memory ratio": large["peak GB"] / small["peak GB"]}
    tokenizer_seconds = 10 * time_tokenizer(small_corpus, model)
    ps.harvest(small_corpus, model, small_corpus.with_suffix(".zarr"), tokens="last")  # imports what a harvest needs
    resume_seconds, _ = time_harvest(large_corpus, model)
    return [
        *rows,
        {"work": "tokenising its text (a tenth, scaled)", "seconds": tokenizer_seconds},
        {"work": "resuming it when finished", "seconds": resume_seconds, "speedup": tokenizer_seconds / resume_seconds},
    ]


class LayerReachedError(Exception):
    pass


@torch.inference_mode()
def harvest_with_hooks(model: Any, tokenizer: Any, texts: list[str], batch_size: int, directory: Path) -> None:
    """Every document fills its windows, so nothing is padded. The files are not flushed."""
    body = torch.tensor(tokenizer(texts, verbose=False)["input_ids"]).view(-1, WINDOW - 1)
    windows, states = torch.nn.functional.pad(body, (1, 0), value=tokenizer.bos_token_id), []

    def save_and_stop(module: Any, inputs: Any, output: torch.Tensor) -> None:
        states.append(output)
        raise LayerReachedError

    with model.layers[WINDOW_LAYER].register_forward_hook(save_and_stop):
        for index, batch in enumerate(windows.split(batch_size)):
            with suppress(LayerReachedError):
                model(batch, use_cache=False)
            save_file({"states": states.pop().bfloat16()}, directory / f"{index}.safetensors")


def measure_windows(directory: Path, window_count: int = 8) -> list[dict[str, Any]]:
    """Documents have two windows each. Models are loaded beforehand on all sides."""
    engine, words, rng = Engine(MODEL_NAME), list_words(), np.random.default_rng(0)
    model = AutoModel.from_pretrained(MODEL_NAME, dtype=getattr(torch, engine.dtype))
    tokenizer = engine.prompt_tokenizer.tokenizer
    texts = [" " + generate_text(words, rng, 2 * (WINDOW - 1)) for _ in range(window_count // 2)]

    def harvest_store() -> None:
        with TemporaryDirectory(dir=directory, delete=False) as location:
            ps.harvest(texts, engine, location, window=WINDOW, layers=[WINDOW_LAYER])

    def run_engine() -> None:
        for call in spy.call_args_list:
            engine.harvest(*call.args, **call.kwargs)

    with patch.object(engine, "harvest", wraps=engine.harvest) as spy:
        harvest_store()
    methods = {"ps.harvest": harvest_store, "the engine alone": run_engine} | {
        f"hooks, batches of {size}": lambda size=size: harvest_with_hooks(model, tokenizer, texts, size, directory)
        for size in BASELINE_BATCH_SIZES
    }
    rounds = [[measure_min_seconds(method, repeats=1, warm_up=False) for method in methods.values()] for _ in range(3)]
    seconds = np.min(rounds, axis=0).tolist()
    return [
        {
            "work": name,
            "seconds": value,
            "tokens/s": window_count * WINDOW / value,
            "probestore / this": seconds[0] / value,
        }
        for name, value in zip(methods, seconds, strict=True)
    ]


if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or ["windows"]
    Path("build").mkdir(exist_ok=True)
    with TemporaryDirectory(dir="build") as temporary_directory:
        measure = {"scaling": measure_scaling, "windows": measure_windows}[name]
        report_results(f"corpus_{name}", measure(Path(temporary_directory), *map(int, arguments)))
