"""What a model's config says: whether the engine supports it, the class that loads it, and its context length."""

from typing import Any

from probestore.errors import InvalidInputError


def validate_architecture(name: str, config: Any) -> None:
    text_config = config.get_text_config()
    stream_count = getattr(text_config, "altup_num_inputs", None) or getattr(text_config, "hc_mult", None) or 1
    if config.is_encoder_decoder:
        reason = "it is an encoder-decoder model"
    elif stream_count > 1:
        reason = f"its blocks have {stream_count} residual streams, and a store holds one"
    elif not all(hasattr(text_config, key) for key in ("num_hidden_layers", "hidden_size")):
        reason = "its config has no num_hidden_layers or hidden_size"
    else:
        return
    raise InvalidInputError(f"model {name!r} (model_type {config.model_type!r}) is not supported: {reason}")


def is_masked_language_model(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder


def select_auto_class(name: str, config: Any) -> str:
    """The name of the transformers class that loads the model with its LM head. Multimodal wrappers load whole."""
    from transformers.models.auto import modeling_auto

    if is_masked_language_model(config):
        return "AutoModelForMaskedLM"
    for class_name, mapping in (
        ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING),
        ("AutoModelForImageTextToText", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        ("AutoModelForMultimodalLM", modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING),
        ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),  # audio wrappers
        ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING),
    ):
        if type(config) in mapping or class_name in (getattr(config, "auto_map", None) or ()):
            return class_name
    raise InvalidInputError(f"model {name!r} (model_type {config.model_type!r}) is not a language model")


def get_context_length(config: Any, tokenizer: Any) -> int | None:
    """`max_position_embeddings`, extended by static RoPE scaling.

    Dynamic NTK scaling is not counted: past that length, a token's state depends on the longest sequence so far.
    """
    text_config = config.get_text_config()
    length = getattr(text_config, "max_position_embeddings", None)
    if length is None or length < 0:
        return None
    if is_masked_language_model(config):
        return min(length, tokenizer.model_max_length)  # RoBERTa reserves two positions.
    rope = getattr(text_config, "rope_parameters", None) or {}
    # Configs with parameters for each layer type (Gemma 3) state the length after linear scaling.
    lengths = [length, length * rope["factor"]] if rope.get("rope_type") == "linear" else [length]
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "yarn":
            original_length = parameters.get("original_max_position_embeddings") or length
            lengths.append(original_length * (parameters.get("factor") or 1))
    return int(max(lengths))
