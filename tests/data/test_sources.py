"""Several files, patterns, directories, zstd and Arrow."""

import gzip
import json
import os
import threading
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from probestore.data import read_rows
from probestore.data.cells import iterate_records
from probestore.errors import InvalidInputError
from testing.s3_mock import serve_bucket

TREE = {
    "corpus/shard-10.jsonl": b'"c"\n',
    "corpus/shard-2.jsonl": b'"a"\n"b"',
    "corpus/shard-3.jsonl": b"",
    "corpus/year/x.jsonl.gz": gzip.compress(b'"d"\n'),
    "corpus/_SUCCESS": b"",
    "corpus/README.txt": b"about",
    "corpus/.shard-2.jsonl.crc": b"\0",
    "corpus/_temporary/shard-1.jsonl": b'"unfinished"\n',
    "corpus/.ipynb_checkpoints/shard-1.jsonl": b'"copy"\n',
    "corpus-2/other.jsonl": b'"e"\n',
}


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def read_texts(source, limit=None):
    return read_rows(source, limit)["text"].to_pylist()


def compress_zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["local", "s3", "fsspec"])
def root(request, monkeypatch, tmp_path):
    if request.param == "local":
        write_files(TREE)
        yield ""
    elif request.param == "s3":
        with serve_bucket(monkeypatch) as server:
            server.objects |= TREE
            yield "s3://acts/"
    else:
        file_system = fsspec.filesystem("memory")
        file_system.pipe({f"/{tmp_path.name}/{name}": content for name, content in TREE.items()})
        yield f"memory://{tmp_path.name}/"
        file_system.rm(f"/{tmp_path.name}", recursive=True)


def test_patterns_and_directories_expand_in_natural_order(root):
    expected = {
        "corpus": "abcd",
        "corpus/": "abcd",
        "corpus/*": "abc",
        "corpus/shard-?.jsonl": "ab",
        "corpus/**/*.jsonl*": "abcd",
        "corpus*/[ox]*.jsonl": "e",
    }
    assert {path: "".join(read_texts(root + path)) for path in expected} == expected
    with pytest.raises(InvalidInputError, match=r"\*\.csv: .*no file matches"):
        read_rows(root + "corpus/*.csv")
    with pytest.raises(InvalidInputError, match="corp: no such file"):
        read_rows(root + "corp")


def test_existing_path_is_not_a_pattern():
    write_files({"a[1].txt": b"literal", "a1.txt": b"match", "d[1]/a.txt": b"inside"})
    assert read_texts("a[1].txt") == ["literal"]
    assert read_texts("d[1]") == ["inside"]


def test_list_holds_paths_only_if_it_starts_with_a_path_object():
    write_files({"a.txt": b"first", "b.txt": b"second"})
    assert read_texts(["b.txt", "a.txt"]) == read_texts(("b.txt", "a.txt")) == ["b.txt", "a.txt"]
    assert read_texts([Path("b.txt"), "a*.txt"]) == ["second", "first"]
    with pytest.raises(InvalidInputError, match="item 1 is 7"):
        read_rows([Path("a.txt"), 7])
    with pytest.raises(InvalidInputError, match=r"sorted\(paths\)"):
        read_rows(Path().glob("*.txt"))


def test_files_may_differ_in_columns_types_and_format():
    write_files({"1.jsonl": b'{"text": "a", "n": 3}', "2.csv": b"Text,n,id\nb,007,x\n"})
    pq.write_table(pa.table({"n": [2.5]}), "3.parquet")
    expected = [{"text": "a", "n": 3}, {"Text": "b", "n": "007", "id": "x"}, {"n": 2.5}]
    assert list(iterate_records(read_rows("*"))) == expected


def test_limit_stops_before_a_malformed_file():
    write_files({"1.jsonl": b'"a"\n"b"\n', "2.jsonl": b'"c"\n{\n'})
    assert read_texts("*.jsonl", 3) == ["a", "b", "c"]
    with pytest.raises(InvalidInputError, match=r"^2\.jsonl: line 2 is not valid JSON"):
        read_rows("*.jsonl")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"d/a.jsonl": b'"a"', "d/index.json": b"{}"}, r"several formats \(d/a.jsonl, d/index.json\)"),
        ({"d/a.jsonl": b'"a"', "d/part-1": b'"b"'}, "d/part-1: .*format="),
        ({"d/README.md": b"about"}, "no data files"),
        ({"d/a.XLSX": b"PK"}, "save the sheet as CSV"),
        ({"d/a.jsonl": b'"a"', "d/b.jsonl.zst": b""}, r"b\.jsonl\.zst: .*truncated"),
        ({"d/a.jsonl.zst": b'"a"\n'}, r"a\.jsonl\.zst: ZSTD"),
        ({"d/state.json": b'{"_data_files": [{"filename": "a.arrow"}]}'}, "lists d/a.arrow"),
    ],
)
def test_invalid_directory_error_names_cause(files, message):
    write_files(files)
    with pytest.raises(InvalidInputError, match=message):
        read_rows("d")


def test_zstd_frames_are_joined_and_truncation_is_an_error():
    frames = compress_zstd(b'text,n\n"a'), compress_zstd(b'b",1\nc,2\n')
    write_files({"a.csv.zst": b"".join(frames)})
    assert read_texts("a.csv.zst") == ["ab", "c"]
    frames = compress_zstd(b'"a"\n'), compress_zstd(b'"b"\n"c"\n')
    for length in range(1, len(frames[1])):
        write_files({"a.jsonl.zst": frames[0] + frames[1][:length]})
        with pytest.raises(InvalidInputError, match=r"a\.jsonl\.zst: Truncated"):
            read_rows("a.jsonl.zst")


def test_compressed_parquet_is_read():
    pq.write_table(pa.table({"text": ["a"]}), "a.parquet")
    write_files({"b.parquet.zst": compress_zstd(Path("a.parquet").read_bytes())})
    assert read_texts("b.parquet.zst") == ["a"]


def test_named_pipe_is_read():
    os.mkfifo("pipe.jsonl")
    threading.Thread(target=Path("pipe.jsonl").write_text, args=['"a"\n'], daemon=True).start()
    assert read_texts("pipe.jsonl") == ["a"]


def test_partitioned_parquet_directory_keeps_partition_columns():
    table = pa.table({"text": ["a", "b", "c"], "label": ["007", None, "x/y z"]})
    pq.write_to_dataset(table, "d", partition_cols=["label"])
    assert read_rows("d").sort_by("text").to_pylist() == table.to_pylist()


@pytest.mark.parametrize("open_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_file_is_read(open_writer):
    table = pa.table({"text": ["a", "b", "c"]})
    with open_writer("a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    assert read_rows("a.arrow").equals(table)
    write_files({"a.arrow": Path("a.arrow").read_bytes()[:-20]})
    with pytest.raises(InvalidInputError, match=r"a\.arrow: "):
        read_rows("a.arrow")


def test_saved_dataset_has_class_names_and_no_cached_rows():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, -1, 0]}, features)
    datasets.DatasetDict(train=dataset).save_to_disk("d", num_shards={"train": 2})
    datasets.load_from_disk("d/train").map(lambda row: row)
    assert list(Path("d/train").glob("cache-*.arrow"))
    expected = {"text": ["a", "b", "c"], "label": ["good", None, "bad"]}
    assert read_rows("d/train").to_pydict() == read_rows("d/train/*.arrow").to_pydict() == expected
    with pytest.raises(InvalidInputError, match="one split of the dataset: d/train"):
        read_rows("d")


def test_json_file_with_one_row_of_token_ids():
    write_files({"a.json": json.dumps({"input_ids": [5, 9]}).encode()})
    assert read_rows("a.json").to_pylist() == [{"input_ids": [5, 9]}]


@pytest.mark.parametrize(
    "row", [{"text": "a", "spans": [{"start": 0}, {"start": 1}]}, {"conversations": [{"from": "human", "value": "a"}]}]
)
def test_json_shard_of_one_line_is_one_row(row):
    write_files({"1.json": json.dumps(row).encode(), "2.json": json.dumps({"data": [row]}).encode()})
    assert read_rows("*.json").to_pylist() == [row, row]
