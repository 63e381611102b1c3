"""Optimisers and schedulers as people write them."""

# ruff: noqa: RUF012

import math
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from tests.distributed.ranks import STRATEGIES
from tests.plain_loops import EPOCHS, STEPS, Recipe, backward, check_alone, check_on_ranks
from tests.support import distance, hook, loader, make, mlp, newest, stop_at
from treadle import ConfigError, Phase, load_weights


def cosine(step):
    return (1 + math.cos(math.pi * step / STEPS)) / 2


def weights_and_biases(model):
    return ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))


class TwoGiven(Recipe):
    options = {"grad_clip": 0.1, "schedules": {"lr": {}}}
    strategies = STRATEGIES

    @staticmethod
    def both(model):
        weights, biases = weights_and_biases(model)
        return [optim.AdamW(biases, 0.01), optim.SGD(weights, 0.2, momentum=0.9)]

    @classmethod
    def given(cls, model):
        return {"optimizer": cls.both(model)}

    @classmethod
    def plain(cls, model, batches):
        optimizers = cls.both(model)
        schedulers = [lr_scheduler.LambdaLR(optimizer, cosine) for optimizer in optimizers]
        for batch in list(batches) * EPOCHS:
            backward(model, batch)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for one in optimizers + schedulers:
                one.step()


class TwoBuilt(TwoGiven):
    options = {"grad_clip": 0.1}
    given = staticmethod(Recipe.given)

    def build_optimizer(self):
        return self.both(self.model)

    def build_scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, cosine), "step"


class TwoInConfig(TwoGiven):
    group = {"match": "*.weight", "class": "SGD", "lr": 0.2, "momentum": 0.9}
    options = TwoGiven.options | {"optimizer": {"lr": 0.01, "groups": [group]}}
    given = staticmethod(Recipe.given)


class Factories(Recipe):
    strategies = STRATEGIES

    @staticmethod
    def given(model):
        return {
            "optimizer": partial(optim.RMSprop, lr=0.01),
            "scheduler": (partial(lr_scheduler.StepLR, step_size=5), "step"),
        }

    @staticmethod
    def plain(model, batches):
        optimizer = optim.RMSprop(model.parameters(), 0.01)
        scheduler = lr_scheduler.StepLR(optimizer, 5)
        for batch in list(batches) * EPOCHS:
            backward(model, batch)
            optimizer.step()
            scheduler.step()


class SAM(optim.Optimizer):
    """Climbs along the gradient, and has an inner optimiser step with the gradient found there."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.inner = optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        start = [p.clone() for p in params]
        for p in params:
            p.add_(p.grad * 0.1 / norm)
        with torch.enable_grad():
            closure()
        for p, before in zip(params, start, strict=True):
            p.copy_(before)
        self.inner.step()


class Sharp(Recipe):
    def phases(self):
        return [Phase("train", SAM(self.model.parameters()), closure=True)]

    @staticmethod
    def plain(model, batches):
        optimizer = SAM(model.parameters())
        for batch in list(batches) * EPOCHS:
            backward(model, batch)
            optimizer.step(partial(backward, model, batch))


def attacked(model, x, y):
    nudge = torch.zeros_like(x, requires_grad=True)
    (slope,) = torch.autograd.grad((model(x + nudge) - y).square().mean(), nudge)
    return x + 0.1 * slope.sign(), y


class Adversarial(Recipe):
    strategies = ("ddp", "allreduce")

    def train_step(self, batch):
        return super().train_step(attacked(self.model, *batch))

    @staticmethod
    def plain(model, batches):
        optimizer = optim.AdamW(model.parameters(), 1e-3)
        for batch in list(batches) * EPOCHS:
            backward(model, attacked(model, *batch))
            optimizer.step()


class OwnBackward(Recipe):
    options = {"optimizer": {"class": "SGD", "lr": 0.1}}
    strategies = STRATEGIES

    def backward(self, loss):
        (3 * loss).backward()

    @staticmethod
    def plain(model, batches):
        optimizer = optim.SGD(model.parameters(), 0.3)
        for batch in list(batches) * EPOCHS:
            backward(model, batch)
            optimizer.step()


class Staged(Recipe):
    options = {"schedules": {"lr": {}}, "ema": {"decay": 0.5}}
    strategies = STRATEGIES

    @staticmethod
    def new_model():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def build_optimizer(self):
        return optim.AdamW(self.model[2].parameters(), 0.05)

    def on_epoch_start(self):
        if self.state.epoch == 1:
            self.model[0].requires_grad_()
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.01})

    @staticmethod
    def plain(model, batches):
        optimizer = optim.AdamW(model[2].parameters(), 0.05)
        for step, batch in enumerate(list(batches) * EPOCHS):
            if step == len(batches):
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            for group, peak in zip(optimizer.param_groups, (0.05, 0.01), strict=False):
                group["lr"] = peak * cosine(step)
            backward(model, batch)
            optimizer.step()


class WarmUp:
    """Its state dict holds the other scheduler itself, as many published ones do."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.after = lr_scheduler.StepLR(optimizer, 3, 0.5)

    def step(self):
        self.count += 1
        if self.count > 2:
            self.after.step()

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


class Wrapped(Recipe):
    options = {"optimizer": {"class": "SGD", "lr": 0.1}, "scheduler": {"frequency": "step"}}
    given = staticmethod(lambda model: {"scheduler": WarmUp})

    @staticmethod
    def plain(model, batches):
        scheduler = WarmUp(optim.SGD(model.parameters(), 0.1))
        for batch in list(batches) * EPOCHS:
            backward(model, batch)
            scheduler.optimizer.step()
            scheduler.step()


class ByCount:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def set(self, count):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + count)


class OtherKind(Wrapped):
    given = staticmethod(lambda model: {"scheduler": ByCount})

    def step_scheduler(self, scheduler, metric):
        scheduler.set(self.state.step)

    @staticmethod
    def plain(model, batches):
        scheduler = ByCount(optim.SGD(model.parameters(), 0.1))
        for step, batch in enumerate(list(batches) * EPOCHS, 1):
            backward(model, batch)
            scheduler.optimizer.step()
            scheduler.set(step)


class TrainingPlateau(Recipe):
    plateau = {"patience": 0, "threshold": 0.3, "factor": 0.5}
    options = Wrapped.options | {
        "scheduler": {"class": "ReduceLROnPlateau", **plateau},
        "monitor": "train/loss",
    }

    @classmethod
    def plain(cls, model, batches):
        optimizer = optim.SGD(model.parameters(), 0.1)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, **cls.plateau)
        for epoch in range(EPOCHS):
            assert epoch < EPOCHS - 1 or optimizer.param_groups[0]["lr"] < 0.1
            losses = []
            for batch in batches:
                losses.append(backward(model, batch))
                optimizer.step()
            scheduler.step(sum(losses) / len(losses))


RECIPES = [TwoGiven, TwoBuilt, TwoInConfig, Factories, Sharp, Adversarial, OwnBackward, Staged]
RECIPES += [Wrapped, OtherKind, TrainingPlateau]


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_equals_the_plain_loop(recipe):
    check_alone(recipe)


@pytest.mark.slow
def test_they_do_so_on_two_ranks(tmp_path):
    check_on_ranks(RECIPES, tmp_path)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="needs a later torch")
def test_muon_with_adamw_equals_the_plain_loop():
    model = mlp()
    weights, biases = weights_and_biases(model)
    optimizers = optim.Muon(weights, 0.02), optim.AdamW(biases)
    for batch in list(loader()) * 2:
        backward(model, batch)
        for optimizer in optimizers:
            optimizer.step()
    trainer = make(optimizer={"groups": [{"match": "*.weight", "class": "Muon", "lr": 0.02}]})
    trainer.fit()
    assert distance(trainer.model, model) < 1e-9 < distance(mlp(), model)


def test_optimisers_on_one_loss_cannot_share_a_parameter():
    model = mlp()
    with pytest.raises(ConfigError, match="share a parameter"):
        make(model=model, given={"optimizer": [optim.SGD(model.parameters()) for _ in "ab"]})


def test_step_scheduler_is_called_whatever_its_arguments_are_named_and_needs_two():
    stepped, scheduler = [], {"class": "StepLR", "step_size": 2, "frequency": "step"}
    named = type("Own", (Recipe,), {"step_scheduler": lambda self, s, value: stepped.append(s)})
    assert make(named, scheduler=scheduler).fit().steps == len(stepped) == 10
    with pytest.raises(ConfigError, match=r"step_scheduler\(self, scheduler, metric\)"):
        make(type("Own", (Recipe,), {"step_scheduler": lambda self: None}))


ONE_CYCLE = {"class": "OneCycleLR", "max_lr": 0.1}


@pytest.mark.parametrize(
    "normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_the_ema_of_a_spectral_norm_has_norm_one(normalise):
    def network():
        model = mlp()
        normalise(model[0])
        return model

    options = {"ema": {"decay": 0.99}, "optimizer": {"lr": 0.3}}
    result = make(model=network(), **options).fit()
    load_weights(averaged := network().eval(), result.run_dir, "last", ema=True)
    averaged(torch.ones(1, 4).double())
    assert torch.linalg.matrix_norm(averaged[0].weight, 2).item() == pytest.approx(1, abs=1e-3)


def test_pruning_in_a_hook_resumes_with_the_ema():
    def cut(trainer):
        if trainer.state.step == 3:
            prune.l1_unstructured(trainer.model[0], "weight", 0.5)

    def run(folder, *callbacks):
        callbacks = [hook(on_step_end=cut), *callbacks]
        make(valid=loader(), ema={"decay": 0.5}, run_dir=folder, callbacks=callbacks, seed=0).fit()
        return newest(folder)["ema"]

    unbroken = run("a")
    assert distance(run("b", stop_at(6)), unbroken) > 0 == distance(run("b"), unbroken)
    assert unbroken["0.weight_mask"].unique().tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_resumes_with_the_ema():
    from torch.ao import quantization

    def run(folder, *callbacks):
        model = nn.Sequential(quantization.QuantStub(), *mlp(dtype=torch.float32))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        data = loader(dtype=torch.float32)
        model = quantization.prepare_qat(model)
        trainer = make(model=model, train=data, valid=data, callbacks=callbacks, ema=True)
        trainer.config.run_dir, trainer.config.seed = folder, 0
        return trainer.fit().metrics["valid/loss"]

    unbroken = run("a")
    assert run("b", stop_at(3)) != run("b") == unbroken < 10
