"""Paths, glob patterns and directories to a list of input files in a stable order."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast, get_args
from urllib.parse import unquote

from probestore.data.file_systems import FileSystem, get_file_system, split_pattern
from probestore.data.options import Format
from probestore.errors import InvalidInputError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}

_FORMAT_ALIASES = {"ndjson": "jsonl", "pq": "parquet", "tab": "tsv", "feather": "arrow"}
_SPREADSHEET_SUFFIXES = ("xlsx", "xlsm", "xls", "ods")
_METADATA_NAME = re.compile(r"(readme|licen[cs]e)(\.(md|rst|txt))?|(state|dataset_(infos?|dict))\.json", re.IGNORECASE)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class InputFile:
    """`size` is 0 where it is unknown. `partition` holds the columns that directories named KEY=VALUE give."""

    path: str
    size: int
    format: Format
    compression: str | None
    partition: Mapping[str, str | None] = field(default_factory=dict)


def resolve_paths(paths: Sequence[str], file_format: Format | None) -> list[InputFile]:
    """`paths` keep their order, and each pattern or directory expands in natural order: 2 precedes 10."""
    files: list[InputFile] = []
    for path in paths:
        with translate_file_errors(path):
            sizes, directory = _expand_path(get_file_system(path), path)
        new_files = [_describe_file(file_path, size, file_format, directory) for file_path, size in sizes.items()]
        if directory and len(by_format := {file.format: file.path for file in new_files}) > 1:
            raise InvalidInputError(
                f"{path} holds files of several formats ({', '.join(by_format.values())}): "
                f"choose with a pattern, such as '{directory}**/*.{new_files[-1].path.rpartition('.')[2]}'"
            )
        files += new_files
    return files


@contextmanager
def translate_file_errors(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InvalidInputError(f"{path[:300]}: no such file") from None
    except Exception as error:  # each file system and decompressor has errors of its own
        reason = str(getattr(error, "strerror", None) or error).strip().partition("\n")[0]
        raise InvalidInputError(f"{path[:300]}: {reason or type(error).__name__}") from error


def _expand_path(file_system: FileSystem, path: str) -> tuple[dict[str, int], str | None]:
    """The size of each file that `path` stands for, and `path` with a final slash if it is a directory."""
    path = file_system.normalize_path(path)
    if (size := file_system.get_file_size(path)) is not None:
        return {path: size}, None
    if file_system.is_directory(directory := f"{path.removesuffix('/')}/" if path else ""):
        if not (sizes := _list_directory(file_system, directory)):
            raise InvalidInputError("the directory has no data files")
        return sizes, directory
    base, pattern = split_pattern(path)
    if not pattern:
        raise FileNotFoundError(path)
    includes_hidden = _is_hidden(pattern)
    sizes = {
        file_path: size
        for file_path, size in _sort_naturally(file_system.match_pattern(path)).items()
        if includes_hidden or _is_data_file(file_path.removeprefix(base))
    }
    if not sizes:
        raise InvalidInputError("no such file, and no file matches it as a pattern")
    return sizes, None


def _list_directory(file_system: FileSystem, directory: str) -> dict[str, int]:
    sizes = _sort_naturally(file_system.list_files(directory))
    for name in ("dataset_dict.json", "state.json"):  # from `save_to_disk` of Hugging Face datasets
        if directory + name not in sizes:
            continue
        with file_system.open_file(directory + name) as file:
            metadata = json.load(file)
        if "splits" in metadata:
            raise InvalidInputError(
                f"choose one split of the dataset: {', '.join(directory + split for split in metadata['splits'])}"
            )
        if "_data_files" in metadata:  # Other Arrow files beside these are caches, which repeat rows.
            paths = [directory + entry["filename"] for entry in metadata["_data_files"]]
            if missing_paths := [path for path in paths if path not in sizes]:
                raise InvalidInputError(f"state.json lists {missing_paths[0]}, which does not exist")
            return {path: sizes[path] for path in paths}
    return {path: size for path, size in sizes.items() if _is_data_file(path.removeprefix(directory))}


def _sort_naturally(sizes: Mapping[str, int]) -> dict[str, int]:
    def get_sort_key(path: str) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", path)
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path

    return {path: sizes[path] for path in sorted(sizes, key=get_sort_key)}


def _is_hidden(relative_path: str) -> bool:
    return any(name.startswith((".", "_")) and "=" not in name for name in relative_path.split("/"))


def _is_data_file(relative_path: str) -> bool:
    name = relative_path.rpartition("/")[2]
    is_dataset_cache = re.fullmatch(r"cache-[0-9a-f]{16}.*\.arrow", name)
    return not (_is_hidden(relative_path) or _METADATA_NAME.fullmatch(name) or is_dataset_cache)


def _describe_file(path: str, size: int, file_format: Format | None, directory: str | None) -> InputFile:
    stem, suffix = os.path.splitext(path.lower())
    if compression := COMPRESSIONS.get(suffix):
        suffix = os.path.splitext(stem)[1]
    format_name = file_format or _FORMAT_ALIASES.get(suffix[1:], suffix[1:])
    if format_name in _SPREADSHEET_SUFFIXES:
        raise InvalidInputError(f"{path}: spreadsheets are not supported: save the sheet as CSV (UTF-8)")
    if format_name not in get_args(Format):
        raise InvalidInputError(
            f"{path[:300]}: the file extension is not a known format: set --read format={'|'.join(get_args(Format))}"
            + (", or choose the data files with a pattern" if directory else "")
        )
    directory_names = path.removeprefix(directory).split("/")[:-1] if directory and format_name == "parquet" else []
    partition = {
        unquote(key): None if value == _NULL_PARTITION else unquote(value)
        for key, separator, value in (name.partition("=") for name in directory_names)
        if separator
    }
    return InputFile(path, size, cast(Format, format_name), compression, partition)
