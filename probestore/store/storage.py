"""The file operations that a store needs, and their implementation on a local or shared disk.

Zarr's LocalStore renames files without flushing them, and copies what it reads, so this module does not use it.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from probestore.errors import InvalidInputError, ProbestoreError, TransientStorageError
from probestore.store.exclusive_rename import publish_file

PARTIAL_SUFFIX = ".partial"

_TRANSIENT_ERRNOS = {
    *(errno.EIO, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ESTALE, errno.ETIMEDOUT, errno.EPIPE),
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_INVALID_LOCATION_ERRNOS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL),
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
}


class Storage(Protocol):
    """Files under one root. Keys are relative and use "/". Failures raise OSError."""

    location: str
    read_size_bytes: int  # the size at which one read is efficient
    concurrent_read_count: int  # enough to hide the latency of a read

    def write(self, key: str, buffers: Iterable[bytes | np.ndarray]) -> None:
        """Write a file that no other writer uses. It is durable once `flush` has been called on it."""

    def flush(self, keys: Sequence[str]) -> None: ...

    def set_if_not_exists(self, key: str, data: bytes) -> None:
        """Create a durable file atomically, unless `key` exists."""

    def replace(self, key: str, data: bytes) -> None:
        """Create or overwrite a file atomically."""

    def read_files(self, keys: Sequence[str]) -> list[bytes | None]:
        """Read small files; return None for each that is missing."""

    def read_into(self, key: str, offset: int, buffers: Sequence[np.ndarray]) -> int:
        """Fill byte buffers in turn, and return the byte count. It is short only at the end of the file."""

    def get_size(self, key: str) -> int: ...

    def list_names(self, directories: Sequence[str]) -> list[list[str]]:
        """List the entries of each directory. A missing directory has none."""

    def delete(self, key: str) -> None:
        """Delete a file or a directory tree, if it exists."""

    def remove_empty_directory(self, directory: str) -> None:
        """Remove a directory if it is empty."""

    def get_free_bytes(self) -> int | None: ...


def open_storage(location: str | os.PathLike[str]) -> Storage:
    location = os.fspath(location)
    if location.startswith("s3://"):
        from probestore.store.s3_storage import S3Storage

        return S3Storage(location)
    if "://" in location:
        raise InvalidInputError(f"a store is a directory or an s3:// address, not {location}")
    return LocalStorage(location)


def select_error_type(error: OSError) -> type[ProbestoreError]:
    """A full disk, like any errno that is not listed, is neither transient nor an invalid location."""
    if error.errno in _TRANSIENT_ERRNOS:
        return TransientStorageError
    return InvalidInputError if error.errno in _INVALID_LOCATION_ERRNOS else ProbestoreError


@contextmanager
def translate_storage_errors(storage: Storage, action: str) -> Iterator[None]:
    """Raise an OSError as the ProbestoreError of `select_error_type`, with a one-line message."""
    try:
        yield
    except OSError as error:
        raise select_error_type(error)(f"cannot {action} {storage.location}: {error.strerror or error}") from error


class LocalStorage:
    read_size_bytes = 1 << 23  # small enough to stay in the CPU cache, large enough to seldom need the GIL
    concurrent_read_count = 1

    def __init__(self, location: str) -> None:
        self.location = str(Path(location).expanduser().resolve())

    def _get_path(self, key: str) -> str:
        return f"{self.location}/{key}"

    def write(self, key: str, buffers: Iterable[bytes | np.ndarray]) -> None:
        os.makedirs(os.path.dirname(self._get_path(key)), exist_ok=True)
        with open(self._get_path(key), "xb") as file:
            file.writelines(buffers)

    def flush(self, keys: Sequence[str]) -> None:
        directories = dict.fromkeys(str(directory) for key in keys for directory in Path(key).parents)
        for key in (*keys, *directories):
            _fsync_path(self._get_path(key))

    def set_if_not_exists(self, key: str, data: bytes) -> None:
        directory = os.path.dirname(key) or "."
        temporary_key = f"{directory}/{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
        try:
            self.write(temporary_key, [data])
            _fsync_path(self._get_path(temporary_key))
            publish_file(self._get_path(temporary_key), self._get_path(key))
        except FileExistsError, FileNotFoundError:
            # A concurrent writer that created `key` may also have deleted this temporary file.
            if not os.path.exists(self._get_path(key)):
                raise
        finally:
            self.delete(temporary_key)
        _fsync_path(self._get_path(directory))

    def replace(self, key: str, data: bytes) -> None:
        while True:
            temporary_key = os.path.join(os.path.dirname(key), f"{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
            try:
                self.write(temporary_key, [data])
                # Another writer's clean-up may delete the temporary file, which is then written again.
                with suppress(FileNotFoundError):
                    _fsync_path(self._get_path(temporary_key))
                    os.replace(self._get_path(temporary_key), self._get_path(key))
                    return
            finally:
                self.delete(temporary_key)

    def read_files(self, keys: Sequence[str]) -> list[bytes | None]:
        files: list[bytes | None] = [None] * len(keys)
        for index, key in enumerate(keys):
            with suppress(FileNotFoundError), open(self._get_path(key), "rb", buffering=0) as file:
                files[index] = file.read()
        return files

    def read_into(self, key: str, offset: int, buffers: Sequence[np.ndarray]) -> int:
        descriptor = os.open(self._get_path(key), os.O_RDONLY)
        try:
            total_bytes, expected_bytes = 0, sum(map(len, buffers))
            # Network and FUSE file systems may return fewer bytes than the file has.
            while byte_count := os.preadv(descriptor, buffers, offset + total_bytes):
                total_bytes += byte_count
                if total_bytes == expected_bytes:
                    break
                buffers = _skip_bytes(buffers, byte_count)
            return total_bytes
        finally:
            os.close(descriptor)

    def get_size(self, key: str) -> int:
        return os.path.getsize(self._get_path(key))

    def list_names(self, directories: Sequence[str]) -> list[list[str]]:
        listings: list[list[str]] = [[] for _ in directories]
        for index, directory in enumerate(directories):
            with suppress(FileNotFoundError):
                listings[index] = os.listdir(self._get_path(directory))
        return listings

    def delete(self, key: str) -> None:
        if os.path.isdir(self._get_path(key)):
            # Its writer, or another run's clean-up, may be changing the directory concurrently.
            shutil.rmtree(self._get_path(key), ignore_errors=True)
        else:
            Path(self._get_path(key)).unlink(missing_ok=True)

    def remove_empty_directory(self, directory: str) -> None:
        with suppress(OSError):
            os.rmdir(self._get_path(directory))

    def get_free_bytes(self) -> int | None:
        root = Path(self.location)
        return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def _skip_bytes(buffers: Sequence[np.ndarray], byte_count: int) -> list[np.ndarray]:
    remaining = []
    for buffer in buffers:
        if byte_count < len(buffer):
            remaining.append(buffer[byte_count:])
        byte_count = max(byte_count - len(buffer), 0)
    return remaining


def _fsync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
