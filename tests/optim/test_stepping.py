import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_identical, loader, make, mlp, weights
from treadle.system import torch_private


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize(
    "options",
    [
        {"fused": True},
        {"fused": True, "maximize": True, "eps": 0.1},
        {"fused": True, "amsgrad": True},
        {},
    ],
)
def test_shortcuts_give_torchs_own_bits(cls, options):
    def run(step):
        model = mlp(dtype=torch.float32)
        optimizer = cls(model.parameters(), 0.01, (0.8, 0.9), weight_decay=0.1, **options)
        for index, (x, y) in enumerate(loader(dtype=torch.float32)):
            model[0].requires_grad_(index in (2, 4))
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            step(optimizer)
        return weights(model), optimizer.state_dict()

    assert_identical(run(torch_private.step), run(lambda optimizer: optimizer.step()))


def test_hooks_and_replaced_steps_still_run():
    calls = []
    model = mlp(dtype=torch.float32)
    hooked, replaced = (torch.optim.AdamW(model.parameters(), fused=True) for _ in range(2))
    hooked.register_step_post_hook(lambda *_: calls.append("hook"))
    replaced.step = lambda: calls.append("own")
    for optimizer in (hooked, replaced):
        make(
            model=model,
            train=loader(dtype=torch.float32),
            given={"optimizer": optimizer},
            max_steps=2,
        ).fit()
    assert calls == ["hook", "hook", "own", "own"]
