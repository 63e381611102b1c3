from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.system.rollback import CopyOnWrite, Rollback


def test_writes_through_any_view_are_taken_back():
    tensor = torch.arange(12.0).reshape(3, 4)
    before = tensor.clone()
    with CopyOnWrite([tensor]) as writes:
        tensor[0].expand(2, 4).zero_()
        tensor[1:, ::2].add_(1)
        tensor.mul_(2)
        tensor[1:, ::2].add_(1)
    assert not torch.equal(tensor, before)
    writes.restore_tensors()
    assert torch.equal(tensor, before)


def test_tensor_is_copied_once_however_often_it_is_written():
    copies = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            copies.append(operator.overloadpacket.__name__ in ("to", "_to_copy"))
            return operator(*arguments, **(options or {}))

    tensor = torch.ones(8)
    with Counting(), CopyOnWrite([tensor]):
        for _ in range(5):
            tensor.mul_(0.5)
    assert sum(copies) == 1


def test_attribute_whose_name_begins_like_one_of_treadles_is_put_back():
    owner = SimpleNamespace(scheduled_rates=[])
    rollback = Rollback([owner])
    owner.scheduled_rates.append(1)
    rollback.restore()
    assert owner.scheduled_rates == []
