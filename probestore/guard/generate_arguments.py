"""Validates the arguments of a user's `model.generate` against the settings of the guard's calibration."""

from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, StaticCache

from probestore.engine import common_length
from probestore.errors import InvalidInputError
from probestore.guard.artifact import GuardArtifact
from probestore.models.tokenizer import TokenIds
from probestore.sampling_params import SamplingParams

# Settings that change the forward passes that the guard reads, each with the value that disables it.
_NEUTRAL_SEARCH = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1.0,
    "token_healing": False,
    **dict.fromkeys(["penalty_alpha", "dola_layers", "constraints", "force_words_ids", "prefill_chunk_size"]),
}
# Settings that only change which tokens are chosen.
_NEUTRAL_PROCESSING = {
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
    "watermarking_config": None,
}
_NEUTRAL_TRUNCATION = {"typical_p": 1.0, "top_h": None, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
_TOKEN_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn")
_ASSISTED_DECODING = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp")
_UNSUPPORTED = (*_ASSISTED_DECODING, "speculation_type", "cache_config", "custom_generate", "inputs_embeds")
# These keep keys and values as computed, and differ only in where and how they allocate them.
_LOSSLESS_CACHES = [None, "dynamic", "offloaded", "static", "offloaded_static", "sliding_window", "hybrid"]
_LOSSLESS_CACHES += ["hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"]


def depends_on_decoding(artifact: GuardArtifact) -> bool:
    """Whether the certificate can depend on which tokens are generated, or on how many."""
    return len(artifact.exit_heads) > 1 or artifact.recipe.depends_on_decoding


def resolve_generate_options(
    options: dict[str, Any], artifact: GuardArtifact, model_generation_config: Any
) -> tuple[dict[str, Any], SamplingParams]:
    """The arguments for `generate`, and the limits at which the guard itself finishes a row.

    The calibrated decoding overrides the checkpoint's own. The caller's other choices are refused where the
    certificate can depend on them.
    """
    options = dict(options)
    config = options.pop("generation_config", None)
    requested = (config.to_diff_dict() if config else {}) | options
    for name in ("transformers_version", "_from_model_config"):
        requested.pop(name, None)
    _check_supported(model_generation_config.to_dict() | requested)
    _check_values(requested, _NEUTRAL_SEARCH)

    params, eos_ids = artifact.recipe.decoding.get_sampling_params(), artifact.model.eos_ids
    calibrated = _to_generate_options(params)
    provided = {name: value for name, value in requested.items() if value is not None}
    all_eos_ids = sorted({*eos_ids, *torch.as_tensor(provided.get("eos_token_id", [])).ravel().tolist()})
    required = _NEUTRAL_SEARCH | {"eos_token_id": all_eos_ids}
    if depends_on_decoding(artifact):
        _refuse_options(requested, _TOKEN_CALLBACKS)
        _check_values(requested, calibrated | {"max_length": None})
        if all_eos_ids != eos_ids:
            raise InvalidInputError(
                f"the guard was calibrated with eos_token_id={eos_ids}, not {provided['eos_token_id']}"
            )
        return requested | calibrated | required, params
    if "max_new_tokens" not in provided and "max_length" not in provided:
        return requested | calibrated | provided | required, params
    # The caller's length replaces the recipe's length and stop pattern.
    return requested | calibrated | {"max_new_tokens": None} | provided | required, SamplingParams(
        repetition_penalty=params.repetition_penalty
    )


def _to_generate_options(params: SamplingParams) -> dict[str, Any]:
    """The arguments that give the engine's distribution. A temperature of 0 is greedy, and keeps the penalty."""
    options = _NEUTRAL_PROCESSING | {
        "max_new_tokens": params.max_new_tokens,
        "do_sample": params.temperature > 0,
        "repetition_penalty": params.repetition_penalty,
    }
    if params.temperature:
        options |= {"temperature": params.temperature, "top_k": params.top_k, "top_p": params.top_p}
        options |= {"min_p": params.min_p} | _NEUTRAL_TRUNCATION
    return options


def _check_supported(options: dict[str, Any]) -> None:
    _refuse_options(options, _UNSUPPORTED)
    if (implementation := options.get("cache_implementation")) not in _LOSSLESS_CACHES:
        raise InvalidInputError(
            f"a guarded generate cannot take cache_implementation={implementation!r}: "
            "the guard was not calibrated with it"
        )
    for name in ("cache", "past_key_values"):  # one argument, under its current and its earlier name
        if (cache := options.get(name)) is not None and not _is_empty_lossless_cache(cache):
            raise InvalidInputError(
                f"{name} must be an empty, unquantised DynamicCache or StaticCache, not this "
                f"{type(cache).__name__}: the guard was not calibrated with its keys and values"
            )


def _is_empty_lossless_cache(cache: Any) -> bool:
    return (
        type(cache) in (DynamicCache, StaticCache)
        and not any("Quantized" in type(layer).__name__ for layer in cache.layers)
        and not cache.get_seq_length()
    )


def _refuse_options(options: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if options.get(name) is not None and options[name] is not False:
            raise InvalidInputError(
                f"a guarded generate cannot take {name}, as an argument or in a generation_config: "
                "the guard was not calibrated with it"
            )


def _check_values(options: dict[str, Any], expected: dict[str, Any]) -> None:
    for name, value in expected.items():
        if options.get(name) not in (None, value):
            raise InvalidInputError(f"the guard was calibrated with {name}={value}, not {options[name]}")


def extract_prompts(
    token_ids: torch.Tensor, mask: torch.Tensor, artifact: GuardArtifact, bos_token_id: int | None
) -> list[TokenIds]:
    if not mask[:, -1].all():
        raise InvalidInputError("a guarded generate needs padding on the left, since it reads each row's last token")
    prompts = [row[row_mask].cpu().numpy().astype(np.int32) for row, row_mask in zip(token_ids, mask, strict=True)]
    prefix, remedy = artifact.model.prefix, "pass the ids of guard.token_ids(rows), and attention_mask with padded rows"
    expected_bos_counts = [_count_leading(prefix, bos_token_id)] if len(prefix) else [0, 1]
    for row, prompt in enumerate(prompts):
        if (bos_count := _count_leading(prompt, bos_token_id)) not in expected_bos_counts:
            raise InvalidInputError(
                f"row {row} begins with {bos_count} BOS tokens, and the template that the guard was calibrated on "
                f"with {' or '.join(map(str, expected_bos_counts))}: {remedy}"
            )
        # The template's last token may merge with a row's first.
        if not artifact.truncate and common_length(prompt, prefix) < len(prefix) - 1:
            raise InvalidInputError(
                f"row {row} does not begin with the template that the guard was calibrated on: {remedy}"
            )
    return prompts


def _count_leading(token_ids: TokenIds, token_id: int | None) -> int:
    return int(np.cumprod(token_ids == token_id).sum())
