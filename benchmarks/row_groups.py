"""CPU time and memory to stream a corpus as row groups and hash them, as the driver of a resumed harvest does.

python -m benchmarks.row_groups [--megabytes 200]
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import report_results

ROW_BYTES = 2000
COPY_COUNT = 5  # The large input lists the same file this many times.
# A new process for each measurement, so that its peak memory is its own.
MEASURE_SCRIPT = """
import json, re, sys, time
from pathlib import Path
import probestore.data.files
from probestore.data.row_groups import iterate_row_groups

start = time.process_time()
byte_count = sum(group.byte_count for group in iterate_row_groups([*map(Path, sys.argv[1:])]) if group.content_hash)
peak_kilobytes = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
print(json.dumps([(time.process_time() - start) / byte_count * 1e9, peak_kilobytes / 1000]))
"""


def write_files(directory: Path, row_count: int) -> list[Path]:
    generator = np.random.default_rng(0)
    words = [generator.bytes(length).hex() for length in generator.integers(1, 4, 5000)]
    texts = [
        " ".join(map(words.__getitem__, row.tolist()))
        for row in generator.zipf(1.2, (row_count, ROW_BYTES // 5)) % 5000
    ]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    (directory / "rows.jsonl").write_bytes(lines)
    (directory / "rows.jsonl.zst").write_bytes(pa.compress(lines, "zstd"))
    with open(directory / "rows.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(zip(["text", *texts], strict=True))
    pq.write_table(pa.table({"text": texts}), directory / "rows.parquet", row_group_size=row_count)
    return sorted(directory.iterdir())


def measure_scan(paths: list[Path]) -> list[float]:
    return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE_SCRIPT, *paths]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    row_count = parser.parse_args().megabytes * 1_000_000 // ROW_BYTES
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for path in write_files(Path(directory), row_count):
            (_, small_peak), (seconds, large_peak) = measure_scan([path]), measure_scan([path] * COPY_COUNT)
            results.append(
                {
                    "file": path.name,
                    "CPU s/GB": seconds,
                    "peak MB": small_peak,
                    f"peak MB, {COPY_COUNT}x the input": large_peak,
                    "ratio": large_peak / small_peak,
                }
            )
    report_results("row_groups", results)


if __name__ == "__main__":
    main()
