"""Planning COUNT (200,000) prompts in one process: `python -m benchmarks.store_planning [few-shot|short] [COUNT]`.

The baseline only tokenises them. It is timed on 50,000, and scaled.
"""

import json
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common import report_results
from benchmarks.store_harvesting import DATA_PATH, MODEL_NAME, build_few_shot_template
from probestore.config import InputConfig
from probestore.data import read_rows
from probestore.harvesting.api import plan_harvest
from probestore.harvesting.input_stream import InputStream
from probestore.harvesting.planner import RowGroupPlanner
from probestore.harvesting.prompt_texts import RenderingOptions
from probestore.models.source import ModelSource

TOKENIZER_BATCH_SIZE = 2048
BASELINE_ROW_COUNT = 50_000


def measure_planning(kind: str, directory: Path, row_count: int = 200_000) -> dict[str, Any]:
    sentences = read_rows(DATA_PATH)["text"].to_pylist()
    with (directory / "rows.jsonl").open("w") as file:
        for row in range(row_count):
            print(json.dumps({"text": f"{row}: {sentences[row % len(sentences)]}", "label": row % 2}), file=file)
    source, template = ModelSource(MODEL_NAME), build_few_shot_template() if kind == "few-shot" else None
    settings = plan_harvest(sentences[:2], source, directory / "store").settings
    planner = RowGroupPlanner(source, template, RenderingOptions(), settings, truncate=False)
    start = time.perf_counter()
    stream = InputStream(planner, directory / "rows.jsonl", None, InputConfig())
    part_count = sum(len(group.planned.rows_by_part) for group in iter(stream.take_rows, None))
    seconds, peak_gigabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    tokenizer_seconds = 0.0
    sample = read_rows(directory / "rows.jsonl").slice(max(0, row_count - BASELINE_ROW_COUNT))
    for first_row in range(0, len(sample), TOKENIZER_BATCH_SIZE):
        rows = sample.slice(first_row, TOKENIZER_BATCH_SIZE)
        texts = template.render(rows) if template else rows["text"].to_pylist()
        batch_start = time.perf_counter()
        [encoding.ids for encoding in source.prompt_tokenizer.backend.encode_batch_fast(texts)]
        tokenizer_seconds += (time.perf_counter() - batch_start) * row_count / len(sample)
    metrics = {
        "seconds": seconds,
        "tokenising": tokenizer_seconds,
        "ratio": seconds / tokenizer_seconds,
        "peak GB": peak_gigabytes,
    }
    return {"work": f"plan {row_count:,} {kind}", **metrics, "parts": part_count}


if __name__ == "__main__":
    kind = sys.argv[1] if sys.argv[1:] else "few-shot"
    with TemporaryDirectory() as temporary_directory:
        result = measure_planning(kind, Path(temporary_directory), *map(int, sys.argv[2:]))
    report_results(f"store_planning_{kind}", [result])
