"""The source of a model: a hub name, a directory, or an object that the caller loaded."""

import copy
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from probestore.errors import InvalidInputError
from probestore.layers import RESIDUAL, Layer
from probestore.models.adapters import apply_adapter, read_vocabulary_size, validate_adapter
from probestore.models.architectures import get_context_length, select_auto_class, validate_architecture
from probestore.models.checkpoint import ADAPTER_WEIGHT_NAMES, MODEL_WEIGHT_NAMES, Checkpoint, normalize_model_name
from probestore.models.description import ModelDescription
from probestore.models.devices import get_dtype_name, resolve_dtype
from probestore.models.hashes import hash_loaded_weights, hash_tokenizer, hash_weight_files
from probestore.models.loader import (
    VOCABULARY_FILES,
    build_meta_model,
    get_weight_names,
    load_config,
    load_model,
    load_tokenizer,
    reject_offloaded_model,
)
from probestore.models.sublayers import get_hook_point_size
from probestore.models.tokenizer import PromptTokenizer


class ModelSource:
    """Everything but `load` works without loading weights. A source given by name pickles as its resolved names."""

    def __init__(
        self, model: Any, tokenizer: Any = None, revision: str | None = None, trust_remote_code: bool = False
    ) -> None:
        self.loaded: Any = model if isinstance(model, torch.nn.Module) else None
        self.name = normalize_model_name(model) if self.loaded is None else model.config.name_or_path
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        self._tokenizer = normalize_model_name(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer
        self._checkpoints: dict[tuple[str, str | None], Checkpoint] = {}
        if not self.name and tokenizer is None:
            raise InvalidInputError("this model was not loaded by name, so its tokenizer is unknown: pass tokenizer=")
        if self.loaded is not None:
            reject_offloaded_model(model)
            for adapter_config in getattr(model, "peft_config", {}).values():
                validate_adapter(self.name, adapter_config.to_dict())

    def __reduce__(self) -> tuple[Any, ...]:
        if self.loaded is not None:
            raise InvalidInputError("a loaded model cannot be sent to workers: save it and pass its directory")
        _ = self._base  # Workers get the commits that the driver resolved.
        arguments = self.name, self._tokenizer, self.revision, self.trust_remote_code
        return (
            ModelSource,
            arguments,
            {"_checkpoints": {key: value for key, value in self._checkpoints.items() if value.commit}},
        )

    @cached_property
    def config(self) -> Any:
        if self.loaded is not None:
            validate_architecture(self.name, self.loaded.config)
            return self.loaded.config
        if self._adapter is None:
            return self._base_config
        config = copy.deepcopy(self._base_config)
        text_config = config.get_text_config()
        text_config.vocab_size = read_vocabulary_size(self._adapter, text_config.vocab_size)
        return config

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer:
        config, tokenizer = self.config, self._tokenizer
        if isinstance(tokenizer, str):
            tokenizer = load_tokenizer(self._resolve_checkpoint(tokenizer), self.trust_remote_code)
        elif tokenizer is None:
            has_own_tokenizer = self._checkpoint.find_files("tokenizer_config.json", *VOCABULARY_FILES)
            tokenizer = load_tokenizer(self._checkpoint if has_own_tokenizer else self._base, self.trust_remote_code)
        return PromptTokenizer(tokenizer, get_context_length(config, tokenizer), config.get_text_config())

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The union over the generation config, the model config and the tokenizer, which can differ."""
        if self.loaded is not None:
            generation_eos = getattr(getattr(self.loaded, "generation_config", None), "eos_token_id", None)
        else:
            generation_eos = self._base.read_json("generation_config.json").get("eos_token_id")
        config_eos = getattr(self.config.get_text_config(), "eos_token_id", None)
        eos_settings = [generation_eos, config_eos, self.prompt_tokenizer.tokenizer.eos_token_id]
        return frozenset(
            token_id
            for ids in eos_settings
            for token_id in (ids if isinstance(ids, list) else [ids])
            if token_id is not None
        )

    @property
    def checkpoint_dtype(self) -> str:
        return get_dtype_name((self.config.dtype if self.loaded is None else self.loaded.dtype) or torch.float32)

    @cached_property
    def identity(self) -> ModelDescription:
        """The config and the tokenizer are validated before any of the base model's weights is downloaded."""
        text_config, tokenizer_hash = self.config.get_text_config(), hash_tokenizer(self.prompt_tokenizer)
        return ModelDescription(
            name=self.name,
            revision=self._checkpoint.commit if self.loaded is None else None,
            weights_hash=self._hash_files() if self.loaded is None else hash_loaded_weights(self.loaded, self.eos_ids),
            tokenizer_hash=tokenizer_hash,
            layer_count=text_config.num_hidden_layers,
            hidden_size=text_config.hidden_size,
        )

    def find_hook_point_widths(self, hook_points: Sequence[str], layers: Sequence[Layer]) -> tuple[int, ...]:
        """Empty for the residual stream alone. Raises for a hook point that one of `layers` lacks."""
        if tuple(hook_points) == (RESIDUAL,):
            return ()
        model = build_meta_model(self.name, self.config, self.trust_remote_code) if self.loaded is None else self.loaded
        return tuple(get_hook_point_size(model, hook_point, layers) for hook_point in hook_points)

    def resolve_dtype(self, dtype: str = "auto", device: str | torch.device = "auto") -> str:
        """The compute dtype. A loaded model is used as it is."""
        if self.loaded is None:
            return resolve_dtype(dtype, self.checkpoint_dtype, device)
        if dtype not in ("auto", self.checkpoint_dtype):
            raise InvalidInputError(f"the model is loaded in {self.checkpoint_dtype}, but {dtype} is needed")
        return self.checkpoint_dtype

    def load(self, dtype: str, device: torch.device) -> Any:
        if self.loaded is not None:
            return self.loaded
        model = load_model(self._base, self._base_config, dtype, device, self.trust_remote_code)
        reject_offloaded_model(model)
        if self._adapter is None:
            return model
        return apply_adapter(model, self._adapter, self.config.get_text_config().vocab_size)

    def _resolve_checkpoint(self, name: str, revision: str | None = None) -> Checkpoint:
        if (name, revision) not in self._checkpoints:
            self._checkpoints[name, revision] = Checkpoint.resolve(normalize_model_name(name), revision)
        return self._checkpoints[name, revision]

    @property
    def _checkpoint(self) -> Checkpoint:
        return self._resolve_checkpoint(self.name, self.revision)

    @cached_property
    def _adapter(self) -> Checkpoint | None:
        if adapter_config := self._checkpoint.read_json("adapter_config.json"):
            validate_adapter(self.name, adapter_config)
            return self._checkpoint
        return None

    @cached_property
    def _base(self) -> Checkpoint:
        """The model under the adapter. One whose config and weights lie beside the adapter comes first."""
        checkpoint = self._checkpoint
        has_model = "config.json" in checkpoint.file_names and checkpoint.list_weight_files(MODEL_WEIGHT_NAMES)
        if self._adapter is None or has_model:
            return checkpoint
        adapter_config = checkpoint.read_json("adapter_config.json")
        if not (base_name := adapter_config.get("base_model_name_or_path")):
            raise InvalidInputError(f"cannot load adapter {self.name!r}: its config has no base_model_name_or_path")
        return self._resolve_checkpoint(base_name, adapter_config.get("revision"))

    @cached_property
    def _base_config(self) -> Any:
        config = load_config(self._base, self.trust_remote_code)
        validate_architecture(self.name, config)
        select_auto_class(self.name, config)
        return config

    def _hash_files(self) -> str:
        files = self._base.fetch_weights(get_weight_names(self._base_config))
        if self._adapter is not None:
            files += self._adapter.fetch_weights(ADAPTER_WEIGHT_NAMES)
        if self.trust_remote_code:
            files += self._fetch_remote_code()
        adapter_config = self._checkpoint.read_json("adapter_config.json")
        adapter_settings = {key: value for key, value in adapter_config.items() if "path" not in key}
        return hash_weight_files(files, [self._base.read_json("config.json"), adapter_settings], self.eos_ids)

    def _fetch_remote_code(self) -> list[Path]:
        """The modules that define the config and the model, and those that they import."""
        from transformers.dynamic_module_utils import get_relative_import_files

        auto_map, files = getattr(self._base_config, "auto_map", None) or {}, set()
        for key in auto_map.keys() & {"AutoConfig", select_auto_class(self.name, self._base_config)}:
            repository, _, class_path = auto_map[key].rpartition("--")
            checkpoint = self._resolve_checkpoint(repository) if repository else self._base
            checkpoint.fetch_files(checkpoint.find_files("*.py"))
            (module_file,) = checkpoint.fetch_files([f"{class_path.rpartition('.')[0]}.py"])
            files |= {module_file, *map(Path, get_relative_import_files(module_file))}
        return list(files)
