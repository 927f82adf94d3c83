"""Hashes of a model's weights, state and tokenizer."""

import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from probestore.models.code_hashes import hash_tensor
from probestore.models.modifications import hash_modifications
from probestore.models.tokenizer import PromptTokenizer

_TOKENIZER_TEST_TEXT = " Mixed CASE,  two spaces\tand a tab.\n\nNumbers 1234567, don't, naïve café, 東京 🙂 "
_IGNORED_CONFIG_KEYS = ("transformers_version", "_name_or_path", "use_cache")


def hash_weight_files(files: Iterable[Path], configs: Iterable[dict[str, Any]], eos_ids: Iterable[int]) -> str:
    with ThreadPoolExecutor() as pool:
        return _hash_model(sorted(pool.map(_hash_file, files)), configs, eos_ids)


def hash_loaded_weights(model: Any, eos_ids: Iterable[int]) -> str:
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(hash_tensor, model.state_dict().values()))
    # An adapter's scaling, and whether it is enabled, are attributes and not weights.
    adapters = [
        {"scaling": getattr(layer, "scaling", None), "on": not layer.disable_adapters and layer.active_adapters}
        for layer in model.modules()
        if hasattr(layer, "base_layer") and hasattr(layer, "active_adapters")
    ]
    configs = [model.config.to_diff_dict(), *adapters]
    if modifications := hash_modifications(model):
        configs.append(modifications)
    return _hash_model(digests, configs, eos_ids)


def compute_parameter_checksum(model: torch.nn.Module) -> int:
    """The sum of all parameters' bit patterns, which is invariant to renaming, fusing and transposing tensors."""
    return _sum_bit_patterns(model.parameters())


def hash_model_state(model: torch.nn.Module) -> dict[str, str]:
    """What `compute_parameter_checksum` leaves out, by description: modifications and the state dict's buffers."""
    persistent_buffers = (
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    )
    return hash_modifications(model) | {"its buffers": str(_sum_bit_patterns(persistent_buffers))}


def _sum_bit_patterns(tensors: Iterable[torch.Tensor]) -> int:
    integer_dtypes = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
    chunks = (
        chunk
        for tensor in tensors
        for chunk in tensor.detach().reshape(-1).view(integer_dtypes[tensor.element_size()]).split(1 << 20)
    )
    return sum(int(chunk.sum(dtype=torch.int64)) for chunk in chunks)


def hash_tokenizer(prompt_tokenizer: PromptTokenizer) -> str:
    """Hashes the vocabulary, the chat template and a test text's ids. The serialized form varies by version."""
    vocabulary = sorted(prompt_tokenizer.backend.get_vocab().items())
    return _hash_json(
        [
            vocabulary,
            prompt_tokenizer.tokenizer.chat_template,
            prompt_tokenizer.tokenize([_TOKENIZER_TEST_TEXT])[0].tolist(),
        ]
    )


def _hash_model(digests: list[str], configs: Iterable[dict[str, Any]], eos_ids: Iterable[int]) -> str:
    settings = [{key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS} for config in configs]
    return _hash_json([digests, settings, sorted(eos_ids)])


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # The hub cache names large files by their SHA-256.
    with blob.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
