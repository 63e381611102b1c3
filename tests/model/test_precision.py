import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Regression, hook, loader, make, mlp


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older cache may lose gradients")
def test_layer_that_is_used_again_and_again_is_not_cast_each_time():
    kept = {}

    class Unrolled(Regression):
        def train_step(self, batch):
            def keep(tensor):
                kept[tensor.untyped_storage().data_ptr()] = tensor.nbytes
                return tensor

            x = torch.ones(1, 256)
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                for _ in range(100):
                    x = self.model(x).tanh()
            return x.sum()

    make(Unrolled, model := nn.Linear(256, 256), precision="bf16", max_steps=1).fit()
    assert sum(kept.values()) < 3 * 256 * 256 * 2
    assert "forward" not in vars(model) and copy.deepcopy(model)(torch.ones(256)).requires_grad


def test_forward_that_a_hook_gives_a_layer_is_called_and_stays():
    model, calls = mlp(dtype=torch.float32), []
    usual = model[0].forward
    patch = hook(
        on_fit_start=lambda _: setattr(model[0], "forward", lambda x: calls.append(x) or usual(x))
    )
    make(model=model, train=loader(dtype=torch.float32), callbacks=[patch], precision="bf16").fit()
    assert len(calls) == 10 and "forward" in vars(model[0])


def test_casts_made_without_gradients_never_reach_a_forward_with_them():
    reached = []

    class SelfConditioned(Regression):
        def train_step(self, batch):
            first = self.model[0]
            with torch.no_grad():
                for _ in range(3):
                    self.model(batch[0])
                    F.linear(batch[0], first.weight, first.bias)
            self.model(batch[0])
            return super().train_step(batch)

        def before_update(self):
            reached.extend(param.grad is not None for param in self.model.parameters())

    data = loader(dtype=torch.float32)
    make(SelfConditioned, mlp(dtype=torch.float32), data, precision="bf16", max_steps=1).fit()
    assert reached == [True] * 4
