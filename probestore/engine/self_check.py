"""Chooses the fastest path that matches a plain forward pass: by reading the config, then by a short trial."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from probestore.engine.attention.cascade import CascadeAttention, plan_cascade
from probestore.engine.attention.gathered import attend_gathered
from probestore.engine.attention.interface import UnsupportedModelError
from probestore.engine.attention.metadata import AttentionMetadata
from probestore.engine.compilation import BlockCompiler
from probestore.engine.completion import CompletionBuilder, Detokenizer
from probestore.engine.cuda_graphs import DecodeGraphs
from probestore.engine.executor import Executor
from probestore.engine.fallback_executor import FALLBACK_MODES, FallbackExecutor
from probestore.engine.hooked_model import HookedModel
from probestore.engine.hooks import ActivationHook
from probestore.engine.request import Request
from probestore.engine.scheduler_config import SchedulerConfig
from probestore.engine.varlen_executor import VarlenExecutor
from probestore.engine.varlen_runner import VarlenModelRunner
from probestore.errors import ProbestoreError
from probestore.layers import Layer
from probestore.models.devices import copy_to_device
from probestore.models.sublayers import Site
from probestore.models.tokenizer import PromptTokenizer, TokenIds
from probestore.sampling_params import SamplingParams

log = logging.getLogger("probestore")

_PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}
# Mean relative error of a token's state. A leak or a wrong position is far above what rounding gives.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TRIAL_CONFIG = SchedulerConfig(max_num_batched_tokens=64, max_num_seqs=8, kv_cache_slot_count=128)
_MAX_COPIED_TOKEN_COUNT = 64


def get_max_packed_length(config: Any) -> float:
    """LongRoPE rotates every position differently once the longest sequence of a pass is over this length."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    parameter_sets = [rope, *(parameters for parameters in rope.values() if isinstance(parameters, dict))]
    limits = [
        parameters["original_max_position_embeddings"]
        for parameters in parameter_sets
        if parameters.get("rope_type") == "longrope"
    ]
    return min(limits, default=math.inf)


class _TrialHook(ActivationHook):
    """Keeps each request's last state at every layer, for the prompt and each decode step."""

    def __init__(self, layers: tuple[Layer, ...], step_count: int) -> None:
        super().__init__((), dict.fromkeys(range(step_count), layers))
        self.states: dict[tuple[Site, int, int], torch.Tensor] = {}

    def on_last_states(self, layer: Site, decode_step: int, indices: list[int], states: torch.Tensor) -> Iterable[bool]:
        self.states.update(zip(((layer, index, decode_step) for index in indices), states.float().cpu(), strict=True))
        return ()


class SelfCheck:
    """`reference` runs the model's own attention and linear layers, one unpadded prompt at a time."""

    def __init__(self, reference: HookedModel, encoder: PromptTokenizer) -> None:
        self._reference, self._detokenizer = reference, Detokenizer(encoder, frozenset())
        self._name, self._tolerance = type(reference.model).__name__, _TOLERANCES[reference.model.dtype]
        self._max_length = get_max_packed_length(reference.model.config)
        self._reference_states: dict[bytes, dict[Site, torch.Tensor]] = {}
        vocabulary_size = min(reference.model.get_input_embeddings().weight.shape[0], 2000)
        ids = np.random.default_rng(0).integers(vocabulary_size // 4, vocabulary_size, 32, dtype=np.int32)
        # Two shared spans, a short shared span that cascade attention copies, and a prompt that shares nothing.
        self._prompts = [ids[:8], np.r_[ids[:3], ids[10:16]], np.r_[ids[:3], ids[10:14], ids[16:19]]]
        self._prompts += [np.r_[ids[:3], ids[10:11], ids[19:24]], ids[24:]]

    def is_causal(self) -> bool:
        """Whether a token's states are independent of the tokens after it."""
        if any(getattr(module, "is_causal", True) is False for module in self._reference.blocks.modules()):
            return False
        return self._keeps_first_state(np.r_[self._prompts[0][:1], self._prompts[-1][1:]])

    def can_share_states(self) -> bool:
        """False also where a state depends on the prompt's length, as under a hook that steers the last token."""
        return self.is_causal() and self._keeps_first_state(self._prompts[0][:1])

    def _keeps_first_state(self, other_ids: TokenIds) -> bool:
        rows = other_ids, self._prompts[0]
        actual, expected = (self._run_reference(ids)[self._reference.layers[-1]][:1] for ids in rows)
        return _compute_error(actual, expected) <= self._tolerance

    def build_varlen_executor(self, model: HookedModel) -> VarlenExecutor:
        """Raises UnsupportedModelError if the model cannot take the packed path."""
        _check_config(self._reference.model)
        runner = VarlenModelRunner(model)
        self._check(VarlenExecutor(runner, _TRIAL_CONFIG), 2)
        if runner.fusable_windows and len({parameter.device for parameter in model.model.parameters()}) == 1:
            self._enable_cascade(runner)
        config = SchedulerConfig.for_device(model.device, runner.kv_cache.bytes_per_slot)
        copied_count = _MAX_COPIED_TOKEN_COUNT if runner.cascade_windows else 0
        return VarlenExecutor(runner, replace(config, max_copied_token_count=copied_count))

    def build_fallback_executor(self, model: HookedModel, is_causal: bool) -> FallbackExecutor:
        """The last resort is the reference's own way: one prompt at a time."""
        config, reason = SchedulerConfig.for_device(model.device, 1), None
        for mode in FALLBACK_MODES:
            executor = FallbackExecutor(model, config, mode, self._max_length, is_causal)
            try:
                for new_token_count in (0, 3) if is_causal else (0,):
                    self._check(executor, new_token_count)
                return executor
            except UnsupportedModelError as error:
                reason = error
        log.warning("%s runs one prompt at a time, because in batches %s", self._name, reason)
        return FallbackExecutor(model, replace(config, max_num_seqs=1), FALLBACK_MODES[1], self._max_length, is_causal)

    def compile_blocks(self, executor: VarlenExecutor) -> BlockCompiler:
        """The executor must be idle. Its cached prefixes are dropped, since the trial overwrites their slots."""
        runner = executor.runner
        executor.scheduler.prefix_cache.evict()
        graphs, runner.graphs, compiler = runner.graphs, None, BlockCompiler(runner.model.blocks)
        try:
            self._check(VarlenExecutor(runner, _TRIAL_CONFIG), 2)
        except UnsupportedModelError as error:
            compiler.restore(error)
        finally:
            runner.graphs = graphs
            if graphs is not None:
                graphs.clear()
        return compiler

    def _enable_cascade(self, runner: VarlenModelRunner) -> None:
        runner.cascade_windows = tuple(runner.fusable_windows)
        # A graph cannot hold the gathering back end, whose shapes change with every step.
        runner.graphs = DecodeGraphs(runner.model.device) if runner.is_fusable else None
        try:
            if any(runner.cascade_windows):
                self._check_sliding_cascade(runner)
            self._check(VarlenExecutor(runner, replace(_TRIAL_CONFIG, max_copied_token_count=2)), 4)
        except UnsupportedModelError as error:
            runner.cascade_windows, runner.graphs = (), None
            log.warning("attention copies its keys in every step, because in place %s", error)

    def _check_sliding_cascade(self, runner: VarlenModelRunner) -> None:
        """A model's window is too long for the trial's prompts to reach, so this tries a short one on random keys."""
        device, dtype, generator = runner.model.device, runner.model.model.dtype, torch.Generator().manual_seed(0)
        keys, values = torch.randn(2, 64, 2, 64, generator=generator).to(device, dtype)
        for query_counts in ([1, 1, 1], [3, 9, 1]):
            metadata = AttentionMetadata([[0, 9, 20, 3], [0, 9, 30, 2, 40, 9], [50, 8]], np.array(query_counts))
            query, plan = torch.randn(sum(query_counts), 4, 64, generator=generator).to(keys), plan_cascade(metadata, 6)
            try:
                actual = CascadeAttention(plan, copy_to_device(plan.indices, device)).attend(
                    query, keys, values, 0.2, None
                )
            except RuntimeError as error:
                raise UnsupportedModelError(f"its operator fails ({error})") from error
            expected = attend_gathered(query.float(), keys.float(), values.float(), metadata, 0.2, 6, None, None)
            if not _compute_error(actual.float(), expected) <= self._tolerance / 4:
                raise UnsupportedModelError("it gets sliding windows wrong")

    def _check(self, executor: Executor, new_token_count: int) -> None:
        """The first request ends early, so that the others also decode in a smaller batch."""
        layers, requests = self._reference.layers, []
        hook = _TrialHook(layers, max(1, new_token_count))
        for index, ids in enumerate(self._prompts):
            params = SamplingParams(min(new_token_count, 1) if index == 0 else new_token_count)
            output = CompletionBuilder(ids, params, self._detokenizer) if new_token_count else None
            requests.append(Request(ids, params, output, len(layers) - 1, hook, index))
            executor.add(requests[-1])
        while executor.has_requests:
            executor.step()
        for request in requests:
            if isinstance(request.error, UnsupportedModelError | ProbestoreError):
                raise UnsupportedModelError(request.error)
            if request.error is not None:  # Unknown model code can fail in any way on a placeholder mask.
                raise UnsupportedModelError(f"its code fails ({type(request.error).__name__})") from request.error
        pairs: dict[Site, list[tuple[torch.Tensor, torch.Tensor]]] = {layer: [] for layer in layers}
        for (layer, index, decode_step), actual in hook.states.items():
            request = requests[index]
            expected = self._run_reference(request.token_ids[: -1 if new_token_count else None])[layer]
            pairs[layer].append((actual, expected[len(request.prompt_ids) - 1 + decode_step]))
        for layer_pairs in pairs.values():
            if not (error := _compute_error(*map(torch.stack, zip(*layer_pairs, strict=True)))) <= self._tolerance:
                raise UnsupportedModelError(f"its states differ from a plain pass by {error:.1e}")

    def _run_reference(self, ids: TokenIds) -> dict[Site, torch.Tensor]:
        if (states := self._reference_states.get(ids.tobytes())) is None:
            states = self._reference_states[ids.tobytes()] = {}

            def keep_states(layer: Site, hidden: torch.Tensor) -> bool:
                states[layer] = hidden.to("cpu", torch.float32, copy=True)
                return layer == self._reference.layers[-1]

            input_ids = copy_to_device(ids.astype(np.int64), self._reference.device)[None]
            self._reference.forward(input_ids, keep_states, slice(0), use_cache=False)
        return states


def _compute_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)).mean())


def _check_config(model: Any) -> None:
    """What a short trial cannot see."""
    config = model.config.get_text_config()
    if other_types := set(getattr(config, "layer_types", None) or ()) - _PACKABLE_LAYER_TYPES:
        raise UnsupportedModelError(f"it has {min(other_types)} layers")
    if any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules()):
        raise UnsupportedModelError("it has convolutions over tokens")
    for setting in ("attention_chunk_size", "attn_temperature_tuning", "alibi", "index_topk"):
        if getattr(config, setting, None):
            raise UnsupportedModelError(f"it sets {setting}")
    if not model.is_backend_compatible():
        raise UnsupportedModelError("its attention cannot be replaced")
