import json
from pathlib import Path

import numpy as np
import pytest
import torch

import probestore as ps
from probestore import s3
from probestore.data import row_groups
from probestore.store import integrity
from probestore.store.storage import open_storage
from probestore.store.writer import PartWriter
from testing.s3_mock import serve_bucket
from testing.store_fixtures import shrink_parts
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, read_shards, snapshot_directory
from testing.synthetic_stores import write_synthetic_store
from testing.tiny_runs import generate_tiny_rows

CHATS = [
    {"messages": [{"role": "user", "content": text}], "number": row} for row, text in enumerate(generate_reviews(24))
]
ROWS = [1, 2, 5, 11, 22, 23]


@pytest.fixture(scope="module")
def harvest_chats(tiny_engine, tmp_path_factory):
    def harvest(rows=CHATS, out=None, **options):
        with pytest.MonkeyPatch.context() as patch:
            shrink_parts(patch)
            patch.setattr(row_groups, "MAX_GROUP_ROWS", 10)
            return ps.harvest(rows, tiny_engine, out or tmp_path_factory.mktemp("source") / "store", **options)

    return harvest


@pytest.fixture(scope="module")
def source(harvest_chats):
    options = {"max_new_tokens": 3, "checkpoints": "all", "store_dtype": "float32", "compress": True}
    return harvest_chats(hook_points=["residual", "mlp_hidden"], **options)


def assert_valid(store):
    assert list(integrity.verify_store(open_storage(store.location))) == []
    assert_no_orphaned_files(store)


def test_whole_copy_has_same_bytes_and_fingerprint(source, small_parts, tmp_path):
    before = snapshot_directory(source.location)
    copied = ps.copy(source, tmp_path / "copy")
    assert (read_shards(copied), copied.settings) == (read_shards(source), source.settings)
    assert snapshot_directory(source.location) == before
    assert_valid(copied)


def test_subset_has_only_selected_rows_layers_and_hook_points(source, tmp_path):
    copied = ps.copy(source.location, tmp_path / "copy", layers="0,-1", hook_points="mlp_hidden", rows=ROWS)
    assert (copied.layers, copied.widths) == ((0, 2), {"mlp_hidden": 48})
    assert (copied.inputs, copied.records) == (source.inputs.take(ROWS), source.records.take(ROWS))
    for row, source_row in enumerate(ROWS):
        expected = source.activations(source_row, [0, 2], hook_point="mlp_hidden")
        assert torch.equal(copied.activations(row, [0, 2], hook_point="mlp_hidden"), expected)
        assert copied.token_roles(row) == source.token_roles(source_row)
        assert np.array_equal(copied.token_offsets(row), source.token_offsets(source_row))
    expected_tokens = torch.cat(list(source.token_batches(0, rows=ROWS)))
    assert copied.get_summary()["distinct_tokens"] == len(expected_tokens)
    assert_valid(copied)


def test_last_tokens_equal_direct_harvest_and_grow(source, harvest_chats, tmp_path):
    options = {"layers": 1, "hook_points": "residual", "tokens": "last", "store_dtype": "bfloat16"}
    copied = ps.copy(source, tmp_path / "copy", rows=slice(15), **options)
    assert copied.lengths().tolist() == source.records["prompt_tokens"].to_pylist()[:15]
    grown = harvest_chats(out=copied.location, max_new_tokens=3, **options)
    assert torch.equal(grown.last(1, slice(15)), source.last(1, slice(15)).bfloat16())
    torch.testing.assert_close(grown.last(1), source.last(1).bfloat16())


def test_int8_is_rounded_once_and_recorded(source, tmp_path):
    quantized = ps.copy(source, tmp_path / "int8", store_dtype="int8")
    expected = source.activations(5, 1)
    assert (quantized.activations(5, 1) - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(quantized.last(1), source.last(1).bfloat16())
    subset = ps.copy(quantized, tmp_path / "subset", rows=[5])
    widened = ps.copy(quantized, tmp_path / "widened", store_dtype="bfloat16", rows=[5])
    for copied in (subset, widened):
        assert torch.equal(copied.activations(0, 1), quantized.activations(5, 1))
        assert_valid(copied)
    last_tokens = ps.copy(widened, tmp_path / "last", tokens="last")
    widened_twice = ps.copy(widened, tmp_path / "float32", store_dtype="float32")
    copies = (quantized, subset, widened, last_tokens, widened_twice)
    assert [copied.settings.rounded_from for copied in copies] == [(), (), ("int8",), (), ("bfloat16", "int8")]


def test_widened_copy_never_reaches_guard_or_harvest(tiny_run, tmp_path):
    guard, rows = tiny_run / "guard", generate_tiny_rows(30)
    quantized = ps.copy(tiny_run / "store.zarr", tmp_path / "int8", store_dtype="int8", rows=slice(30))
    widened = ps.copy(quantized, tmp_path / "widened", store_dtype="bfloat16")
    with pytest.raises(ps.InvalidInputError, match="rounded to int8"):
        ps.recalibrate(guard, rows, out=tmp_path / "guard", store=widened.location, device="cpu")
    with pytest.raises(ps.InvalidInputError, match="rounded to int8"):
        ps.harvest(["Fine."], widened.model.name, widened.location, append=True)


def test_float16_overflow_is_refused(tmp_path):
    def compute_activations(index):
        return torch.full((len(index.token_ids), 4), 1e5)

    store = write_synthetic_store(tmp_path / "store", [[1, 2]], [np.arange(1)], compute_activations, 4)
    with pytest.raises(ps.InvalidInputError, match="'float16' cannot hold the residual states in part-000000"):
        ps.copy(store, tmp_path / "copy", store_dtype="float16")


def test_renumbered_samples_cannot_grow(harvest_chats, tmp_path):
    options = {"max_new_tokens": 3, "checkpoints": [1, 2], "temperature": 1.0}
    sampled = harvest_chats(CHATS[:6], **options)
    subset = ps.copy(sampled, tmp_path / "subset", rows="2-3,5", layers=[1, 2])
    assert subset.records == sampled.records.take([2, 3, 5])
    assert torch.equal(subset.generated(2, [1, 2]), sampled.generated(2, [1, 2], [2, 3, 5]))
    with pytest.raises(ps.InvalidInputError, match="renumbered"):
        harvest_chats(CHATS[6:8], subset.location, append=True, layers=[1, 2], **options)
    grown = harvest_chats(CHATS[:8], ps.copy(sampled, tmp_path / "whole").location, **options)
    assert grown.records["completion_ids"] == harvest_chats(CHATS[:8], **options).records["completion_ids"]


def test_merge_concatenates_rows_under_common_prefix(harvest_chats, tmp_path):
    first, second = (
        harvest_chats(["Tide a", "Tide b"]),
        harvest_chats([{"text": text, "note": 1} for text in ("Time", "Timber")], layers=[1, 2]),
    )
    with pytest.raises(ps.InvalidInputError, match=r"cannot be merged.*layers"):
        ps.copy([first, second], tmp_path / "merged")
    merged = ps.copy([first, second], tmp_path / "merged", layers=1, rows=[1, 2])
    assert merged.inputs.to_pydict() == {"text": ["Tide b", "Time"], "note": [None, 1]}
    assert "".join(merged.token_texts(0, own=True)) == "de b"
    assert torch.equal(merged.last(1), torch.cat([first.last(1, [1]), second.last(1, [0])]))
    assert_valid(merged)


def test_windows_keep_their_documents(harvest_chats, tmp_path):
    first, second = (harvest_chats(generate_reviews(12, seed), window=24) for seed in (0, 1))
    rows = np.arange(1, len(first) + len(second), 5)
    merged = ps.copy([first, second], tmp_path / "merged", rows=rows)
    documents = np.r_[first.records["document_index"], 12 + second.records["document_index"].to_numpy()]
    assert merged.records["document_index"].to_pylist() == documents[rows].tolist()
    assert (
        merged.inputs["text"].to_pylist()
        == np.array(generate_reviews(12) + generate_reviews(12, 1))[documents[rows]].tolist()
    )
    assert merged.settings.is_renumbered
    assert_valid(merged)


def test_interrupted_copy_resumes(source, small_parts, tmp_path, monkeypatch):
    committed_numbers, commit_part = [], PartWriter.commit_part

    def fail_at_second_part(writer, part, data):
        if part.number == 1 and 1 not in committed_numbers:
            committed_numbers.append(1)
            raise ps.TransientStorageError("no space")
        committed_numbers.append(part.number)
        commit_part(writer, part, data)

    monkeypatch.setattr(PartWriter, "commit_part", fail_at_second_part)
    with pytest.raises(ps.TransientStorageError):
        ps.copy(source, tmp_path / "copy")
    with pytest.raises(ps.InvalidInputError, match="is unfinished"):
        ps.copy(tmp_path / "copy", tmp_path / "other")
    for options, message in (({"layers": 1}, "other settings.*layers"), ({"rows": ROWS}, "not a copy of these")):
        with pytest.raises(ps.InvalidInputError, match=message):
            ps.copy(source, tmp_path / "copy", **options)
    assert read_shards(ps.copy(source, tmp_path / "copy")) == read_shards(source)
    assert sorted(committed_numbers) == sorted([1, *range(source.get_summary()["parts"])])


def test_repaired_copy_is_completed_by_same_command(source, tmp_path):
    expected = read_shards(ps.copy(source, tmp_path / "copy", rows=ROWS))
    next((tmp_path / "copy").glob("part-000001/*-annotations/c.*")).unlink()
    storage = open_storage(tmp_path / "copy")
    integrity.repair_store(storage, list(integrity.verify_store(storage)))
    assert read_shards(ps.copy(source, tmp_path / "copy", rows=ROWS)) == expected


def test_copy_and_export_on_s3(source, monkeypatch):
    with serve_bucket(monkeypatch) as server:
        copied = ps.copy(ps.copy(source, "s3://acts/whole"), "s3://acts/whole-subset", rows=ROWS, layers=1)
        assert torch.equal(copied.last(1), source.last(1, ROWS))
        ps.export(copied, "s3://acts/flat", tokens="last")
        (chunk,) = (value for key, value in server.objects.items() if key.endswith("flat/activations/c/0/0/0"))
        assert chunk == copied.last(1).numpy().tobytes()
    s3._create_client.cache_clear()


def test_guard_reads_copy_of_its_layer(tiny_run, tmp_path):
    guard, rows = tiny_run / "guard", generate_tiny_rows(200, seed=5)
    expected = ps.evaluate(guard, rows, store=tmp_path / "store", device="cpu")
    copied = ps.copy(tmp_path / "store", tmp_path / "copy", layers=expected["layer"], tokens="last")
    assert ps.evaluate(guard, rows, store=copied.location, device="cpu") == expected


def test_format_1_store_keeps_its_rendering_version(tmp_path):
    original = ps.open(Path(__file__).parents[1] / "compatibility" / "format1" / "run" / "store.zarr")
    copied = ps.copy(original, tmp_path / "copy", rows=ROWS, store_dtype="int8")
    attributes = json.loads((tmp_path / "copy" / "zarr.json").read_text())["attributes"]
    assert (attributes["version"], attributes["rendering_version"]) == (2, 1)
    assert torch.equal(copied.last(1), original.last(1, ROWS))
    assert_valid(copied)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "embed"}, "layer embed is not stored"),
        ({"hook_points": "mlp_output"}, "'mlp_output' is not stored"),
        ({"rows": [3, 1]}, "1 follows 3"),
        ({"rows": "0-24"}, "from 0 to 23"),
        ({"rows": []}, "no row"),
        ({"tokens": "first"}, "tokens must be"),
        ({"store_dtype": "int4"}, "store_dtype"),
        ({"store_dtype": "int8", "tokens": "last"}, "cannot be 'int8'"),
    ],
)
def test_invalid_option_writes_nothing(source, tmp_path, options, message):
    with pytest.raises(ps.InvalidInputError, match=message):
        ps.copy(source, tmp_path / "copy", **options)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("function", [ps.copy, ps.export])
def test_out_that_is_a_source_or_holds_files_is_refused(source, reference_store, tmp_path, function):
    (tmp_path / "link").symlink_to(source.location)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "notes.txt").write_text("Mine.")
    directories = (source.location, reference_store.location, tmp_path / "notes")
    before = list(map(snapshot_directory, directories))
    for out in (*directories, tmp_path / "link", tmp_path / "link" / "inner"):
        with pytest.raises(ps.InvalidInputError, match=r"outside the source|left as"):
            function(source, out)
    assert list(map(snapshot_directory, directories)) == before


def test_copy_and_export_commands(cli, source, tmp_path):
    arguments = ("--layers", "1", "--rows", "0-4", "--tokens", "last", "--store-dtype", "float16")
    exit_code, stdout, _ = cli("copy", source.location, "--out", tmp_path / "copy", *arguments)
    assert exit_code == 0 and "5, with columns" in stdout
    assert torch.equal(ps.open(tmp_path / "copy").last(1), source.last(1, slice(5)).half())
    assert cli("export", tmp_path / "copy", "--out", tmp_path / "flat")[:2] == (0, f"{tmp_path / 'flat'}\n")
