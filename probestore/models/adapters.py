"""PEFT adapters: which are supported, and how one is applied to its base model."""

import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from probestore.errors import InvalidInputError
from probestore.models.checkpoint import ADAPTER_WEIGHT_NAMES, Checkpoint, translate_load_errors

# These work through PeftModel's own forward, which the engine does not call.
_UNSUPPORTED_TYPES = ("XLORA", "POLY")


def validate_adapter(name: str, adapter_config: Mapping[str, Any]) -> None:
    if find_spec("peft") is None:
        raise InvalidInputError(f"model {name!r} is a PEFT adapter: install probestore[adapters]")
    if adapter_config.get("num_virtual_tokens"):
        raise InvalidInputError("prompt-tuning adapters add tokens of their own, and are not supported")
    if adapter_config.get("alora_invocation_tokens"):
        raise InvalidInputError(f"adapter {name!r} is not supported: it sets alora_invocation_tokens")
    if (peft_type := adapter_config.get("peft_type")) in _UNSUPPORTED_TYPES:
        raise InvalidInputError(f"adapter {name!r} is not supported: its peft_type is {peft_type}")


def read_vocabulary_size(adapter: Checkpoint, base_size: int) -> int:
    """The number of embeddings that the adapter was trained with, which differs from `base_size` if it adds tokens."""
    import safetensors.torch

    path, *_ = adapter.fetch_weights(ADAPTER_WEIGHT_NAMES)
    with translate_load_errors(adapter.name, RuntimeError):
        tensors = safetensors.torch.load_file(path) if path.suffix != ".bin" else torch.load(path, "meta")
    embedding_names = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings"}
    for key, tensor in tensors.items():
        module_path, _, tensor_name = key.replace(".token_adapter", "").replace(".base_layer", "").rpartition(".")
        if module_path.rpartition(".")[2] in embedding_names and tensor_name in ("weight", "lora_embedding_A"):
            return tensor.shape[tensor_name != "weight"]
    trained_ids = adapter.read_json("adapter_config.json").get("trainable_token_indices") or []
    id_lists = trained_ids.values() if isinstance(trained_ids, dict) else [trained_ids]
    return max([base_size, *(token_id + 1 for ids in id_lists for token_id in ids)])


def apply_adapter(model: Any, adapter: Checkpoint, vocabulary_size: int) -> Any:
    from peft import PeftModel

    if vocabulary_size != (base_size := model.get_input_embeddings().weight.shape[0]):
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
            embeddings.weight.data[base_size:] = 0  # Rows that the adapter does not store must not be random.
    with translate_load_errors(adapter.name, RuntimeError, UserWarning), warnings.catch_warnings():
        # peft saves resized embeddings under two keys, and then warns of the one that it does not read.
        warnings.filterwarnings("ignore", ".*unexpected adapter keys")
        warnings.filterwarnings("error", ".*(missing adapter keys|unexpected adapter keys.*lora_)")
        adapted_model = PeftModel.from_pretrained(model, adapter.directory, autocast_adapter_dtype=False)
    return adapted_model.get_base_model().eval()
