import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from treadle.system.snapshot import Snapshot


def test_everything_comes_back_in_place_also_after_an_exception():
    norm, tree = nn.BatchNorm1d(2), {"moments": [torch.ones(2)], "count": 1}
    mean, moment, drawn = norm.running_mean, tree["moments"][0], random.getstate()
    holder = SimpleNamespace(state_dict=lambda: tree, load_state_dict=tree.update)
    snapshot = Snapshot().tensors([(norm, "running_mean")]).state(holder)
    with pytest.raises(KeyError), snapshot.generators(torch.device("cpu")):
        norm(torch.randn(3, 2))
        norm.running_mean = torch.ones(5)
        moment.mul_(random.random())
        tree["moments"].append(tree.pop("count"))
        raise KeyError
    assert norm.running_mean is mean and not mean.any() and random.getstate() == drawn
    assert tree == {"moments": [moment], "count": 1} and moment.tolist() == [1, 1]


def test_snapshot_can_be_restored_twice_and_follows_a_resize():
    values = torch.zeros(2)
    snapshot = Snapshot().values([values])
    for size in (2, 3):
        values.resize_(size).fill_(1)
        snapshot.restore()
        assert values.tolist() == [0, 0]
