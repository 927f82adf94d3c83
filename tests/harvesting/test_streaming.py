"""Harvests whose input has several row groups."""

import json
import shutil
import weakref

import pyarrow as pa
import pytest
import torch

import probestore as ps
from probestore.cli.output import print_dry_run
from probestore.cluster import open_cluster
from probestore.data import row_groups
from probestore.harvesting.api import plan_harvest
from probestore.harvesting.planner import RowGroupPlanner
from probestore.models.tokenizer import PromptTokenizer
from probestore.store.integrity import verify_store
from probestore.store.storage import LocalStorage
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, read_shards, snapshot_directory

ROWS = [{"text": text, "label": index} for index, text in enumerate(generate_reviews(35))]
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch, small_parts):
    monkeypatch.setattr(row_groups, "MAX_GROUP_ROWS", 10)


@pytest.fixture
def tokenized_texts(monkeypatch):
    texts, tokenize = [], PromptTokenizer.tokenize_with_offsets

    def record_and_tokenize(tokenizer, prompts):
        texts.extend(prompt.text for prompt in prompts)
        return tokenize(tokenizer, prompts)

    monkeypatch.setattr(PromptTokenizer, "tokenize_with_offsets", record_and_tokenize)
    return texts


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def replace_row(index, row):
    return [*ROWS[:index], row, *ROWS[index + 1 :]]


def open_unfinished_store(location):
    with pytest.warns(match="unfinished"):
        return ps.open(location)


def test_streamed_store_has_the_states_of_a_single_group(tiny_engine, tmp_path, monkeypatch, tokenized_texts):
    store = ps.harvest(iter(ROWS), tiny_engine, tmp_path / "streamed", store_dtype="float32")
    assert sorted(tokenized_texts) == sorted(TEXTS)
    assert store.finished
    assert store.inputs.to_pylist() == ROWS
    assert len(list((tmp_path / "streamed").glob("batch-*"))) == 4
    assert_no_orphaned_files(store)
    monkeypatch.setattr(row_groups, "MAX_GROUP_ROWS", 100)
    expected = ps.harvest(ROWS, tiny_engine, tmp_path / "single", store_dtype="float32")
    torch.testing.assert_close(store.last([0, 2]), expected.last([0, 2]), rtol=1e-3, atol=1e-4)


def test_first_group_defines_a_prefix_only_through_a_template(tiny_engine, tmp_path):
    texts = [*TEXTS[:10], "Another opening"]
    assert len(ps.harvest(texts, tiny_engine, tmp_path / "plain").prefix) == 0
    store = ps.harvest(texts, tiny_engine, tmp_path / "template", template="Rate: {{ text }}")
    assert tiny_engine.prompt_tokenizer.decode(store.prefix) == "<s>Rate: "


def test_input_is_read_and_released_as_parts_are_committed(tiny_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("probestore.data.chunks.CHUNK_ROWS", 5)
    plans, plan_rows, observations = weakref.WeakValueDictionary(), RowGroupPlanner.plan_rows, []

    def record_and_plan(planner, prompts, first_row, *arguments):
        plans[first_row] = planned = plan_rows(planner, prompts, first_row, *arguments)
        return planned

    def generate_rows():
        for index in range(120):
            observations.append((index // 10 - len(list(tmp_path.glob("part-*/zarr.json"))), len(plans)))
            yield f"Row {index}"

    monkeypatch.setattr(RowGroupPlanner, "plan_rows", record_and_plan)
    assert ps.harvest(generate_rows(), tiny_engine, tmp_path).get_summary()["parts"] == 12
    assert max(groups_ahead for groups_ahead, _ in observations) <= 5
    assert max(plan_count for _, plan_count in observations) <= 3


def test_finished_store_is_checked_without_parsing(tiny_engine, tmp_path, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    ps.harvest(path, tiny_engine, tmp_path / "store")
    expected_files = snapshot_directory(tmp_path / "store")
    monkeypatch.setattr(row_groups.RowGroup, "read", None)
    assert ps.harvest(path, tiny_engine, tmp_path / "store").finished
    assert snapshot_directory(tmp_path / "store") == expected_files


def test_resume_tokenizes_only_missing_parts(tiny_engine, tmp_path, computed_parts, tokenized_texts):
    expected_shards = read_shards(ps.harvest(ROWS, tiny_engine, tmp_path))
    expected_texts = [TEXTS[row] for row in computed_parts[3]]
    shutil.rmtree(tmp_path / "part-000003")
    tokenized_texts.clear()
    assert read_shards(ps.harvest(ROWS, tiny_engine, tmp_path)) == expected_shards
    assert tokenized_texts == expected_texts


@pytest.mark.parametrize("group_rows", [4, 17, 100])
def test_resume_with_other_group_boundaries(tiny_engine, tmp_path, monkeypatch, group_rows):
    expected_shards = read_shards(ps.harvest(ROWS[:25], tiny_engine, tmp_path))
    shutil.rmtree(tmp_path / "part-000002")
    monkeypatch.setattr(row_groups, "MAX_GROUP_ROWS", group_rows)
    store = ps.harvest(ROWS, tiny_engine, tmp_path)
    assert expected_shards.items() < read_shards(store).items()
    assert (store.inputs.to_pylist(), store.records["prompt"].to_pylist()) == (ROWS, TEXTS)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (replace_row(27, {"text": "changed"}), {}, r"rows.jsonl, line 28: the prompt of row 27 \(counted"),
        (ROWS, {"template": "{{ text }}?"}, "the prompt of row 0"),
        (ROWS, {"columns": {"text": "label"}}, "the prompt of row 0"),
    ],
)
def test_changed_prompt_is_refused_by_name(tiny_engine, tmp_path, rows, options, message):
    ps.harvest(write_rows(tmp_path / "rows.jsonl", ROWS), tiny_engine, tmp_path / "store")
    expected_files = snapshot_directory(tmp_path / "store")
    with pytest.raises(ps.InvalidInputError, match=message):
        ps.harvest(write_rows(tmp_path / "rows.jsonl", rows), tiny_engine, tmp_path / "store", **options)
    assert snapshot_directory(tmp_path / "store") == expected_files


def test_column_can_be_corrected_and_restored(tiny_engine, tmp_path):
    for rows in (ROWS, [row | {"label": -1} for row in ROWS], ROWS):
        assert ps.harvest(rows, tiny_engine, tmp_path).inputs.to_pylist() == rows


@pytest.mark.parametrize("bad_row", ['{"text": ', {"text": ""}, {"text": "x" * 5000}, {"input_ids": [1, 10**6]}])
def test_late_bad_row_keeps_earlier_groups(tiny_engine, tmp_path, bad_row):
    path = write_rows(tmp_path / "rows.jsonl", replace_row(23, bad_row))
    with pytest.raises(ps.InvalidInputError, match=r"rows.jsonl[,:] line 24"):
        ps.harvest(path, tiny_engine, tmp_path / "store")
    assert open_unfinished_store(tmp_path / "store").finished_rows.tolist() == list(range(20))
    assert [issue.is_corrupt for issue in verify_store(LocalStorage(tmp_path / "store"))] == [False]
    store = ps.harvest(write_rows(path, ROWS), tiny_engine, tmp_path / "store")
    assert store.finished
    assert read_shards(store) == read_shards(ps.harvest(path, tiny_engine, tmp_path / "undisturbed"))


def test_reader_error_keeps_earlier_groups_and_a_limit_ends_the_store(tiny_engine, tmp_path):
    with pytest.raises(ps.InvalidInputError, match="row 23"):
        ps.harvest(replace_row(23, 5), tiny_engine, tmp_path)
    assert len(open_unfinished_store(tmp_path).finished_rows) == 20
    with pytest.warns(match="unfinished"):
        ps.harvest(ROWS, tiny_engine, tmp_path, limit=15)
    assert ps.harvest(ROWS, tiny_engine, tmp_path, limit=20).finished
    assert verify_store(LocalStorage(tmp_path)) == []
    assert ps.harvest(ROWS, tiny_engine, tmp_path).inputs.to_pylist() == ROWS


def test_inputs_follow_the_prompts(tiny_engine, tmp_path):
    inputs = pa.table({"label": range(35)})
    assert ps.harvest(iter(TEXTS), tiny_engine, tmp_path / "store", inputs=inputs).inputs.equals(inputs)
    for prompt_count, input_count in ((35, 25), (25, 35)):
        with pytest.raises(ps.InvalidInputError, match=f"{prompt_count} prompts, but inputs has {input_count} rows"):
            ps.harvest(TEXTS[:prompt_count], tiny_engine, tmp_path / str(input_count), inputs=inputs[:input_count])


def test_append_applies_its_rules_to_late_rows(tiny_engine, tmp_path):
    def append_rows(rows, **options):
        return ps.harvest(iter(rows), tiny_engine, tmp_path, append=True, **options).inputs.to_pylist()

    relabeled, other_rows = replace_row(27, ROWS[27] | {"label": 0}), ROWS[::-1][:12]
    assert append_rows(ROWS[:30]) + other_rows == append_rows(other_rows)
    with pytest.raises(ps.InvalidInputError, match=r"row 27 .* column 'label'"):
        append_rows(relabeled)
    expected = ROWS[:30] + other_rows + relabeled
    assert append_rows(relabeled, on_conflict="new-rows") == append_rows(relabeled) == expected
    assert append_rows(ROWS) == expected + ROWS[30:]
    corrected = [*other_rows[:11], other_rows[11] | {"label": -1}]
    assert append_rows(corrected, on_conflict="update-columns")[30:42] == corrected


@pytest.mark.parametrize("append", [False, True])
def test_groups_of_a_concurrent_writer_are_matched(tiny_engine, tmp_path, monkeypatch, append):
    compute = tiny_engine.harvest

    def harvest_concurrently(*arguments, **keywords):
        monkeypatch.setattr(tiny_engine, "harvest", compute)
        ps.harvest(ROWS[:25], tiny_engine, tmp_path, append=append)
        return compute(*arguments, **keywords)

    monkeypatch.setattr(tiny_engine, "harvest", harvest_concurrently)
    store = ps.harvest(ROWS, tiny_engine, tmp_path, append=append)
    assert store.finished
    assert store.records["prompt"].to_pylist() == TEXTS


def test_dry_run_extrapolates_from_a_sample(tiny_engine, tmp_path, monkeypatch, capsys, tokenized_texts):
    job = plan_harvest(ROWS, tiny_engine, tmp_path / "store")
    print_dry_run(job)
    assert "a sample of 10 rows" in capsys.readouterr().out
    assert (len(tokenized_texts), list(tmp_path.iterdir())) == (10, [])
    estimate = job.estimate()
    with open_cluster(1) as cluster:
        summary = job.run(cluster).get_summary()
    assert estimate.pending_row_count == 35
    assert estimate.distinct_token_count == pytest.approx(summary["distinct_tokens"], rel=0.25)
    assert plan_harvest(ROWS, tiny_engine, tmp_path / "store").estimate().pending_row_count == 0
    monkeypatch.setattr(LocalStorage, "get_free_bytes", lambda storage: estimate.byte_count // 2)
    with pytest.raises(ps.InvalidInputError, match="needs about"):
        ps.harvest(ROWS, tiny_engine, tmp_path / "other")
    assert not (tmp_path / "other").exists()
