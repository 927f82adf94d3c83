"""Opening a store of 100,000 parts and reading one row: the time on a local disk, and the requests on S3.

Every manifest, plan and index is a real file, in the page cache. The part manifests are synthetic, and all name the
arrays of one real part. S3 is the loopback mock of the tests, so only its request counts mean anything.
"""

import argparse
import pickle
import tempfile
from pathlib import Path

import pytest

import probestore as ps
from benchmarks.common import measure_min_seconds, report_results
from probestore.store.catalog_index import delete_index
from probestore.store.storage import LocalStorage
from testing.cloned_stores import ROWS_PER_PART, upload_store, write_cloned_store
from testing.s3_mock import serve_bucket

TARGET_SECONDS = 1.0


def read_last_row(location: str | Path) -> None:
    assert ps.open(location).last(0, [-1])[0, 0] == ROWS_PER_PART


def measure_store(directory: Path, part_count: int, parts_per_row_group: int) -> dict[str, object]:
    store = write_cloned_store(directory, part_count, parts_per_row_group)
    indexed_seconds = measure_min_seconds(lambda: read_last_row(directory))
    with pytest.MonkeyPatch.context() as patch, serve_bucket(patch) as server:
        read_last_row(upload_store(directory, server, f"{directory.name}.zarr"))
    delete_index(LocalStorage(str(directory)))
    scan_seconds = measure_min_seconds(lambda: read_last_row(directory), repeats=1, warm_up=False)
    return {
        "parts": part_count,
        "parts in a row group": parts_per_row_group,
        "seconds": indexed_seconds,
        "seconds / target": indexed_seconds / TARGET_SECONDS,
        "seconds without the index": scan_seconds,
        "S3 requests": len(server.requests),
        "pickled bytes": len(pickle.dumps(store)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, default=100_000)
    parser.add_argument("--parts-per-row-group", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            measure_store(Path(directory, str(part_count)), part_count, arguments.parts_per_row_group)
            for part_count in (1000, arguments.parts)
        ]
    report_results("store-catalog", rows)


if __name__ == "__main__":
    main()
