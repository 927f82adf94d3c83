"""The store: activations in Zarr v3, committed part by part. `docs/format.md` specifies the files.

`open` reads a store, and `probestore.store.writer` writes one. Opening a store imports neither torch nor Arrow; reading
activations or tables does.
"""

import os

from probestore.store.catalog import Catalog
from probestore.store.format import HarvestSettings, SamplingSettings
from probestore.store.reader import Store, build_store
from probestore.store.score_scan import ScoreScan
from probestore.store.scores import TokenScores
from probestore.store.storage import open_storage

__all__ = ["HarvestSettings", "SamplingSettings", "ScoreScan", "Store", "TokenScores", "open"]


def open(location: str | os.PathLike[str]) -> Store:
    """Open a store for reading.

    Args:
        location: A directory or an s3:// address.

    Returns:
        The store. If it is unfinished there is a warning, and only its `finished_rows` can be read.

    Raises:
        InvalidInputError: There is no store at `location`, or its format is newer than this version reads.
        CorruptStoreError: A manifest is missing or fails its checksum.
        TransientStorageError: A read failed, and may succeed if it is retried.

    Example:
        probestore.open("acts.zarr").last(layer=15)  # [rows, width]
    """
    return build_store(Catalog.load(open_storage(location)))
