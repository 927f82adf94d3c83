"""Atomic replacement of a guard's two files.

Renaming guard.json into place is the commit. The new tensors are first written to a staging file that is named after
that guard.json's section checksums, and are renamed to probe.safetensors after the commit. A reader uses the
staging file if it exists, so both files belong to one guard at every step.
"""

import os
from pathlib import Path

from probestore.files import delete_files, move_file, write_atomically
from probestore.guard.format import METADATA_FILE, STAGING_FILE_PATTERN, TENSORS_FILE, get_staging_name


def write_guard_files(directory: Path, metadata: bytes, tensors: bytes) -> None:
    """The caller locks `directory`."""
    staging_path = directory / get_staging_name(metadata)
    write_atomically(staging_path, tensors)
    write_atomically(directory / METADATA_FILE, metadata)
    move_file(staging_path, directory / TENSORS_FILE)
    delete_files(list(directory.glob(STAGING_FILE_PATTERN.format("[0-9a-f]" * 16))))


def read_guard_files(directory: Path) -> tuple[bytes, bytes]:
    """The contents of guard.json and of its tensors. The read is repeated if a writer commits during it."""
    metadata_path = directory / METADATA_FILE
    while True:
        # While the file is open its inode cannot be reused, so an equal inode means that there was no commit.
        with metadata_path.open("rb") as file:
            metadata = file.read()
            try:
                tensors = (directory / get_staging_name(metadata)).read_bytes()
            except FileNotFoundError:
                tensors = (directory / TENSORS_FILE).read_bytes()
            if os.path.samestat(os.fstat(file.fileno()), metadata_path.stat()):
                return metadata, tensors
