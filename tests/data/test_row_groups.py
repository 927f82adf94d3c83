import gzip
import io
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probestore.data import line_chunks, read_rows, sampling
from probestore.data.cells import iterate_records
from probestore.data.lines import read_numbered_lines
from probestore.data.options import ReadOptions
from probestore.data.prompts import get_raw_prompts
from probestore.data.row_groups import iterate_row_groups
from probestore.data.row_sizes import measure_arrow_rows
from probestore.errors import InvalidInputError

ROWS = [{"text": f"row {index} " + "x" * (index * 7 % 23), "label": str(index % 2)} for index in range(60)]
FORMATS = ["jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_rows(name, rows):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, row_group_size=len(rows) // 3 + 1)
    elif name.endswith(".arrow"):
        with pa.ipc.new_stream(name, (table := pa.Table.from_pylist(rows)).schema) as writer:
            writer.write_table(table, max_chunksize=len(rows) // 3 + 1)
    else:
        lines = map(",".join, [rows[0], *map(dict.values, rows)]) if ".csv" in name else map(json.dumps, rows)
        data = "\n".join(lines).encode()
        compress = {".gz": gzip.compress, ".zst": lambda data: pa.compress(data, "zstd")}.get(Path(name).suffix, bytes)
        Path(name).write_bytes(compress(data))
    return name


def read_groups(source, **options):
    return list(iterate_row_groups(source, **{"max_bytes": 300} | options))


def get_boundaries(groups):
    return [(group.first_row, group.row_count, group.byte_count, group.is_full) for group in groups]


def get_hashes(source, **options):
    return [group.content_hash for group in read_groups(source, **options)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_boundaries_depend_on_neither_files_nor_later_rows(suffix):
    groups = read_groups(write_rows(f"all.{suffix}", ROWS))
    assert len(groups) > 3 and [group.index for group in groups] == list(range(len(groups)))
    assert all(300 <= group.byte_count < 360 for group in groups[:-1])
    assert [row for group in groups for row in pickle.loads(pickle.dumps(group)).read().to_pylist()] == ROWS

    for index, (start, stop) in enumerate(itertools.pairwise([0, 2, 25, 27, 60])):
        write_rows(f"shard-{index}.{suffix}", ROWS[start:stop])
    assert get_boundaries(read_groups("shard-*")) == get_boundaries(groups)
    for short_groups in read_groups(write_rows(f"short.{suffix}", ROWS[:41])), read_groups("shard-*", limit=41):
        assert get_boundaries(short_groups)[:-1] == get_boundaries(groups)[: len(short_groups) - 1]
        assert sum(group.row_count for group in short_groups) == 41


@pytest.mark.parametrize("suffix", FORMATS)
def test_hash_changes_with_any_row_or_alias(suffix):
    hashes = get_hashes(write_rows(f"a.{suffix}", ROWS))
    assert get_hashes(write_rows(f"b.{suffix}", ROWS)) == hashes
    changed_hashes = get_hashes(write_rows(f"c.{suffix}", [ROWS[0] | {"label": "7"}, *ROWS[1:]]))
    assert changed_hashes[0] != hashes[0] and changed_hashes[2:] == hashes[2:]
    assert not set(hashes) & set(get_hashes(f"a.{suffix}", columns=["text=label"]))


def test_hash_of_lines_covers_format_and_ignores_sharding():
    write_rows("shard-0.jsonl.zst", ROWS[:7]), write_rows("shard-1.jsonl", ROWS[7:])
    assert get_hashes("shard-*") == get_hashes(write_rows("all.jsonl", ROWS))
    assert get_hashes("all.jsonl", options={"format": "txt"})[0] != get_hashes("all.jsonl")[0]


@pytest.mark.parametrize("source", [ROWS, pa.Table.from_pylist(ROWS)])
def test_small_input_is_one_group(source):
    (group,) = iterate_row_groups(source)
    assert (group.is_full, group.estimated_total_rows, group.get_location(3)) == (False, 60, "")
    assert group.read().equals(read_rows(source))
    assert [group.row_count for group in iterate_row_groups(source, max_rows=25)] == [25, 25, 10]


def test_iterators_and_iterable_datasets_are_streamed():
    datasets = pytest.importorskip("datasets")

    def generate_rows():
        for index in itertools.count():
            assert index < 5000
            yield {"text": str(index)}

    features = datasets.Features(text=datasets.Value("string"))
    streams = [datasets.IterableDataset.from_generator(generate_rows, features) for features in (None, features)]
    for source in [generate_rows(), *streams]:
        groups = iterate_row_groups(source, max_rows=2)
        assert [next(groups).read()["text"].to_pylist() for _ in range(2)] == [["0", "1"], ["2", "3"]]


def test_pickled_group_holds_only_its_own_rows():
    table = pa.table({"text": [f"{index:100}" for index in range(5000)]})
    assert len(pickle.dumps(next(iterate_row_groups(table, max_rows=10)))) < 5000


def test_huge_parquet_row_group_is_not_loaded_whole():
    values = np.random.default_rng(0).bytes(32 << 20)
    column = pa.FixedSizeBinaryArray.from_buffers(pa.binary(1024), 32 << 10, [None, pa.py_buffer(values)])
    pq.write_table(pa.table({"blob": column}), "a.parquet", compression="none", use_dictionary=False)
    initial_bytes = pa.total_allocated_bytes()
    allocated_bytes = [pa.total_allocated_bytes() for _ in iterate_row_groups("a.parquet", max_bytes=1 << 20)]
    assert len(allocated_bytes) > 1 and max(allocated_bytes) - initial_bytes < 20 << 20


@pytest.mark.parametrize(("suffix", "line_number"), [("jsonl", 61), ("csv", 62)])
def test_malformed_line_is_reported_only_with_its_group(suffix, line_number):
    with open(write_rows(f"a.{suffix}", ROWS), "a") as file:
        file.write("\n{,,x\n")
    row_count = 0
    with pytest.raises(InvalidInputError, match=f"^a.{suffix}: line {line_number} "):
        for group in iterate_row_groups(f"a.{suffix}", max_rows=20):
            row_count += len(group.read())
    assert row_count == 60


def test_row_errors_name_file_and_line():
    Path("1.csv").write_text('text,n\n"a\nb",1\n\nc,2\n')
    Path("2.jsonl").write_text('"d"\n\n{"text": " "}\n')
    write_rows("3.parquet", ROWS[:2])
    groups = read_groups("*", max_rows=3)
    locations = [groups[index // 3].get_location(index) for index in (0, 1, 2, 5)]
    assert locations == ["1.csv, line 2", "1.csv, line 5", "2.jsonl, line 1", "3.parquet, row 1"]
    with pytest.raises(InvalidInputError, match=r"^2\.jsonl, line 3: row 3 .*nothing"), groups[1].locate_errors():
        get_raw_prompts(groups[1].read(), groups[1].first_row)


def test_later_group_may_lack_an_aliased_column():
    rows = [{"text": "a", "gold": 1}, {"text": "b"}]
    groups = read_groups(rows, max_rows=1, columns=["label=gold"])
    records = [record for group in groups for record in iterate_records(group.add_aliases(group.read()))]
    assert records == list(iterate_records(read_rows(rows, columns=["label=gold"])))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("a \r\n\u2028\ufeff\u3000é", max_size=20), st.integers(1, 8), st.sampled_from(["utf-8", "utf-32"]))
def test_line_splitting_agrees_with_text_reader(text, block_bytes, encoding):
    data = text.replace("\ufeff\ufeff", "").encode(encoding)
    lines = read_numbered_lines(io.BytesIO(data), encoding)
    expected = [(line_number, line.rstrip("\r\n")) for line_number, line in lines if line.strip()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_chunks, "CHUNK_BYTES", block_bytes)
        chunks = line_chunks.iterate_line_chunks(
            line_chunks.TextChunk, io.BytesIO(data), ReadOptions(encoding=encoding)
        )
        assert [line for chunk in chunks for line in chunk.iterate_lines(100)] == expected


def test_arrow_row_sizes_cover_nested_types():
    table = pa.table(
        {
            "chat": [[{"content": "skipped"}], [{"content": "abc"}, {"content": "de"}], None, []],
            "ids": pa.array([[0], [1, 2], None, [3]], pa.large_list(pa.int16())),
            "label": pa.array(["x", "x", "long", None]).dictionary_encode(),
            "map": pa.array([[], [("k", "vv")], None, []], pa.map_(pa.string(), pa.string())),
            "view": pa.array(["x", None, "ab", ""], pa.string_view()),
            "number": [1, None, 2, None],
        }
    )
    assert measure_arrow_rows(table.slice(1)).tolist() == [5 + 16 + 1 + 3, 4 + 2 + 8, 8]


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst", "csv", "parquet"])
def test_sample_estimates_row_count(suffix, monkeypatch):
    monkeypatch.setattr(sampling, "SCANNED_BYTES", 1 << 20)
    generator = np.random.default_rng(0)
    for index, row_count in enumerate([3000, 100, 1000]):
        write_rows(f"{index}.{suffix}", [{"text": generator.bytes(500).hex()} for _ in range(row_count)])
    sample = sampling.sample_input("*", max_bytes=100_000)
    assert sample.estimated_total_rows == pytest.approx(4100, rel=0.15)
    assert len(sample.read()) == sample.row_count == pytest.approx(100, rel=0.15)
    assert sample.get_location(sample.row_count - 1).startswith("2.")
    assert sampling.sample_input("*", 7).estimated_total_rows == 7
    assert next(iterate_row_groups("*", max_rows=2000)).estimated_total_rows == pytest.approx(4100, rel=0.15)
