"""The files of a model in a directory or a hub repository. The libraries are only ever given a local directory."""

import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from probestore.errors import InvalidInputError
from probestore.models.hub import download_file, get_snapshot_directory, list_repository

MODEL_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    """`commit` is None for a directory. A resolved checkpoint pickles whole, so that workers do not ask the hub."""

    name: str
    commit: str | None
    file_names: frozenset[str]

    @staticmethod
    def resolve(name: str, revision: str | None = None) -> Checkpoint:
        with translate_load_errors(name):
            if not os.path.isabs(name):
                return Checkpoint(name, *list_repository(name, revision))
            if not os.path.isdir(name):
                raise InvalidInputError(f"cannot load model {name!r}: there is no such directory")
            return Checkpoint(name, None, frozenset(os.listdir(name)))

    @property
    def directory(self) -> Path:
        """Holds the files that have been fetched."""
        return Path(self.name) if self.commit is None else get_snapshot_directory(self.name, self.commit)

    def find_files(self, *patterns: str) -> list[str]:
        return sorted(name for name in self.file_names if any(_matches(name, pattern) for pattern in patterns))

    def fetch_files(self, file_names: list[str]) -> list[Path]:
        paths = [self.directory / file_name for file_name in file_names]
        for file_name, path in zip(file_names, paths, strict=True):
            if not (path.is_file() if self.commit is None else file_name in self.file_names):
                raise InvalidInputError(f"cannot load model {self.name!r}: its file {file_name} is missing")
        if commit := self.commit:
            with translate_load_errors(self.name), ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda file_name: download_file(self.name, commit, file_name), file_names))
        return paths

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Empty if the checkpoint has no such file."""
        if file_name not in self.file_names:
            return {}
        (path,) = self.fetch_files([file_name])
        with translate_load_errors(self.name):
            return json.loads(path.read_bytes())

    def list_weight_files(self, weight_names: tuple[str, ...]) -> list[str]:
        """The first of `weight_names` that exists, as one file or as the shards that its index names."""
        for name in weight_names:
            if name in self.file_names:
                return [name]
            if weight_map := self.read_json(f"{name}.index.json").get("weight_map"):
                return sorted(set(weight_map.values()))
        return []

    def fetch_weights(self, weight_names: tuple[str, ...]) -> list[Path]:
        if not (file_names := self.list_weight_files(weight_names)):
            raise InvalidInputError(f"cannot load model {self.name!r}: it has no weight files ({weight_names[0]})")
        return self.fetch_files(file_names)


def _matches(file_name: str, pattern: str) -> bool:
    return file_name.count("/") == pattern.count("/") and fnmatch(file_name, pattern)


def normalize_model_name(name: str | os.PathLike[str]) -> str:
    """Directories become absolute, since workers run elsewhere. Hub names stay."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) or path.startswith(".") else path


@contextmanager
def translate_load_errors(name: str, *other_errors: type[Exception]) -> Iterator[None]:
    from safetensors import SafetensorError

    load_errors: tuple[type[Exception], ...] = (OSError, ValueError, ImportError, SafetensorError, *other_errors)
    try:
        yield
    except load_errors as error:
        first_line = re.sub(r"(?s)(?<!:)\n.*", "", str(error).strip())
        raise InvalidInputError(f"cannot load model {name!r}: {' '.join(first_line.split())[:500]}") from None
