"""A guard inside the `generate` method of a model that the user loaded."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from probestore.engine.completion import CompletionBuilder, Detokenizer
from probestore.errors import InvalidInputError
from probestore.guard.artifact import GuardArtifact
from probestore.guard.decision_tracker import BatchDecisionTracker
from probestore.guard.generate_arguments import depends_on_decoding, extract_prompts, resolve_generate_options
from probestore.guard.generation_state import GenerationState, StopGeneration
from probestore.guard.outcomes import Result
from probestore.guard.streamer import ExitStreamer
from probestore.layers import Layer
from probestore.models.hook_points import find_blocks, register_layer_hook
from probestore.models.source import ModelSource


class GenerateHook:
    """While attached, a row that exits gets an end token next. Its text goes to `results` and to any streamer."""

    def __init__(
        self,
        artifact: GuardArtifact,
        create_tracker: Callable[[], BatchDecisionTracker],
        model: Any,
        source: ModelSource,
    ) -> None:
        if "generate" in vars(model):
            raise InvalidInputError("model.generate has already been replaced, perhaps by another guard")
        if not source.eos_ids:
            raise InvalidInputError("the model has no end token, so a row cannot be stopped inside model.generate")
        self._artifact, self._create_tracker, self._model, self._source = artifact, create_tracker, model, source
        self._thread_local = threading.local()
        self._handles = [
            register_layer_hook(find_blocks(model), layer, partial(self._on_layer_output, layer))
            for layer in {head.layer for head in artifact.exit_heads}
        ]
        model.generate = partial(self._generate, model.generate)

    @property
    def results(self) -> list[Result]:
        """One for each row of this thread's latest `generate` call."""
        return getattr(self._thread_local, "results", [])

    def remove(self) -> None:
        """Restore the model's own `generate`."""
        for handle in self._handles:
            handle.remove()
        vars(self._model).pop("generate", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __deepcopy__(self, _: object) -> Self:
        """An engine copies the modules of a loaded model, with their hooks."""
        return self

    def _on_layer_output(self, layer: Layer, hidden_states: torch.Tensor) -> None:
        if state := getattr(self._thread_local, "state", None):
            state.on_layer_output(layer, hidden_states)

    def _generate(
        self,
        generate: Callable[..., Any],
        inputs: torch.Tensor | None = None,
        generation_config: Any = None,
        **options: Any,
    ) -> Any:
        self._thread_local.results = []
        try:
            return self._generate_guarded(generate, inputs, options | {"generation_config": generation_config})
        finally:
            # Also after an error, since a consumer in another thread blocks until the end of the stream.
            if (streamer := options.get("streamer")) is not None:
                streamer.end()

    def _generate_guarded(
        self, generate: Callable[..., Any], inputs: torch.Tensor | None, options: dict[str, Any]
    ) -> Any:
        artifact, tokenizer, model_config = self._artifact, self._source.prompt_tokenizer, self._model.generation_config
        options, params = resolve_generate_options(options, artifact, model_config)
        input_ids = options.pop("input_ids", None) if inputs is None else inputs
        if input_ids is None:
            raise InvalidInputError("a guarded generate needs input_ids")
        mask = options.get("attention_mask")
        mask = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
        prompts = extract_prompts(input_ids, mask, artifact, tokenizer.tokenizer.bos_token_id)
        eos_id, pad_id = min(self._source.eos_ids), options.get("pad_token_id", model_config.pad_token_id)
        pad_id = eos_id if pad_id is None else pad_id
        # Padding shows that the caller's own stop_strings or stopping criteria have finished a row.
        end_ids = frozenset(options["eos_token_id"]) | (frozenset() if depends_on_decoding(artifact) else {pad_id})
        builders = [CompletionBuilder(prompt, params, Detokenizer(tokenizer, end_ids)) for prompt in prompts]
        streamer = None if options.get("streamer") is None else ExitStreamer(options["streamer"], len(prompts), pad_id)

        def stream_exit(row: int, decode_step: int, label: str) -> None:
            if streamer is not None:
                text = artifact.recipe.action.format_response(label)
                token_ids = tokenizer.backend.encode(text, add_special_tokens=False).ids
                streamer.add_exit(row, decode_step, [*token_ids, eos_id])

        penalize = None
        if options["repetition_penalty"] == params.repetition_penalty != 1:
            penalize = partial(_apply_repetition_penalty, params.repetition_penalty, mask)
            options["repetition_penalty"] = 1.0
        returns_dict = options.get("return_dict_in_generate", model_config.return_dict_in_generate)
        state = GenerationState(self._create_tracker(), builders, eos_id, not returns_dict, stream_exit, penalize)
        processors, criteria = options.get("logits_processor") or (), options.get("stopping_criteria") or ()
        options["logits_processor"] = LogitsProcessorList([*processors, state.process_logits])
        options["stopping_criteria"] = StoppingCriteriaList([state.record_tokens, *criteria])
        options["streamer"], self._thread_local.state = streamer, state
        try:
            output = generate(input_ids, **options)
        except StopGeneration:
            output = torch.cat([input_ids, torch.full_like(input_ids[:, :1], eos_id)], dim=1)
        finally:
            self._thread_local.state = None
        self._thread_local.results = state.collect_results()
        if streamer is not None:
            streamer.flush()
        return output


def _apply_repetition_penalty(
    penalty: float, prompt_mask: torch.Tensor, token_ids: torch.Tensor, logits: torch.Tensor
) -> torch.Tensor:
    """As in the engine, padding is not penalised. It is often the end token, which would lengthen a padded row."""
    is_token = torch.nn.functional.pad(prompt_mask, (0, token_ids.shape[1] - prompt_mask.shape[1]), value=True)
    token_ids = torch.where(is_token.to(token_ids.device), token_ids, token_ids[:, -1:])
    seen_logits = logits.gather(1, token_ids)
    return logits.scatter(1, token_ids, torch.where(seen_logits < 0, seen_logits * penalty, seen_logits / penalty))
