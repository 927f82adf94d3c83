import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestore import ProbestoreError
from probestore.data import read_rows
from probestore.data.lines import MAX_ROW_CHARACTERS
from probestore.data.prompts import get_raw_prompts

TEXTS = ["null", "NA", "007", 'two\nlines, and "quotes"; too', "a\u2028b\x85c", "2024-01-02", " é 毖 ", "{{ 7 * 7 }}"]
ROWS = [{"text": text, "label": str(index % 2)} for index, text in enumerate(TEXTS)]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def format_delimited(delimiter=",", line_ending="\n", rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\0").writerows([list(rows[0]), *map(dict.values, rows)])
    return text.getvalue().replace("\0", line_ending)  # csv refuses an ending that holds the delimiter


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, limit=None, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(tmp_path / name, limit, options=options).to_pylist()

    return write_and_read


EQUIVALENT_FILES = {
    "plain.csv": format_delimited(),
    "semicolons.csv": format_delimited(";"),
    "bars.csv": format_delimited("|"),
    "windows.CSV": "\ufeff" + format_delimited(line_ending="\r\n"),
    "blank-rows.csv": "\n" + format_delimited(line_ending="\n\n,\n"),
    "title.csv": "Reviews 2024\n\n" + format_delimited(),
    "padded-title.csv": "Reviews, 2024;\n;\n" + format_delimited(";"),
    "trailing-delimiters.csv": format_delimited(line_ending=",\n"),
    "plain.tsv": format_delimited("\t"),
    "really-commas.tsv": format_delimited(),
    "zipped.csv.gz": gzip.compress(format_delimited().encode()),
    "plain.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "list.json": json.dumps(ROWS, indent=1),
    "lines.json": LINES,
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "[odd] name*.jsonl": LINES,
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_equal_rows(read, name):
    assert read(name, EQUIVALENT_FILES[name]) == ROWS
    assert read(name, EQUIVALENT_FILES[name], limit=3) == ROWS[:3]


@pytest.mark.parametrize("limit", [None, 5, 100])
def test_parquet_is_read(tmp_path, limit):
    pq.write_table(pa.table(COLUMNS), tmp_path / "rows.parquet", row_group_size=2)
    assert read_rows(tmp_path / "rows.parquet", limit).to_pylist() == ROWS[:limit]


@given(
    st.lists(st.text(',;\t|"\n ab', min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;|"),
    st.sampled_from([["text"], ["text", "label"]]),
)
def test_csv_round_trip(tmp_path_factory, texts, delimiter, names):
    rows = [dict.fromkeys(names, text) for text in texts]
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    path.write_text(format_delimited(delimiter if len(names) > 1 else ",", rows=rows), newline="")
    assert read_rows(path).to_pylist() == rows


def test_text_file_has_one_prompt_per_line(read):
    assert read("a.txt", "\ufefftext\r\n\n a\u2028b\x0c \n") == [{"text": "text"}, {"text": " a\u2028b\x0c "}]


def test_skipped_title_logs_warning(read, caplog):
    read("a.csv", EQUIVALENT_FILES["title.csv"])
    assert "line 1" in caplog.text and "Reviews 2024" in caplog.text


def test_single_column_may_contain_delimiters(read):
    texts = ["good; very", "bad; not | awful", "so; so"]
    assert read("a.csv", "text\n" + "\n".join(texts)) == [{"text": text} for text in texts]
    assert read("a.tsv", "text\na, b\nc, d\n") == [{"text": "a, b"}, {"text": "c, d"}]


def test_spaces_after_delimiters_are_dropped_only_if_the_header_has_them(read):
    assert read("a.csv", 'id, text\n1, "a, b"\n') == [{"id": "1", "text": "a, b"}]
    assert read("a.csv", "id,text\n1, a\n") == [{"id": "1", "text": " a"}]


def test_unnamed_index_column_is_kept(read):
    assert read("a.csv", ",text\n0,a\n") == [{"column 1": "0", "text": "a"}]


def test_chats_are_equal_in_every_format(tmp_path, read):
    chats = [
        [{"role": "user", "content": "hi"}],
        [{"role": "system", "content": "be brief", "name": "rules"}, {"role": "user", "content": "yo"}],
    ]
    pq.write_table(pa.table({"messages": chats}), tmp_path / "chats.parquet")
    assert get_raw_prompts(read_rows(tmp_path / "chats.parquet")) == chats
    assert get_raw_prompts(read_rows(read("a.jsonl", "\n".join(map(json.dumps, chats))))) == chats
    csv_content = format_delimited(rows=[{"messages": json.dumps(chat)} for chat in chats])
    assert get_raw_prompts(read_rows(read("a.csv", csv_content))) == chats


# name, content, the message, the options that settle it, and the texts then read
AMBIGUOUS_FILES = [
    ("a.csv", "text\nok\ncafé\n".encode("cp1252"), "line 3 .*encoding=", {"encoding": "cp1252"}, ["ok", "café"]),
    ("a.csv", "text\nok\n".encode("utf-16"), "line 1 .*encoding=", {"encoding": "utf-16"}, ["ok"]),
    ("a.txt", "ok\n".encode("utf-16-le"), "line 1 .*encoding=", {"encoding": "utf-16-le"}, ["ok"]),
    ("a.csv", "text;x,y\na;b,c\n", "both .*delimiter=", {"delimiter": ";"}, ["a"]),
    ("a.csv", "March, 2024\nid,text,label\n1,a,b\n", "line 2 .*skip=", {"skip": 1}, ["a"]),
    ("a.tsv", 'text\tx\n"Hi" there\t1\n', "line 2 .*quotes=no", {"quotes": "no"}, ['"Hi" there']),
    ("a.tsv", 'text\tx\n"a\t1\nb"\t2\n', "lines 2 to 3 .*quotes=no", {"quotes": "no"}, ['"a', 'b"']),
    ("a.tsv", 'text\tx\n"a\t1\nb"\t2\n', "quotes=yes", {"quotes": "yes"}, ["a\t1\nb"]),
    ("a.csv", "a;a\nb;c\n", "two columns .*names=", {"names": "text,label"}, ["a", "b"]),
    ("a.data", '{"text": "a"}', "format=", {"format": "jsonl"}, ["a"]),
    ("a.jsonl", '[\n{"text": "a"}\n]', "line 1 .*format=json", {"format": "json"}, ["a"]),
]


@pytest.mark.parametrize(("name", "content", "message", "options", "texts"), AMBIGUOUS_FILES)
def test_ambiguous_file_error_names_read_option(read, name, content, message, options, texts):
    with pytest.raises(ProbestoreError, match=message):
        read(name, content)
    assert [row["text"] for row in read(name, content, **options)] == texts


MALFORMED_FILES = {
    "empty.csv": ("", "no rows"),
    "empty.json": (" \n", "no rows"),
    "empty.jsonl": ("\n", "no rows"),
    "empty.txt": ("", "no rows"),
    "empty.parquet": ("", "0 bytes"),
    "header.csv": ("text,label\n", "no rows"),
    "long-row.csv": ("text,label\na,1\nb,c,2\n", "line 3 .*it has 3"),
    "short-row.csv": ('text,label\n"a\nb",1\nc\n', "line 4 .*it has 1"),
    "open-quote.csv": ('text,label\na,1\n"b,2\nc,3\n', "line 3 has a quoted cell"),
    "late-byte.txt": (b"fine\n" * 5000 + b"\xe9\n", "line 5001 is not utf-8"),
    "cut.jsonl": ('{"text": "a"}\n\n{"text": \n', "line 3 is not valid JSON"),
    "cut.json": ('\n[\n\n{"text": "a"},\n{"text" 1}]', "line 5 is not valid JSON"),
    "number.jsonl": ('"a"\n7\n', "line 2 is 7"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
    "deep.jsonl": ('{"text": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
    "deeper.jsonl": ("[" * 100_000, "nested more than 32"),
    "wide.csv": (",".join(f"c{index}" for index in range(3000)), "3,000 columns"),
    "long.txt": ("a" * (MAX_ROW_CHARACTERS + 1), "line 1 is longer than"),
    "cut.csv.gz": (gzip.compress(format_delimited().encode())[:-9], "ended before"),
    "plain.csv.gz": ("text\na\n", "Not a gzipped file"),
}


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_malformed_file_error_names_path_and_cause(read, name):
    content, message = MALFORMED_FILES[name]
    with pytest.raises(ProbestoreError, match=f"{name}: .*{message}") as error:
        read(name, content)
    assert "\n" not in str(error.value)


def test_invalid_paths_are_rejected(tmp_path):
    with pytest.raises(ProbestoreError, match=r"gone\.csv: no such file"):
        read_rows(tmp_path / "gone.csv")
    with pytest.raises(ProbestoreError, match="directory"):
        read_rows(tmp_path)


def test_unknown_option_suggests_closest_match(read):
    with pytest.raises(ProbestoreError, match=r"--read: unknown key 'delimeter' \(the nearest is 'delimiter'\)"):
        read("a.csv", format_delimited(), delimeter=";")
