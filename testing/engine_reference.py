"""The slow twin of the engine: one prompt, the model's own forward pass, no cache."""

import numpy as np
import torch

from probestore.engine import Engine
from probestore.engine.scheduler_config import SchedulerConfig
from probestore.engine.varlen_executor import VarlenExecutor
from probestore.models.hook_points import find_blocks
from probestore.models.source import ModelSource
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer


def build_tiny_engine(kind="llama", **settings):
    return Engine(ModelSource(build_tiny_model(kind, **settings), build_tiny_tokenizer()), device="cpu")


def configure_scheduler(engine, token_count=1024, sequence_count=256, slot_count=4096, **options):
    """Start again with an empty cache, whose slots hold NaN so that a key that was never computed shows."""
    runner = engine.varlen_executor.runner
    options.setdefault("max_copied_token_count", 2 if runner.cascade_windows else 0)
    engine.varlen_executor = VarlenExecutor(runner, SchedulerConfig(token_count, sequence_count, slot_count, **options))
    with torch.inference_mode():
        for pair in runner.kv_cache.tensors:
            for tensor in pair:
                tensor.fill_(torch.nan)
    return engine


def count_tokens(module):
    """A list that gets the number of tokens in each call of the module."""
    counts = []
    module.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1]))
    return counts


def to_token_ids(*rows):
    return [np.array(row, dtype=np.int32) for row in rows]


@torch.inference_mode()
def run_plain_pass(model, ids):
    """States [embed and each block, tokens, width], and the last token's logits."""
    states = []
    blocks = find_blocks(model)
    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: states.append(args[0][0].clone()))]
    for block in blocks:
        keep_output = lambda _, __, out: states.append((out[0] if isinstance(out, tuple) else out)[0].clone())  # noqa: E731
        hooks.append(block.register_forward_hook(keep_output))
    logits = model(torch.tensor([list(map(int, ids))], device=model.device), use_cache=False).logits[0, -1]
    for hook in hooks:
        hook.remove()
    return torch.stack(states).float().cpu(), logits.float().cpu()


def get_row_token_indices(harvest, row):
    spans = harvest.spans[harvest.span_offsets[row] : harvest.span_offsets[row + 1]]
    return np.concatenate([np.arange(start, start + length) for start, length in spans])


def assert_matches_plain(engine, rows, harvest, tolerance=1e-4):
    """Every state, and every generated token but for near-ties."""
    for row, ids in enumerate(rows):
        tokens = get_row_token_indices(harvest, row)
        assert harvest.token_ids[tokens].tolist() == ids.tolist()
        expected, _ = run_plain_pass(engine.model, ids)
        actual = harvest.activations[:, tokens].float()
        assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()
        assert torch.equal(harvest.last[:, row].float(), actual[:, -1])
        if harvest.completions:
            completion, logprobs = harvest.completions[row], []
            for count, token in enumerate(completion.ids):
                _, logits = run_plain_pass(engine.model, [*ids, *completion.ids[:count]])
                assert logits[token] >= logits.max() - 10 * tolerance
                logprobs.append(float(logits.log_softmax(-1)[token]))
            assert abs(completion.mean_logprob - np.mean(logprobs)) < 10 * tolerance
