import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_identical, hook, loader, make, mlp, weights
from treadle.optim.optimizer import quickest_step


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

    assert_identical(
        run(lambda optimizer: quickest_step(optimizer)()), run(lambda optimizer: optimizer.step())
    )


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


def test_hook_or_step_that_is_set_during_a_scheduled_run_is_called():
    def replace(trainer):
        if trainer.state.step == 1:
            handles.append(
                trainer.optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
            )
        elif trainer.state.step == 2:
            handles.pop().remove()
        elif trainer.state.step == 3:
            trainer.optimizer.step = lambda: calls.append("own")

    calls, handles = [], []
    scheduler = {"class": "StepLR", "step_size": 1}
    make(callbacks=[hook(on_step_end=replace)], scheduler=scheduler, max_steps=4).fit()
    assert calls == ["hook", "own"]


@pytest.mark.filterwarnings("error:Detected call")
def test_scheduler_that_a_hook_steps_does_not_warn():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    callbacks = [hook(on_epoch_end=lambda _: scheduler.step())]
    make(model=model, callbacks=callbacks, given={"optimizer": optimizer}).fit()
    assert optimizer.param_groups[0]["lr"] == 0.025
