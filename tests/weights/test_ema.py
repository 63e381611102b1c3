import pytest
import torch
from torch import nn

from tests.support import distance, hook, loader, make, mlp, newest, weights
from treadle import CheckpointError, load_weights


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(noisy=True)
        self.turn = nn.Parameter(torch.tensor([1 + 1j], dtype=torch.cdouble))

    def forward(self, x):
        return (self.net(x) * self.turn**2).imag


@pytest.mark.parametrize(
    ("options", "decay"),
    [
        ({"decay": 0.9, "warmup": False}, lambda n: 0.9),
        ({"half_life": 10, "warmup": False}, lambda n: 0.5 ** (4 / 10)),
        ({"half_life": 10, "rampup": 0.5}, lambda n: 0.5 ** (4 / min(10, 0.5 * 4 * n))),
        ({"decay": 0.4}, lambda n: min(0.4, (1 + n) / (10 + n))),
        ({"decay": 0.9, "start": 3}, lambda n: 0 if n <= 3 else (n - 2) / (n + 7)),
        ({"decay": 0.9, "every": 2, "warmup": False}, lambda n: 1 if n % 2 else 0.81),
        ({"decay": 0.9, "buffers": "average", "warmup": False}, lambda n: 0.9),
    ],
)
def test_average_follows_its_formula(options, decay):
    model = Complex()
    expected = weights(model)

    def follow(trainer):
        for name, value in model.state_dict().items():
            copied = "num_batches" in name or ("running" in name and "buffers" not in options)
            d = decay(trainer.state.step)
            expected[name] = value.clone() if copied else d * expected[name] + (1 - d) * value

    result = make(model=model, callbacks=[hook(on_step_end=follow)], ema=options).fit()
    load_weights(averaged := Complex(), result.last_checkpoint, ema=True)
    assert distance(averaged, expected) < 1e-12 < distance(averaged, model)


def test_validation_uses_the_average_and_leaves_the_live_weights():
    trainer = make(valid=loader(), ema={"decay": 0.9}, optimizer={"lr": 0.1})
    result = trainer.fit()
    live = weights(trainer.model)
    load_weights(averaged := mlp(), result.run_dir, "last", ema=True)
    assert make(model=averaged).validate(loader())["valid/loss"] == result.metrics["valid/loss"]
    assert trainer.validate()["valid/loss"] == result.metrics["valid/loss"]
    trainer.valid_step = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.validate()
    assert distance(trainer.model, live) == 0 < distance(averaged, live)


@pytest.mark.parametrize(("steps", "same"), [(4, True), (5, False)])
def test_average_is_copied_back_at_its_interval(steps, same):
    saved = newest(
        make(ema={"decay": 0.9, "copy_back_every": "4 steps"}, max_steps=steps).fit().run_dir
    )
    assert (distance(saved["model"], saved["ema"]) == 0) == same


def test_asking_for_an_average_that_was_not_kept():
    with pytest.raises(CheckpointError, match="no averaged weights"):
        load_weights(mlp(), make().fit().run_dir, ema=True)


def test_weights_loaded_after_a_fit_are_the_ones_validated():
    trainer = make(valid=loader(), ema=True)
    trainer.fit()
    trainer.model.load_state_dict(mlp(seed=5).state_dict())
    assert trainer.validate() == make(model=mlp(seed=5)).validate(loader())


def test_average_starts_from_what_on_fit_start_leaves():
    fill = hook(on_fit_start=lambda trainer: trainer.model[0].bias.requires_grad_(False).fill_(1))
    assert newest(make(ema=True, callbacks=[fill]).fit().run_dir)["ema"]["0.bias"].eq(1).all()
