"""Atomic writes, locks and ownership checks for output files."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from probestore.errors import InvalidInputError, ProbestoreError

# The text is compared with existing files, and must not change.
_MARKER_NAME, _MARKER_TEXT = "README.txt", "probestore wrote this folder, and replaces the files in it.\n"
_TEMPORARY_MARKER_NAME = re.compile(r"\.README\.txt\.[0-9a-f]{8}")


def write_atomically(path: Path, data: bytes) -> None:
    """Readers, and a run that is killed, see the old file or the new one, never a partial one."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with _translate_os_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            move_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


def move_file(source: Path, destination: Path) -> None:
    """Rename atomically, and flush the directory so that later operations cannot reach the disk first."""
    with _translate_os_errors("write", destination):
        source.replace(destination)
        _sync_directory(destination.parent)


def delete_files(paths: Sequence[Path]) -> None:
    """Delete those of `paths` that exist, in order."""
    for path in filter(Path.exists, paths):
        with _translate_os_errors("delete", path):
            path.unlink()
            _sync_directory(path.parent)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and exclude other writers. The kernel releases the lock when the process ends."""
    with ExitStack() as stack:
        with _translate_os_errors("write", directory):
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = stack.enter_context(_open_directory(directory))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ProbestoreError(
                    f"another probestore command is writing to {directory}: wait until it ends, or choose another --out"
                ) from None
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child may still hold the descriptor.
        yield


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_directory(directory: Path) -> None:
    with _open_directory(directory) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _translate_os_errors(operation: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProbestoreError(f"cannot {operation} {path}: {error.strerror}") from None


def check_overwritable(path: Path, marker: str) -> None:
    """Raise if writing `path` would replace a file that does not begin with probestore's `marker`."""
    if (existing_parent := next(parent for parent in path.absolute().parents if parent.exists())).is_file():
        raise InvalidInputError(f"{existing_parent} is a file, but must be a directory")
    if path.is_file():
        with path.open("rb") as file:
            if marker.encode() in file.read(512):
                return
    if path.exists():
        raise InvalidInputError(f"{path} was not written by probestore, and is left as it is: choose another --out")


def check_output_directory(directory: Path) -> None:
    """Raise if `directory` is not empty, unless `create_output_directory` created it."""
    check_overwritable(directory / _MARKER_NAME, _MARKER_TEXT)
    if not directory.is_dir() or (directory / _MARKER_NAME).exists():
        return
    # A process that is killed in `create_output_directory` leaves the marker's temporary file.
    if not all(_TEMPORARY_MARKER_NAME.fullmatch(path.name) for path in directory.iterdir()):
        raise InvalidInputError(
            f"{directory} was not written by probestore, and is left as it is: choose another --out"
        )


def create_output_directory(directory: Path) -> None:
    check_output_directory(directory)
    write_atomically(directory / _MARKER_NAME, _MARKER_TEXT.encode())
