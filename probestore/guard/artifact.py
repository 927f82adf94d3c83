"""Saves a guard to its directory, and loads it."""

import os
from pathlib import Path

from probestore.errors import CorruptStoreError, InvalidInputError
from probestore.files import check_overwritable, lock_directory
from probestore.guard.contents import GuardContents
from probestore.guard.format import FORMAT, METADATA_FILE, TENSORS_FILE, decode_guard, encode_guard
from probestore.guard.storage import read_guard_files, write_guard_files


class GuardArtifact(GuardContents):
    def save(self, directory: str | os.PathLike[str], replaces: GuardArtifact | None = None) -> None:
        """Atomically replace the guard in `directory`. With `replaces`, raise if it now holds a different one."""
        check_guard_directory(directory := Path(directory))
        metadata, tensors = encode_guard(self)
        with lock_directory(directory):
            if replaces is not None and GuardArtifact.load(directory).certificate_id != replaces.certificate_id:
                raise InvalidInputError(
                    f"another command replaced the guard in {directory} while this one ran: run it again"
                )
            write_guard_files(directory, metadata, tensors)

    @staticmethod
    def load(directory: str | os.PathLike[str]) -> GuardArtifact:
        directory = Path(directory).expanduser()
        try:
            return decode_guard(GuardArtifact, *read_guard_files(directory), directory)
        except OSError as error:
            raise InvalidInputError(f"{directory} is not a guard: {error.filename}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CorruptStoreError(
                f"{directory / METADATA_FILE} is damaged: {type(error).__name__}: {error}"
            ) from None


def check_guard_directory(directory: Path) -> None:
    """Raise if saving a guard there would overwrite a file that probestore did not write."""
    for name in (METADATA_FILE, TENSORS_FILE):
        check_overwritable(directory / name, FORMAT)
