"""Real prompts for the engine's benchmarks. The directory of evaluation data is given with --data."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch

from probestore.data import load_recipe, read_rows
from probestore.engine import Engine, PrefixTrie, SamplingParams, common_length
from probestore.models.source import ModelSource
from probestore.models.tokenizer import Prompt, TokenIds
from probestore.recipes.preparation import prepare_recipe


def create_parser(description: str | None, rows: int = 256) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rows", type=int, default=rows)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    return parser


def load_engine(options: argparse.Namespace) -> Engine:
    torch.set_num_threads(options.threads)
    return Engine(ModelSource(options.model), options.dtype, "cpu")


@dataclass(frozen=True)
class Workload:
    prompts: list[Prompt]
    ids: list[TokenIds]
    params: SamplingParams

    @staticmethod
    def few_shot(engine: Engine, recipe_name: str, file: Path, rows: int) -> Workload:
        recipe, table = prepare_recipe(load_recipe(recipe_name), read_rows(file))
        prompts = recipe.build_prompt_template().render(table.slice(0, rows))
        params = SamplingParams(recipe.decoding.max_new_tokens, recipe.decoding.stop)
        return Workload(prompts, engine.prompt_tokenizer.encode(prompts), params)

    @staticmethod
    def unshared(engine: Engine, file: Path, rows: int) -> Workload:
        """Each text's first half, continued to the end of its sentence: outputs of very uneven length."""
        words = [text.split() for text in read_rows(file, rows)["text"].to_pylist()]
        prompts: list[Prompt] = [" ".join(text[: len(text) // 2 + 1]) for text in words]
        return Workload(prompts, engine.prompt_tokenizer.encode(prompts), SamplingParams(96, r"[.!?\n]"))

    @property
    def prefix(self) -> TokenIds:
        return self.ids[0][: min(common_length(self.ids[0][:-1], ids_of_row[:-1]) for ids_of_row in self.ids)]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))

    @property
    def distinct_tokens(self) -> int:
        return len(PrefixTrie(self.ids).token_ids)

    def sample(self, rows: int) -> Workload:
        """Rows spread evenly over the lengths, for baselines that are too slow to run on all."""
        by_length = sorted(range(len(self.ids)), key=lambda row: len(self.ids[row]))
        rows = min(rows, len(by_length))
        indices = [by_length[(2 * index + 1) * len(by_length) // (2 * rows)] for index in range(rows)]
        return Workload([self.prompts[row] for row in indices], [self.ids[row] for row in indices], self.params)

    def describe(self) -> str:
        shared = len(self.prefix)
        return f"{len(self.ids)} prompts, {shared} shared + {self.tokens / len(self.ids) - shared:.0f} own tokens"
