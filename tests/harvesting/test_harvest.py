import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import probestore as ps
from probestore.config import HarvestConfig
from probestore.engine import SamplingParams
from probestore.harvesting.api import plan_harvest
from probestore.models.source import ModelSource
from probestore.store.storage import LocalStorage
from testing.store_helpers import (
    STATIC_PREFIX,
    assert_no_orphaned_files,
    compute_reference_states,
    generate_reviews,
    is_bitwise_equal,
    snapshot_directory,
)
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer, save_tiny_model


def test_completions_equal_the_engines(tiny_engine, tmp_path, small_parts):
    prompts = generate_reviews(30)
    records = ps.harvest(prompts, tiny_engine, tmp_path, max_new_tokens=6, stop="[a-m]").records
    expected = tiny_engine.generate(prompts, SamplingParams(6, "[a-m]"))
    assert records["completion"].to_pylist() == [completion.text for completion in expected]
    assert records["completion_ids"].to_pylist() == [list(completion.ids) for completion in expected]
    assert records["stop_reason"].to_pylist() == [completion.stop_reason for completion in expected]
    assert records["mean_logprob"].to_pylist() == pytest.approx(
        [completion.mean_logprob for completion in expected], rel=1e-3
    )


def test_states_at_generated_tokens(tiny_engine, tmp_path, small_parts):
    options = {"max_new_tokens": 6, "stop": "[a-z0-9]", "checkpoints": "3,1", "store_dtype": "float32"}
    estimate = plan_harvest(
        generate_reviews(30), tiny_engine, tmp_path, harvest_config=HarvestConfig(**options)
    ).estimate()
    store = ps.harvest(generate_reviews(30), tiny_engine, tmp_path, **options)
    assert estimate.file_count == store.get_summary()["files"]
    completions = store.records["completion_ids"].to_pylist()
    for decode_step in (1, 3):
        rows = [row for row, ids in enumerate(completions) if len(ids) > decode_step]
        for row, states in zip(rows, store.generated(decode_step, [0, 2], rows).unbind(1), strict=True):
            ids = torch.cat([store.token_ids(row), torch.tensor(completions[row][:decode_step])])
            torch.testing.assert_close(
                states, compute_reference_states(tiny_engine, ids)[[0, 2], -1], rtol=1e-3, atol=1e-3
            )
    short_row = min(set(range(30)) - set(rows))
    with pytest.raises(ps.ProbestoreError, match=f"row {short_row} has no state after 3"):
        store.generated(3, 0, [rows[0], short_row])
    with pytest.raises(ps.ProbestoreError, match="no states are stored after 2"):
        store.generated(2, 0)


def test_chats_and_strings_in_one_store(tiny_engine, tmp_path):
    chat = [{"role": "user", "content": "hello"}]
    store = ps.harvest([chat, "hello"], tiny_engine, tmp_path)
    expected = tiny_engine.prompt_tokenizer.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert store.token_ids(0).tolist() == expected
    assert store.records["prompt"].to_pylist() == ["<s>[user] hello\n[assistant]", "hello"]


@pytest.mark.parametrize(
    ("template", "prefix", "suffix"),
    [
        ("Rate: {{ text }}!", "<s>Rate: ", "good!"),
        ([{"role": "user", "content": "Rate: {{ text }}"}], "<s>[user] Rate: ", "good\n[assistant]"),
    ],
)
def test_static_prefix_is_declared_even_for_one_row(tiny_engine, tmp_path, template, prefix, suffix):
    (tmp_path / "rows.csv").write_text("id,sentence\n007,good\n008,bad\n")
    options = {"template": template, "columns": ["text=sentence"], "limit": 1}
    store = ps.harvest(tmp_path / "rows.csv", tiny_engine, tmp_path / "s", **options)
    assert tiny_engine.prompt_tokenizer.decode(store.prefix) == prefix
    assert "".join(store.token_texts(0, own=True)) == suffix
    assert store.inputs.to_pylist() == [{"id": "007", "sentence": "good"}]


def test_inputs_are_stored_with_rendered_prompts(tiny_engine, tmp_path):
    table = pa.table({"label": pa.array(["a", "b", "a"]).dictionary_encode(), "weight": pa.array([1, 2, 3], pa.int8())})
    assert ps.harvest(generate_reviews(3), tiny_engine, tmp_path, inputs=table).inputs.equals(table)


def test_loaded_model_keeps_its_dtype(tmp_path):
    model, options = build_tiny_model().to(torch.bfloat16), {"tokenizer": build_tiny_tokenizer()}
    assert ps.harvest(generate_reviews(2), model, tmp_path / "s", **options).settings.compute_dtype == "bfloat16"
    with pytest.raises(ps.ProbestoreError, match="a loaded model runs in this process"):
        ps.harvest(generate_reviews(2), model, tmp_path / "other", workers=2, **options)


def test_truncation_drops_the_start_and_only_on_request(tmp_path):
    model, prompts = save_tiny_model(tmp_path / "m", max_position_embeddings=32), ["short", "x" * 97 + "END"]
    with pytest.raises(ps.ProbestoreError, match="too long in row 1"):
        ps.harvest(prompts, model, tmp_path / "s")
    assert not (tmp_path / "s").exists()
    store = ps.harvest(prompts, model, tmp_path / "s", truncate=True)
    assert "".join(store.token_texts(1)) == "<s>" + "x" * 28 + "END"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "no rows"),
        ({"prompts": ["fine", ""]}, "row 1"),
        ({"prompts": "absent.jsonl"}, "absent.jsonl"),
        ({"model": "/absent/model"}, "no such directory"),
        ({"template": "{{ title }}"}, "title"),
        ({"layers": [9]}, "no layer 9"),
        ({"tokens": "first"}, "tokens must be"),
        ({"store_dtype": "int4"}, "dtype must be"),
        ({"compute_dtype": "int8"}, "dtype must be"),
        ({"device": "abacus"}, "abacus"),
        ({"max_new_tokens": 4, "stop": "("}, "regular expression"),
        ({"max_new_tokens": 4, "checkpoints": [4]}, "checkpoint 4 must be"),
        ({"max_new_tokens": 4, "checkpoints": "1;2"}, "must be integers"),
        ({"inputs": pa.table({"label": [1]})}, "2 prompts, but inputs has 1"),
        ({"out": "ftp://host/store"}, "a directory or an s3"),
    ],
)
def test_invalid_input_creates_no_directory(tiny_model_directory, tmp_path, options, message):
    with pytest.raises(ps.ProbestoreError, match=message):
        ps.harvest(**{"prompts": generate_reviews(2), "model": tiny_model_directory, "out": tmp_path / "s"} | options)
    assert list(tmp_path.iterdir()) == []


def test_a_first_harvest_that_fails_does_not_block_a_corrected_one(tmp_path):
    model, options = build_tiny_model(), {"tokenizer": build_tiny_tokenizer(), "layers": "embed"}
    model.model.embed_tokens.weight.data[:, 0] = 1e5
    with pytest.raises(ps.ProbestoreError, match="not finite as float16"):
        ps.harvest(generate_reviews(2), model, tmp_path / "s", store_dtype="float16", **options)
    assert not (tmp_path / "s").exists()
    assert ps.harvest(generate_reviews(2), model, tmp_path / "s", **options).last("embed").isfinite().all()


@pytest.mark.parametrize("name", ["notes.txt", "zarr.json"])
def test_unrelated_directory_is_not_modified(tiny_engine, tmp_path, name):
    (tmp_path / name).write_text('{"attributes": {}}')
    for out, message in ((tmp_path, "is not a store"), (tmp_path / name, "Not a directory")):
        with pytest.raises(ps.ProbestoreError, match=message):
            ps.harvest(generate_reviews(2), tiny_engine, out)
    assert snapshot_directory(tmp_path) == {name: b'{"attributes": {}}'}


def test_unrelated_files_in_a_store_are_kept(tiny_engine, store_copy):
    notes = [store_copy / "notes.txt", store_copy / "part-000000" / "notes.txt"]
    for note in notes:
        note.write_text("mine")
    ps.harvest(generate_reviews(70), tiny_engine, store_copy)
    assert all(note.read_text() == "mine" for note in notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [1]}, "layers"),
        ({"tokens": "last"}, r"tokens \('all' then, 'last' now\)"),
        ({"store_dtype": "float32"}, "store_dtype"),
        ({"compute_dtype": "bfloat16"}, "compute_dtype"),
        ({"max_new_tokens": 2}, "max_new_tokens"),
        (
            {"prompts": [*generate_reviews(60)[:17], STATIC_PREFIX, *generate_reviews(60)[18:]]},
            r"row 17 \(counted from 0\) is not the one",
        ),
        ({"template": "{{ text }}?"}, "row 0 .* nor are 59 more"),
    ],
)
def test_a_changed_setting_or_row_is_refused_by_name(tiny_model_directory, store_copy, options, message):
    expected_files = snapshot_directory(store_copy)
    with pytest.raises(ps.ProbestoreError, match=message):
        ps.harvest(**{"prompts": generate_reviews(60), "model": tiny_model_directory, "out": store_copy} | options)
    assert snapshot_directory(store_copy) == expected_files


def test_one_changed_weight_is_refused_and_a_moved_model_is_not(tiny_model_directory, store_copy, tmp_path):
    moved_directory = shutil.copytree(tiny_model_directory, tmp_path / "moved")
    assert len(ps.harvest(generate_reviews(61), moved_directory, store_copy)) == 61
    weights = Path(moved_directory, "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    with pytest.raises(ps.ProbestoreError, match="the model's weights"):
        ps.harvest(generate_reviews(61), moved_directory, store_copy)


def test_auto_resumes_in_the_recorded_dtype(tiny_model_directory, tmp_path):
    ps.harvest(generate_reviews(2), tiny_model_directory, tmp_path, compute_dtype="bfloat16")
    assert ps.harvest(generate_reviews(3), tiny_model_directory, tmp_path).settings.compute_dtype == "bfloat16"


def test_a_finished_harvest_loads_no_weights_starts_no_workers_and_writes_nothing(
    tiny_model_directory, store_copy, monkeypatch
):
    expected_files = snapshot_directory(store_copy)
    monkeypatch.setattr(ModelSource, "load", None)
    monkeypatch.setattr("probestore.cluster.ray_cluster.start_local_ray", None)
    assert len(ps.harvest(generate_reviews(60), tiny_model_directory, store_copy, workers=2)) == 60
    assert snapshot_directory(store_copy) == expected_files


def test_estimate_matches_the_written_store(tiny_engine, tmp_path):
    estimate = plan_harvest(generate_reviews(300), tiny_engine, tmp_path / "s").estimate()
    assert not (tmp_path / "s").exists()
    store = ps.harvest(generate_reviews(300), tiny_engine, tmp_path / "s")
    summary = store.get_summary()
    assert (estimate.pending_row_count, estimate.part_count, estimate.file_count) == (
        300,
        summary["parts"],
        summary["files"],
    )
    assert estimate.distinct_token_count == pytest.approx(summary["distinct_tokens"], rel=0.02)
    assert estimate.byte_count == pytest.approx(
        summary["bytes"], rel=0.06
    )  # this model's states are tiny beside its index
    assert plan_harvest(generate_reviews(300), tiny_engine, tmp_path / "s").estimate().byte_count == 0
    assert_no_orphaned_files(store)


def test_insufficient_disk_space_is_refused_before_writing(tiny_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStorage, "get_free_bytes", lambda storage: 10_000)
    with pytest.raises(ps.ProbestoreError, match=r"needs [\d.]+ kB more, and its disk has 10.0 kB free"):
        ps.harvest(generate_reviews(60), tiny_engine, tmp_path / "s")
    assert not (tmp_path / "s").exists()


def test_a_store_can_be_moved(reference_store, store_copy):
    assert is_bitwise_equal(ps.open(store_copy.rename(store_copy.with_name("moved"))).last(0), reference_store.last(0))
