"""Loading a checkpoint's config, tokenizer and weights with transformers, from local files."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from probestore.errors import InvalidInputError
from probestore.models.architectures import is_masked_language_model, select_auto_class
from probestore.models.checkpoint import MODEL_WEIGHT_NAMES, Checkpoint, translate_load_errors
from probestore.models.devices import get_dtype_name, get_torch_dtype

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "*.model",
    "*.model.v*",
    "vocab.*",
    "tekken.json",
    "*.tiktoken",
)
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
# Quantization methods that transformers runs with hub kernels, and the bytes that they store for each parameter.
_HUB_KERNEL_QUANTIZATIONS = {"mxfp4": 0.5, "fp8": 1.0}
_BUILT_IN_IMPLEMENTATIONS = (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    if "config.json" not in checkpoint.file_names:
        raise InvalidInputError(f"cannot load model {checkpoint.name!r}: it has no config.json")
    _fetch_files(checkpoint, trust_remote_code, "config.json")
    with translate_load_errors(checkpoint.name):
        config = AutoConfig.from_pretrained(checkpoint.directory, trust_remote_code=trust_remote_code)
    config.name_or_path = checkpoint.name
    return config


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """Without a vocabulary, transformers would build a tokenizer that has only special tokens."""
    from transformers import AutoTokenizer

    if not checkpoint.find_files(*VOCABULARY_FILES, *["tokenizer_config.json"] * trust_remote_code):
        raise InvalidInputError(
            f"cannot load model {checkpoint.name!r}: it has no tokenizer files (tokenizer.json): "
            "save the tokenizer there, or pass tokenizer="
        )
    _fetch_files(checkpoint, trust_remote_code, *_TOKENIZER_FILES)
    config = None
    with suppress(InvalidInputError):  # A tokenizer needs no config, but transformers selects some classes by its name.
        config = load_config(checkpoint, trust_remote_code)
    with translate_load_errors(checkpoint.name):
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.directory, config=config, trust_remote_code=trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) and not checkpoint.find_files("tokenizer.json"):
        raise InvalidInputError(f"cannot load model {checkpoint.name!r}: its tokenizer files have no vocabulary")
    tokenizer.name_or_path = checkpoint.name
    return tokenizer


def get_weight_names(config: Any) -> tuple[str, ...]:
    explicit_name = getattr(config, "transformers_weights", None)
    return (explicit_name.removesuffix(".index.json"),) if explicit_name else MODEL_WEIGHT_NAMES


def load_model(checkpoint: Checkpoint, config: Any, dtype: str, device: torch.device, trust_remote_code: bool) -> Any:
    """The checkpoint's own weights, without any adapter that lies beside them."""
    import transformers

    weight_files = checkpoint.fetch_weights(get_weight_names(config))
    _fetch_files(checkpoint, trust_remote_code, "generation_config.json")
    config = copy.deepcopy(config)
    if not trust_remote_code:
        _disable_hub_kernels(config)
    options: dict[str, Any] = {"dtype": get_torch_dtype(dtype), "trust_remote_code": trust_remote_code}
    if device.type != "cpu":
        options["device_map"] = "balanced" if _needs_several_gpus(config, weight_files, dtype, device) else device
    auto_class = getattr(transformers, select_auto_class(checkpoint.name, config))
    with translate_load_errors(checkpoint.name), _hide_adapter(checkpoint) as directory, _hide_progress_bar():
        model, loading_info = auto_class.from_pretrained(
            directory, config=config, use_kernels=False, output_loading_info=True, **options
        )
    model.name_or_path = model.config.name_or_path = checkpoint.name
    missing_keys = sorted(loading_info["missing_keys"])
    if is_masked_language_model(config):  # An encoder never generates, so it needs no head.
        missing_keys = [key for key in missing_keys if key.startswith(f"{model.base_model_prefix}.")]
    if missing_keys:
        raise InvalidInputError(f"model {checkpoint.name!r} is not a whole language model: it lacks {missing_keys[0]}")
    return model


def build_meta_model(name: str, config: Any, trust_remote_code: bool) -> Any:
    """The model's modules on the meta device, which have shapes and no values."""
    import transformers

    config = copy.deepcopy(config)
    _disable_hub_kernels(config)
    auto_class = getattr(transformers, select_auto_class(name, config))
    with translate_load_errors(name), torch.device("meta"):
        return auto_class.from_config(config, trust_remote_code=trust_remote_code)


def reject_offloaded_model(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InvalidInputError(
                f"offloaded models are not supported, and {name} is on the meta device: "
                "load the model without a 'cpu' or 'disk' offload in device_map, or on more GPUs"
            )


def _fetch_files(checkpoint: Checkpoint, trust_remote_code: bool, *patterns: str) -> None:
    checkpoint.fetch_files(checkpoint.find_files(*patterns, *["*.py"] * trust_remote_code))


def _disable_hub_kernels(config: Any) -> None:
    """Besides `use_kernels`, a config can ask for hub kernels by its attention, its experts or its quantization."""
    for attribute in ("_attn_implementation", "_experts_implementation"):
        for sub_config in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            if getattr(sub_config, attribute, None) not in _BUILT_IN_IMPLEMENTATIONS:
                setattr(sub_config, attribute, None)
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") in _HUB_KERNEL_QUANTIZATIONS:
        quantization["dequantize"] = True


def _needs_several_gpus(config: Any, weight_files: list[Path], dtype: str, device: torch.device) -> bool:
    if device != torch.device("cuda") or torch.cuda.device_count() == 1:
        return False
    stored_item_bytes: float = get_torch_dtype(get_dtype_name(config.dtype or torch.float32)).itemsize
    if (quantization := getattr(config, "quantization_config", None) or {}).get("dequantize"):
        stored_item_bytes = _HUB_KERNEL_QUANTIZATIONS.get(quantization["quant_method"], stored_item_bytes)
    loaded_bytes = (
        sum(file.stat().st_size for file in weight_files) * get_torch_dtype(dtype).itemsize / stored_item_bytes
    )
    return loaded_bytes > 0.8 * torch.cuda.mem_get_info()[0]


@contextmanager
def _hide_adapter(checkpoint: Checkpoint) -> Iterator[str]:
    """transformers applies any adapter that it finds, and then reports only the adapter's missing keys."""
    if not (checkpoint.directory / "adapter_config.json").exists():
        yield str(checkpoint.directory)
        return
    with tempfile.TemporaryDirectory(prefix="probestore_") as directory:
        for path in checkpoint.directory.iterdir():
            if path.name != "adapter_config.json":
                Path(directory, path.name).symlink_to(path)
        yield directory


@contextmanager
def _hide_progress_bar() -> Iterator[None]:
    """transformers' bar, once for each worker, would interleave with probestore's."""
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
