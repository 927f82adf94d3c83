import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import probestore as ps
from probestore.cluster import open_cluster
from probestore.errors import CorruptStoreError, InvalidInputError
from probestore.kernels import quantiles as quantile_kernels
from probestore.store import arrays, score_scan, score_tasks
from probestore.store.part_scorer import PartScorer
from testing.scan_reference import QUANTILES, generate_probes, scan_tokens, sort_tokens, write_branching_store
from testing.synthetic_stores import write_synthetic_store
from testing.tiny_models import build_tiny_tokenizer

PROBES = generate_probes()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """The same rows in 1, 4 and 30 parts, with chunks of 8 tokens and blocks of 3 chunks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "CHUNK_BYTES", 128)
        return [write_branching_store(tmp_path_factory.mktemp("store"), count) for count in (1, 4, 30)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("probestore.store.storage.LocalStorage.read_size_bytes", 384)


def write_normal_store(location, part_count):
    """Parts of 16,384 tokens."""
    generator = torch.Generator().manual_seed(0)
    token_ids = np.arange(part_count * 16)[:, None].repeat(1024, 1)
    rows_by_part = np.split(np.arange(len(token_ids)), part_count)
    return write_synthetic_store(
        location, token_ids, rows_by_part, lambda index: torch.randn(len(index.token_ids), 8, generator=generator), 8
    )


@pytest.mark.parametrize(
    "options",
    [{"k": 7}, {"k": 1, "own": True}, {"k": 1000, "context_tokens": 2}, {"k": 30, "own": True, "rows": [80, 3, 3, 41]}],
)
def test_scans_equal_a_sort_for_any_division_into_parts(stores, small_blocks, options):
    expected = sort_tokens(stores[0], PROBES, 0, **options)
    for store in stores:
        assert scan_tokens(store, PROBES, 0, **options) == expected


def test_scans_equal_a_sort_on_a_harvested_store(reference_store):
    probes = (
        torch.randn(2, reference_store.width, generator=torch.Generator().manual_seed(0)),
        torch.tensor([0.5, -1.0]),
    )
    expected_quantiles, expected_tokens = sort_tokens(reference_store, probes, 1, 10)
    assert reference_store.score_quantiles(*probes, layer=1, quantiles=QUANTILES).tolist() == expected_quantiles
    assert reference_store.score_quantiles(*probes, layer=1, quantiles=0.5).tolist() == expected_quantiles[2]
    table = reference_store.top_tokens(*probes, layer=1, k=10)
    assert table.column_names == ["probe", "row", "position", "score", "token", "context"]
    assert table.to_pylist() == expected_tokens
    assert reference_store.top_tokens(probes[0], layer=1) == reference_store.top_tokens(probes[0], [0, 0], layer=1)
    assert reference_store.top_tokens(*probes, layer=1, rows=[]).schema == table.schema


def test_a_bidirectional_model_merges_only_the_tokens_of_equal_rows(tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    tokenizer = build_tiny_tokenizer()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)).eval()
    store = ps.harvest(["ab c", "ab d", "ab c"], model, tmp_path, tokenizer=tokenizer)
    actual = scan_tokens(store, PROBES, 0, 100)
    assert actual == sort_tokens(store, PROBES, 0, 100, is_causal=False)
    assert len(actual[1]) == 3 * store.lengths()[:2].sum()


@pytest.mark.parametrize("scan_count", [1, 2])
def test_a_second_scan_runs_only_without_a_sample(stores, monkeypatch, scan_count):
    expected, scanned_parts, score_blocks = sort_tokens(stores[1], PROBES, 0, 5), [], PartScorer.score_blocks
    monkeypatch.setattr(
        PartScorer, "score_blocks", lambda self, parts: scanned_parts.extend(parts) or score_blocks(self, parts)
    )
    if scan_count == 2:
        monkeypatch.setattr(quantile_kernels, "MAX_PREDICTED_CANDIDATES", 0)
    assert scan_tokens(stores[1], PROBES, 0, 5, device="cpu") == expected
    assert len(scanned_parts) == 4 * scan_count


def test_threads_give_the_results_of_one_thread(stores, monkeypatch):
    expected = sort_tokens(stores[2], PROBES, 0, 5)
    monkeypatch.setattr("probestore.store.storage.LocalStorage.concurrent_read_count", 3)
    assert scan_tokens(stores[2], PROBES, 0, 5) == sort_tokens(stores[2], PROBES, 0, 5) == expected


class PicklingCluster:
    """Runs tasks in reverse order through pickle, and records the size of each result."""

    def __init__(self):
        self.result_sizes = []

    def map_unordered(self, function, tasks):
        for index, task in reversed(list(enumerate(tasks))):
            result = pickle.dumps(pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(task))))
            self.result_sizes.append(len(result))
            yield index, pickle.loads(result)


def test_workers_send_a_fraction_of_the_scores(tmp_path, monkeypatch):
    store, cluster = write_normal_store(tmp_path, 32), PicklingCluster()
    monkeypatch.setattr(score_tasks, "CLUSTER_TASK_COUNT", 2)
    quantiles, table = store.scan_scores(*PROBES, layer=0, quantiles=0.99, cluster=cluster)
    assert len(cluster.result_sizes) == 2
    scores = store.score(*PROBES, 0, tokens="all", cluster=PicklingCluster()).distinct
    assert sum(cluster.result_sizes) < scores.nbytes / 10
    assert torch.equal(quantiles, scores.kthvalue(-(-len(scores) * 99 // 100), 0).values)
    assert table["score"].to_pylist() == scores.T.topk(20).values.ravel().tolist()
    assert torch.equal(scores, store.score(*PROBES, 0, tokens="all").distinct)


def test_memory_does_not_grow_with_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(quantile_kernels, "MAX_PREDICTED_CANDIDATES", 1000)
    monkeypatch.setattr("probestore.kernels.score_summary.MIN_PENDING_ENTRIES", 1000)
    peak_bytes = []
    for part_count in (4, 40):
        store = write_normal_store(tmp_path / str(part_count), part_count)
        store.top_tokens(*PROBES, layer=0, rows=[0])  # Imports what the scan needs.
        tracemalloc.start()
        store.scan_scores(*PROBES, layer=0, quantiles=[0.5, 0.99])
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


@pytest.mark.slow
def test_ray_workers_give_the_same_results(stores, monkeypatch):
    monkeypatch.setattr(score_scan, "MIN_TASK_TOKENS", 100)
    with open_cluster(workers=2, device="cpu") as cluster:
        assert scan_tokens(stores[2], PROBES, 0, 5, cluster=cluster) == sort_tokens(stores[0], PROBES, 0, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.ones((2, 7))}, r"weights must have shape \[probes, 8\], not \[2, 7\]"),
        ({"weights": np.ones(8)}, r"weights must have shape \[probes, 8\], not \[8\]"),
        ({"weights": np.ones((0, 8))}, r"weights must have at least one probe, not shape \[0, 8\]"),
        ({"weights": "probe"}, "weights must hold real numbers"),
        ({"weights": np.full((1, 8), np.nan)}, r"weights must be finite, but weights\[0, 0\] is nan"),
        ({"bias": [0, 1]}, r"bias must have shape \[3\], not \[2\]"),
        ({"bias": [0, np.inf, 0]}, r"bias must be finite, but bias\[1\] is inf"),
        ({"quantiles": [0.5, 99]}, "quantiles must be between 0 and 1, not 99"),
        ({"quantiles": float("nan")}, "quantiles must be a number between 0 and 1"),
        ({"quantiles": []}, "quantiles must have at least one level"),
        ({"k": 0}, "k must be a positive integer, not 0"),
        ({"k": 2.5}, "k must be a positive integer, not 2.5"),
        ({"context_tokens": -1}, "context_tokens must be an integer from 0 up, not -1"),
        ({"rows": []}, "rows selects 0 rows"),
        ({"layer": "embed"}, "layer embed is not stored"),
        ({"device": "tpu"}, "device must be auto, cpu, cuda .* not 'tpu'"),
    ],
)
def test_invalid_arguments_are_named(stores, options, message):
    with pytest.raises(InvalidInputError, match=message):
        stores[0].scan_scores(**{"weights": PROBES[0], "layer": 0, "quantiles": 0.5} | options)


def test_nan_scores_are_refused(tmp_path):
    activations = torch.tensor([[1.0], [torch.nan]])
    store = write_synthetic_store(tmp_path, [[1, 2]], [np.arange(1)], lambda _: activations, 1)
    with pytest.raises(InvalidInputError, match="scores must not be NaN"):
        store.score_quantiles([[1.0]], layer=0, quantiles=0.5)
    with pytest.raises(InvalidInputError, match="scores must not be NaN"):
        store.top_tokens([[1.0]], layer=0)


def test_a_store_of_last_tokens_is_refused(tiny_engine, tmp_path):
    store = ps.harvest(["a b"], tiny_engine, tmp_path, tokens="last")
    with pytest.raises(InvalidInputError, match="holds only last tokens"):
        store.top_tokens(np.ones((1, store.width)), layer=0)


def test_an_unfinished_store_is_scanned_only_by_its_finished_rows(stores, tmp_path):
    location = shutil.copytree(stores[1].location, tmp_path / "copy")
    shutil.rmtree(location / "part-000002")
    with pytest.warns(UserWarning, match="unfinished"):
        store = ps.open(location)
    with pytest.raises(InvalidInputError, match="unfinished: part-000002"):
        scan_tokens(store, PROBES, 0, 5)
    rows = store.finished_rows.tolist()
    assert scan_tokens(store, PROBES, 0, 5, rows=rows) == sort_tokens(stores[0], PROBES, 0, 5, rows)
    shutil.rmtree(location / "batch-000000")
    with pytest.warns(UserWarning, match="unfinished"), pytest.raises(InvalidInputError, match="lacks the plan"):
        ps.open(location).top_tokens(*PROBES, layer=0)


def test_a_corrupt_chunk_is_reported(stores, tmp_path):
    location = shutil.copytree(stores[1].location, tmp_path / "copy")
    (shard,) = Path(location).glob("part-000003/*-activations/c.*")
    shard.write_bytes(b"\x7f" + shard.read_bytes()[1:])
    with pytest.raises(CorruptStoreError, match=r"part-000003.*fails its checksum"):
        ps.open(location).top_tokens(*PROBES, layer=0)
