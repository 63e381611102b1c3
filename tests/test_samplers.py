import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from tests.support import points
from treadle import ConfigError
from treadle.samplers import BudgetBatchSampler, MixtureSampler


def test_mixture_follows_the_weights_whatever_the_sizes():
    drawn = torch.tensor(
        list(MixtureSampler(ConcatDataset([points(10), points(5000)]), [3, 1], 4000))
    )
    small, large = drawn[drawn < 10], drawn[drawn >= 10]
    assert len(small) / 4000 == pytest.approx(0.75, abs=0.03)
    assert len(large.unique()) == len(large)
    assert small.bincount().max() - small.bincount().min() <= 1


@given(costs=st.lists(st.integers(0, 9), min_size=1, max_size=40), padded=st.booleans())
def test_batches_hold_every_item_once_and_are_full(costs, padded):
    def cost(batch):
        own = [costs[index] for index in batch]
        return max(own) * len(own) if padded else sum(own)

    batches = list(BudgetBatchSampler(costs, 20, padded=padded))
    assert sorted(index for batch in batches for index in batch) == list(range(len(costs)))
    assert all(cost(batch) <= 20 for batch in batches)
    assert all(cost([*batch, after[0]]) > 20 for batch, after in itertools.pairwise(batches))


def test_each_epoch_is_packed_anew():
    sampler = BudgetBatchSampler(range(20), 40)
    assert list(sampler) != list(sampler)


def test_item_over_the_budget_is_reported(caplog):
    with pytest.raises(ConfigError, match="budget of 5: 1"):
        BudgetBatchSampler([1, 9, 2], 5)
    assert list(BudgetBatchSampler([1, 9, 2], 5, shuffle=False, oversized="alone")) == [
        [0],
        [1],
        [2],
    ]
    assert list(BudgetBatchSampler([1, 9, 2], 5, shuffle=False, oversized="skip")) == [[0, 2]]
    assert "skipped" in caplog.text


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1]])
def test_bad_weights(weights):
    with pytest.raises(ConfigError, match="a weight of 0 or more"):
        MixtureSampler(ConcatDataset([points(), points()]), weights)
