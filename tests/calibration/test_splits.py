from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from probestore.calibration.splits import SPLIT_FRACTIONS
from probestore.errors import ProbestoreError
from probestore.probes import assign_splits, one_per_group


def test_split_fractions_match_and_seeds_are_independent():
    splits = assign_splits(range(20_000))
    assert {name: count / 20_000 for name, count in Counter(splits).items()} == pytest.approx(
        SPLIT_FRACTIONS, abs=0.012
    )
    collision_probability = sum(fraction**2 for fraction in SPLIT_FRACTIONS.values())
    assert (splits == assign_splits(range(20_000), seed=1)).mean() == pytest.approx(collision_probability, abs=0.015)


def test_a_split_depends_on_the_group_alone():
    groups = [f"prompt {row % 70}" for row in range(200)]
    splits = assign_splits(groups)
    assert np.array_equal(splits[:70], splits[70:140])
    assert np.array_equal(assign_splits(groups[::-1] + ["new"] * 5)[:200], splits[::-1])


def test_the_type_of_a_column_does_not_matter():
    integer_groups = np.arange(50)
    for groups in (
        integer_groups.astype(float),
        integer_groups.astype(str),
        pa.chunked_array([integer_groups]),
        list(integer_groups),
    ):
        assert np.array_equal(assign_splits(groups), assign_splits(range(50)))


def test_one_row_of_each_group_is_drawn_evenly():
    groups = np.repeat(np.arange(3000), 3)
    sampled_rows = one_per_group(groups)
    assert np.array_equal(groups[sampled_rows], np.arange(3000))
    assert np.bincount(sampled_rows % 3) / 3000 == pytest.approx([1 / 3] * 3, abs=0.03)
    assert np.array_equal(one_per_group([*groups, -1, -1])[:3000], sampled_rows)


@pytest.mark.parametrize("missing_group", [None, np.nan])
def test_a_missing_group_is_refused(missing_group):
    with pytest.raises(ProbestoreError, match="row 1"):
        assign_splits(["a", missing_group])
