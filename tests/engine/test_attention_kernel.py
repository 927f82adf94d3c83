import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probestore import ProbestoreError
from probestore.engine.attention.gathered import attend_gathered
from probestore.engine.attention.interface import attend_on_cpu
from probestore.engine.attention.metadata import AttentionMetadata


@given(
    seed=st.integers(0, 1000),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    group=st.sampled_from([1, 3, 8]),
    widths=st.sampled_from([(64, 64), (128, 64), (5, 19), (80, 8)]),
    window=st.sampled_from([None, 1, 8, 60]),
    softcap=st.sampled_from([None, 3.0]),
    has_sinks=st.booleans(),
)
def test_matches_plain_operations(cpu_target, seed, dtype, group, widths, window, softcap, has_sinks):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    suffix_lengths = rng.integers(1, 70, rng.integers(1, 9))
    shared = [[], [0, 100], [0, 100, 100, 7], [0, 100, 100, 3], [0, 31]]
    spans = [[*shared[rng.integers(5)], 200 + 70 * row, length] for row, length in enumerate(suffix_lengths)]
    metadata = AttentionMetadata(spans, np.array([rng.choice([1, length]) for length in suffix_lengths]))
    shapes = [(2 * group, len(metadata.positions), widths[0]), (2, 800, widths[0]), (2, 800, widths[1])]
    inputs = [(2 * torch.randn(shape, generator=generator)).to(dtype).transpose(0, 1) for shape in shapes]
    options = 0.2, window, softcap, 4 * torch.randn(2 * group, generator=generator) if has_sinks else None
    actual, expected = attend_on_cpu(*inputs, metadata, *options), attend_gathered(*inputs, metadata, *options)
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=2 * torch.finfo(dtype).eps)


def test_an_infinite_value_stays_in_its_sequence(cpu_target):
    query, keys, values = torch.ones(2, 1, 4), torch.ones(10, 1, 4), torch.ones(10, 1, 4)
    values[1] = torch.inf
    metadata = AttentionMetadata([[0, 3], [5, 3]], np.ones(2, np.int64))
    assert attend_on_cpu(query, keys, values, metadata, 1.0, None, None, None)[:, 0, 0].tolist() == [torch.inf, 1]


def test_a_span_outside_the_cache_is_refused():
    cache, metadata = torch.zeros(10, 1, 4), AttentionMetadata([[8, 3]], np.ones(1, np.int64))
    with pytest.raises(ProbestoreError, match="spans"):
        attend_on_cpu(torch.zeros(1, 1, 4), cache, cache, metadata, 1.0, None, None, None)
