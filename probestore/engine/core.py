"""The engine that harvest, labelling and guard share."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from probestore.engine.collector import ActivationCollector, CollectionSpec, DecodeSteps, HarvestOutput
from probestore.engine.completion import Completion, CompletionBuilder, Detokenizer
from probestore.engine.executor import Executor
from probestore.engine.hooked_model import HookedModel
from probestore.engine.hooks import ActivationHook
from probestore.engine.memory import raise_mmap_threshold
from probestore.engine.prefix_trie import NO_PREFIX, PrefixTrie
from probestore.engine.request import Request, derive_random_key
from probestore.engine.step_loop import StepLoop
from probestore.errors import InvalidInputError
from probestore.layers import RESIDUAL, LayerChoice, resolve_layers
from probestore.models.devices import get_torch_dtype, resolve_device
from probestore.models.source import ModelSource
from probestore.models.sublayers import SublayerSite, get_hook_point_size, get_site_depth, parse_hook_points
from probestore.models.tokenizer import Prompt, TokenIds
from probestore.sampling_params import PREFILL_ONLY, SamplingParams
from probestore.tokens import validate_token_selection

if TYPE_CHECKING:
    from probestore.engine.compilation import BlockCompiler
    from probestore.engine.varlen_executor import VarlenExecutor

log = logging.getLogger("probestore")


@dataclass(frozen=True)
class _HarvestPrefix:
    """A declared prefix that was computed alone, in an empty cache."""

    key: tuple[bytes, CollectionSpec, int]  # its ids, what is kept of it, and the number of blocks that ran
    collector: ActivationCollector


class Engine:
    """A loaded model, as a loop of `step` over requests that can be added and aborted at any time.

    Threads that call `complete` or `generate` share its batches. `harvest` runs alone.
    """

    def __init__(self, source: ModelSource | Any, dtype: str = "auto", device: str | torch.device = "auto") -> None:
        # These import transformers' modelling code, which takes seconds, and planning a harvest does not need it.
        from probestore.engine.attention.interface import UnsupportedModelError
        from probestore.engine.cpu_layers import replace_cpu_layers
        from probestore.engine.self_check import SelfCheck, get_max_packed_length

        self.source = source if isinstance(source, ModelSource) else ModelSource(source)
        self.prompt_tokenizer = self.source.prompt_tokenizer
        self.dtype = self.source.resolve_dtype(dtype, device)
        self.model = self.source.load(self.dtype, resolve_device(device))
        reference = HookedModel(self.model)
        self.device, self.n_layers = reference.device, len(reference.blocks)
        self._get_hook_point_size = cache(partial(get_hook_point_size, reference.model))
        self._detokenizer = Detokenizer(self.prompt_tokenizer, self.source.eos_ids)
        self._max_packed_length = get_max_packed_length(self.model.config)
        self._self_check, self._loop = SelfCheck(reference, self.prompt_tokenizer), StepLoop(self._get_executor)
        self._harvest_prefix: _HarvestPrefix | None = None
        self.varlen_executor: VarlenExecutor | None = None
        self.fallback_executor: Executor | None = None
        self.is_causal, self.can_share_states = True, True
        self._compiler: BlockCompiler | None = None
        raise_mmap_threshold()
        replace_cpu_layers((model := HookedModel(self.model)).model)
        with torch.inference_mode():
            try:
                self.varlen_executor = self._self_check.build_varlen_executor(model)
            except UnsupportedModelError as reason:
                self.is_causal = self._self_check.is_causal()
                self.can_share_states = self._self_check.can_share_states()
                because = reason if self.is_causal else "its tokens attend to later tokens"
                log.warning(
                    "%s runs in padded batches and shares no keys, because %s", type(self.model).__name__, because
                )
            if self.varlen_executor is None:
                model = HookedModel(self.model)
                replace_cpu_layers(model.model)
                self.fallback_executor = self._self_check.build_fallback_executor(model, self.is_causal)
            elif self._max_packed_length < float("inf"):
                self.fallback_executor = self._self_check.build_fallback_executor(reference, is_causal=True)

    def add_request(
        self, prompt_ids: TokenIds, params: SamplingParams, hook: ActivationHook | None = None, seed: int | None = None
    ) -> Request:
        """Queue a prompt for the next `step`. Its hook knows it by its `request_id`. Without `seed` it draws one."""
        self.prompt_tokenizer.validate_and_truncate([prompt_ids], params.max_new_tokens)
        request = self._create_request(prompt_ids, params, hook, 0, seed)
        request.index = request.request_id
        self._loop.add(request)
        return request

    def abort_request(self, request_id: int) -> None:
        """The next `step` ends the request without a completion, and frees its cache slots."""
        self._loop.abort(request_id)

    def step(self) -> list[Request]:
        """Run one forward pass. Returns the requests that it advanced or ended: see `is_finished` and `error`."""
        with self._loop.lock():
            self._harvest_prefix = None
            return self._loop.step()

    @property
    def has_unfinished_requests(self) -> bool:
        return self._loop.has_requests

    def compile(self) -> None:
        """Compile the blocks, on a GPU. It takes tens of seconds, so it is for long jobs and servers."""
        if self.varlen_executor is not None and self.varlen_executor.runner.cascade_windows and not self._compiler:
            with self._loop.lock():
                self._loop.finish_running()
                self._harvest_prefix = None
                self._compiler = self._self_check.compile_blocks(self.varlen_executor)

    def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Completion]:
        completions = self.complete(self.prompt_tokenizer.encode(prompts, params.max_new_tokens), params)
        return [completions[row] for row in sorted(completions)]

    def complete(
        self,
        ids: Sequence[TokenIds],
        params: SamplingParams,
        prefix: TokenIds = NO_PREFIX,
        hook: ActivationHook | None = None,
        advance: Callable[[int], None] = lambda row_count: None,
        seed: int | None = None,
        first_row: int = 0,
    ) -> dict[int, Completion]:
        """Completions by row. Rows that `hook` stops have none. `advance` is told of finished rows.

        `prefix` is cached in all layers that the rows may need, even where every row exits early. With `seed`, a row's
        random stream is that of `first_row` plus its index.
        """
        trie = PrefixTrie(ids, prefix, self._get_max_shared_length(params))
        requests = [
            self._create_request(sequence.ids, params, hook, sequence.row, seed, first_row + sequence.row)
            for sequence in trie.sequences
        ]
        queued = self._order_requests(requests)
        if self.varlen_executor is not None and trie.prefix_length and hook is not None:
            queued.insert(0, Request(prefix[: trie.prefix_length], PREFILL_ONLY, None, requests[0].layer_count))
        finished: deque[Request] = deque()
        for request in requests:
            request.on_finish = finished.append
        self._loop.add(*queued)
        try:
            for _ in requests:
                while not finished:
                    with self._loop.lock(lambda: bool(finished)) as is_owner:
                        if is_owner:
                            self._harvest_prefix = None
                            self._loop.step()
                if (error := finished.popleft().error) is not None:
                    raise error
                advance(1)
        finally:
            self._loop.abort(*(request.request_id for request in queued if not request.is_finished))
        return {request.index: request.completion for request in requests if request.completion is not None}

    def harvest(
        self,
        ids: Sequence[TokenIds],
        layers: LayerChoice = "all",
        tokens: str = "all",
        store_dtype: str = "bfloat16",
        params: SamplingParams = PREFILL_ONLY,
        prefix: TokenIds = NO_PREFIX,
        rows: Sequence[int] | None = None,
        decode_steps: DecodeSteps = (),
        seed: int = 0,
        stream_indices: Sequence[int] | None = None,
        hook_points: str | Sequence[str] = RESIDUAL,
    ) -> HarvestOutput:
        """States and completions for prompts' ids. The result depends on the arguments alone.

        Only `prefix` is reused from an earlier call. Errors name prompts by `rows`, and `stream_indices` choose their
        random streams; both default to the prompts' indices. States are also kept at each generated token whose number,
        counted from 1, is in `decode_steps`; with "all", generated tokens join the prompts' in `activations`.
        With `store_dtype` "int8" those are quantised, and the other states are bfloat16.
        """
        max_shared_length = self._get_max_shared_length(params)
        prefix = prefix[: int(max(0, min(len(prefix), max_shared_length)))]
        trie, spec = (
            PrefixTrie(ids, prefix, max_shared_length),
            self._resolve_spec(layers, hook_points, tokens, store_dtype),
        )
        if decode_steps == "all" and not spec.all_tokens:
            raise InvalidInputError(f"checkpoints='all' needs tokens='all', not {tokens!r}")
        collector = ActivationCollector(trie, spec, self.device, decode_steps, params.max_new_tokens)
        requests = []
        for sequence in trie.sequences:
            stream_index = sequence.row if stream_indices is None else stream_indices[sequence.row]
            requests.append(self._create_request(sequence.ids, params, collector, sequence.row, seed, stream_index))
            if spec.all_tokens:
                requests[-1].hook_position = sequence.shared_length
                requests[-1].token_offset = sequence.suffix_offset - sequence.shared_length
        with self._loop.lock():
            self._loop.finish_running()
            self._hook_sublayers([site for site in collector.step_layers[0] if isinstance(site, SublayerSite)])
            if cached := self._prepare_prefix(
                prefix if trie.prefix_length else NO_PREFIX, spec, requests[0].layer_count
            ):
                collector.copy_prefix(cached.collector)
            self._loop.run_alone(self._order_requests(requests))
            by_row = sorted(requests, key=lambda request: request.index)
            completions = [request.completion for request in by_row if request.completion is not None]
            return collector.build_output(completions or None, range(len(ids)) if rows is None else rows)

    def _resolve_spec(
        self, layers: LayerChoice, hook_points: str | Sequence[str], tokens: str, store_dtype: str
    ) -> CollectionSpec:
        stored_layers, is_quantized = resolve_layers(layers, self.n_layers), store_dtype == "int8"
        widths = {name: self._get_hook_point_size(name, stored_layers) for name in parse_hook_points(hook_points)}
        dtype = torch.bfloat16 if is_quantized else get_torch_dtype(store_dtype)
        return CollectionSpec(stored_layers, widths, validate_token_selection(tokens), dtype, is_quantized)

    def _hook_sublayers(self, sites: list[SublayerSite]) -> None:
        if sites and self._compiler is not None:
            self._compiler.restore("a hook point lies inside them")
        for executor in (self.varlen_executor, self.fallback_executor):
            if executor is not None:
                executor.model.hook_sublayers(sites)

    def _prepare_prefix(self, prefix: TokenIds, spec: CollectionSpec, layer_count: int) -> _HarvestPrefix | None:
        """Leave only `prefix` in the cache, as if it had been computed just now."""
        key, cached, self._harvest_prefix = (prefix.tobytes(), spec, layer_count), self._harvest_prefix, None
        if cached is not None and cached.key != key:
            cached = None
        if self.varlen_executor is not None and not self.varlen_executor.reset(prefix if cached else NO_PREFIX):
            cached = None
        if cached is None and len(prefix):
            cached = _HarvestPrefix(key, collector := ActivationCollector(PrefixTrie([prefix]), spec, self.device))
            self._loop.run_alone([Request(prefix, PREFILL_ONLY, None, layer_count, collector, hook_position=0)])
            collector.copier.synchronize()
        self._harvest_prefix = cached
        return cached

    def _create_request(
        self,
        prompt_ids: TokenIds,
        params: SamplingParams,
        hook: ActivationHook | None,
        index: int,
        seed: int | None,
        stream_index: int = 0,
    ) -> Request:
        if not params.max_new_tokens:
            layers = [*hook.prompt_layers, *hook.step_layers.get(0, ())] if hook else []
            request = Request(prompt_ids, params, None, max(map(get_site_depth, layers), default=0), hook, index)
        elif self.is_causal:
            output = CompletionBuilder(prompt_ids, params, self._detokenizer)
            random_key = derive_random_key(seed, stream_index) if params.temperature else 0
            request = Request(prompt_ids, params, output, self.n_layers, hook, index, random_key)
        else:
            raise InvalidInputError(
                f"{type(self.model).__name__} is a bidirectional encoder, so it cannot generate: "
                f"max_new_tokens must be 0, not {params.max_new_tokens}"
            )
        request.hook_position = 0 if hook is not None and hook.prompt_layers else None
        return request

    def _get_max_shared_length(self, params: SamplingParams) -> float:
        return self._max_packed_length - params.max_new_tokens if self.can_share_states else 0

    def _get_executor(self, request: Request) -> Executor:
        is_packable = len(request.prompt_ids) <= self._get_max_shared_length(request.params)
        executor = self.varlen_executor if is_packable and self.varlen_executor is not None else self.fallback_executor
        assert executor is not None
        return executor

    def _order_requests(self, requests: list[Request]) -> list[Request]:
        """Trie order brings shared keys together, and order of length spares padding."""
        return (
            requests.copy() if self.varlen_executor else sorted(requests, key=lambda request: len(request.prompt_ids))
        )
