"""What never trained is never copied, and scoring leaves the model as it found it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import treadle
from tests.support import (
    Regression,
    assert_identical,
    distance,
    hook,
    loader,
    make,
    mlp,
    newest,
    signal_at,
)

ROWS = 2**15 + 1


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Parameter(torch.randn(ROWS, 4, dtype=torch.float64), requires_grad=False)
        self.head = nn.Linear(4, 1).double()

    def forward(self, x):
        return self.head(x @ self.base[:4])


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        is_copy = operator.overloadpacket.__name__ in ("clone", "_to_copy", "copy_")
        sizes = [x.numel() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
        self.count += is_copy and 4 * ROWS in sizes
        return operator(*arguments, **(options or {}))


def tuner(*callbacks, **config):
    config = {"save_frozen": False, "run_dir": "run", "top_k": 2, "seed": 0} | config
    return make(model=Tuned(), valid=loader(), callbacks=list(callbacks), **config)


def copies_in_all_calls(trainer):
    with Copies() as copies:
        trainer.dry_run()
        trainer.fit()
        trainer.test(loader())
        for weights in (None, "best", "average"):
            with trainer.eval_weights(weights):
                pass
    return copies.count


def test_no_call_copies_the_base():
    assert copies_in_all_calls(tuner(hook(on_epoch_end=lambda _: None), ema=True)) == 0
    thawed = tuner(run_dir="thawed")
    thawed.model.base.requires_grad_()
    assert copies_in_all_calls(thawed) > 0


def test_scoring_copies_no_base_that_the_checkpoint_has_too():
    (trainer := tuner(save_frozen=True)).fit()
    memory = trainer.model.base.data_ptr()
    with trainer.eval_weights("best"):
        assert trainer.model.base.data_ptr() == memory
    trainer.model.base.add_(1)
    with trainer.eval_weights("best"):
        lent = trainer.model.state_dict()
    assert lent["base"].equal(Tuned().base) and trainer.model.base.equal(Tuned().base + 1)


def thaw_in(*epochs):
    return hook(on_epoch_start=lambda t: t.model.base.requires_grad_(t.state.epoch in epochs))


@pytest.mark.parametrize("stop", [3, 7, 12])
def test_average_takes_in_a_layer_that_trains_for_a_while(stop):
    average = Tuned().base.clone()
    by_hand = hook(on_step_end=lambda t: average.lerp_(t.model.base.detach(), 0.25))
    config = {"ema": {"decay": 0.75, "warmup": False}, "max_epochs": 3}
    tuner(thaw_in(1), by_hand, run_dir="whole", **config).fit()
    assert (newest("whole")["ema"]["base"] - average).abs().max() < 1e-12
    assert (newest("whole")["model"]["base"] - average).abs().max() > 1e-5

    with pytest.raises(SystemExit):
        tuner(thaw_in(1), signal_at(stop), **config).fit()
    tuner(thaw_in(1), **config).fit()
    assert_identical(newest("run")["ema"], newest("whole")["ema"])


WRITES = {
    "thaw": lambda base: base.requires_grad_(),
    "in place": lambda base: base.data[:2].mul_(0.5),
    "new memory": lambda base: setattr(base, "data", base.data + 1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["on_fit_start", "on_step_start", "on_step_end"])
def test_dry_run_takes_back_a_write_to_the_base(name, write):
    trainer = tuner(hook(**{name: lambda t: WRITES[write](t.model.base)}))
    trainer.dry_run()
    assert distance(trainer.model, Tuned()) == 0 and not trainer.model.base.requires_grad


def test_dry_run_takes_back_a_steps_write():
    class Writing(Regression):
        def train_step(self, batch):
            self.model.base.data.mul_(0.5 if self.state.step else 1)
            return super().train_step(batch)

    (trainer := make(Writing, Tuned(), save_frozen=False)).dry_run()
    assert distance(trainer.model, Tuned()) == 0


def test_dry_run_says_if_numpy_has_written_to_a_base_of_which_it_has_no_copy():
    writes = hook(on_step_end=lambda t: t.model.base.numpy().fill(1))
    (trainer := tuner(writes, save_frozen=True)).dry_run()
    assert distance(trainer.model, Tuned()) == 0
    with pytest.raises(treadle.TreadleError, match=r"has changed model\.base"):
        tuner(writes).dry_run()


def test_best_checkpoint_has_the_base_from_before_a_hook_that_writes_to_it():
    result = tuner(hook(on_epoch_end=lambda t: t.model.base.mul_(0.5)), max_epochs=1).fit()
    assert tuner().test(loader())["test/loss"] == result.best_metric
    assert torch.load(result.last_checkpoint)["model"]["base"].equal(Tuned().base * 0.5)


def test_small_frozen_tensor_is_saved_outright():
    def unseeded(seed, epochs):
        trainer = tuner(max_epochs=epochs)
        trainer.model.head.bias.requires_grad_(False).fill_(seed)
        trainer.fit()
        return trainer.model.head.bias.item()

    assert unseeded(1, 1) == unseeded(2, 2) == 1
    assert set(newest("run")["model"]) == {"head.weight", "head.bias"}


class Folding(nn.Linear):
    """In eval mode its adapter is a part of its weight, as in loralib."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 1, dtype=torch.float64)
        self.weight.requires_grad_(False)
        self.adapter = nn.Parameter(torch.zeros_like(self.weight))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.adapter.T if self.training else 0)


@pytest.mark.parametrize("ema", [None, True])
@pytest.mark.parametrize("is_training", [True, False])
def test_score_is_the_same_in_either_mode(is_training, ema):
    trainer = make(model=nn.Sequential(Folding()), valid=loader(), ema=ema, optimizer={"lr": 0.1})
    result = trainer.fit()
    before = copy.deepcopy(trainer.model.train(is_training))
    assert trainer.test(loader())["test/loss"] == pytest.approx(result.best_metric)
    assert trainer.validate()["valid/loss"] == pytest.approx(result.metrics["valid/loss"])
    assert distance(trainer.model, before) < 1e-12
    assert {module.training for module in trainer.model.modules()} == {is_training}


def test_scoring_a_pruned_checkpoint_leaves_the_model_unpruned():
    pruned = make(valid=loader(), run_dir="run")
    prune.l1_unstructured(pruned.model[0], "weight", 0.5)
    best = pruned.fit().best_metric
    before, loss = copy.deepcopy((trainer := make()).model), trainer.validate(loader())
    assert trainer.test(loader(), weights="run")["test/loss"] == best
    assert not prune.is_pruned(trainer.model) and trainer.validate(loader()) == loss
    assert list(trainer.model.state_dict()) == list(before.state_dict())


@pytest.mark.parametrize("source", [None, "start.pt"])
def test_new_trainer_lends_the_best_weights_after_a_test(source):
    torch.save(mlp(5).state_dict(), "start.pt")
    result = make(valid=loader(), run_dir="run", init_from=source).fit()
    (trainer := make(run_dir="run", init_from=source)).test(loader())
    with trainer.eval_weights():
        assert distance(trainer.model, torch.load(result.best_checkpoint)["model"]) == 0
