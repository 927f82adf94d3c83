"""Lists and opens input files: local ones, S3 objects, and other addresses through fsspec."""

import glob
import os
import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import IO

import fsspec


class FileSystem(ABC):
    """A `directory` ends with a slash. Listings are recursive, and give each file's size by its full path."""

    def normalize_path(self, path: str) -> str:
        return path

    @abstractmethod
    def get_file_size(self, path: str) -> int | None:
        """None if `path` is not a file, and 0 if its size is unknown."""

    @abstractmethod
    def is_directory(self, directory: str) -> bool: ...

    @abstractmethod
    def list_files(self, directory: str) -> dict[str, int]: ...

    @abstractmethod
    def match_pattern(self, pattern: str) -> dict[str, int]:
        """The files that match. Directories that match are not expanded."""

    @abstractmethod
    def open_file(self, path: str) -> AbstractContextManager[IO[bytes]]: ...


def get_file_system(path: str) -> FileSystem:
    if path.startswith("s3://"):
        return _S3FileSystem()
    return _FsspecFileSystem(path) if "://" in path.removeprefix("file://") else _LocalFileSystem()


def split_pattern(path: str) -> tuple[str, str]:
    """The directory before the first name that has a wildcard, and the rest, which is empty if there is none."""
    wildcard = re.search(r"[^/]*[*?\[]", path)
    return (path[: wildcard.start()], path[wildcard.start() :]) if wildcard else (path, "")


class _LocalFileSystem(FileSystem):
    def normalize_path(self, path: str) -> str:
        return os.path.expanduser(path.removeprefix("file://"))

    def get_file_size(self, path: str) -> int | None:
        return os.path.getsize(path) if os.path.exists(path) and not os.path.isdir(path) else None

    def is_directory(self, directory: str) -> bool:
        return os.path.isdir(directory)

    def list_files(self, directory: str) -> dict[str, int]:
        sizes = {}
        with os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir():
                    sizes[entry.path] = self.get_file_size(entry.path) or 0
                elif not entry.name.startswith("."):
                    sizes |= self.list_files(entry.path)
        return sizes

    def match_pattern(self, pattern: str) -> dict[str, int]:
        paths = glob.iglob(pattern, recursive=True)
        return {path: self.get_file_size(path) or 0 for path in paths if not os.path.isdir(path)}

    def open_file(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return open(path, "rb")


class _S3FileSystem(FileSystem):
    def __init__(self) -> None:
        from probestore import s3

        self._s3 = s3

    def get_file_size(self, path: str) -> int | None:
        location = self._s3.S3Location(path)
        try:
            return location.get_size(location.key) if location.key and not path.endswith("/") else None
        except FileNotFoundError:
            return None

    def is_directory(self, directory: str) -> bool:
        location = self._s3.S3Location(directory)
        return bool(location.request("list_objects_v2", Prefix=location.key, MaxKeys=1).get("Contents"))

    def list_files(self, directory: str) -> dict[str, int]:
        location = self._s3.S3Location(directory)
        return {
            f"s3://{location.bucket}/{entry['Key']}": entry["Size"]
            for page in location.iterate_list_pages(location.key)
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")
        }

    def match_pattern(self, pattern: str) -> dict[str, int]:
        base, relative_pattern = split_pattern(pattern)
        expression = re.compile(glob.translate(relative_pattern, recursive=True, seps="/"))
        sizes = self.list_files(re.split(r"[*?\[]", pattern)[0])  # S3 lists by any prefix of a key.
        return {path: size for path, size in sizes.items() if expression.match(path.removeprefix(base))}

    def open_file(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return self._s3.open_object(path)


class _FsspecFileSystem(FileSystem):
    def __init__(self, address: str) -> None:
        self._file_system = fsspec.url_to_fs(address)[0]

    def get_file_size(self, path: str) -> int | None:
        try:
            info = self._file_system.info(self._strip_address(path))
        except FileNotFoundError:
            return None
        return None if info["type"] == "directory" else info["size"] or 0

    def is_directory(self, directory: str) -> bool:
        return self._file_system.isdir(self._strip_address(directory).rstrip("/"))

    def list_files(self, directory: str) -> dict[str, int]:
        return self._restore_addresses(directory, self._file_system.find(self._strip_address(directory), detail=True))

    def match_pattern(self, pattern: str) -> dict[str, int]:
        infos = self._file_system.glob(self._strip_address(pattern), detail=True)
        return self._restore_addresses(split_pattern(pattern)[0], infos)

    def open_file(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return fsspec.open(path, "rb")

    def _strip_address(self, address: str) -> str:
        return fsspec.url_to_fs(address)[1]

    def _restore_addresses(self, directory: str, infos: dict[str, dict]) -> dict[str, int]:
        """fsspec lists paths without their protocol."""
        prefix = f"{self._strip_address(directory).rstrip('/')}/"
        return {
            directory + path.removeprefix(prefix): info["size"] or 0
            for path, info in infos.items()
            if info["type"] != "directory"
        }
