"""Whatever the optimiser's groups hold at an update is what trains."""

import pytest
import torch
from torch import nn, optim

from tests.distributed.ranks import run_cases, strategy_options
from tests.plain_loops import EPOCHS, Recipe, backward, check_alone, check_on_ranks
from tests.support import distance, hook, loader, make, mlp, newest, stop_at
from treadle import ConfigError, Trainer

TARGETS = [torch.tensor([float(n % 3)], dtype=torch.float64) for n in range(12)]


class Points(nn.Module):
    def __init__(self):
        super().__init__()
        self.xyz = nn.Parameter(torch.linspace(0, 1, 4, dtype=torch.float64))

    def forward(self, target):
        return (torch.cat(list(self.parameters())) - target).square().mean()


class Splatting(Trainer):
    def train_step(self, batch):
        return self.model(batch)


def swap(model, optimizer):
    optimizer.state.pop(model.xyz, None)
    model.xyz = nn.Parameter(torch.cat([model.xyz, 0.5 * model.xyz[:2]]).detach())
    optimizer.param_groups[0]["params"][0] = model.xyz


def enlarge(model, optimizer):
    optimizer.state.pop(model.xyz, None)
    model.xyz.data = torch.cat([model.xyz, 0.5 * model.xyz[:2]]).detach()


def append(model, optimizer):
    params = optimizer.param_groups[0]["params"]
    params.append(nn.Parameter(torch.ones(2, dtype=torch.float64)))
    model.register_parameter(f"more{len(params)}", params[-1])


def plain(edit):
    optimizer = optim.SGD((model := Points()).parameters(), 0.1, 0.9)
    for step, target in enumerate(TARGETS, 1):
        optimizer.zero_grad()
        model(target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if step in (3, 7):
            edit(model, optimizer)
    return model


def edited(edit, name="on_step_end", ranks=1, **options):
    editing = hook(**{name: lambda t: t.state.step in (3, 7) and edit(t.model, t.optimizer)})
    options |= {"optimizer": {"class": "SGD", "lr": 0.1, "momentum": 0.9}, "grad_clip": 0.5}
    data = [target for target in TARGETS for _ in range(ranks)]
    trainer = make(Splatting, Points(), data, None, [editing], max_epochs=1, **options)
    trainer.fit()
    return trainer


@pytest.mark.parametrize("name", ["on_step_end", "on_step_start"])
@pytest.mark.parametrize("edit", [swap, enlarge, append])
def test_swapped_and_grown_parameters_train_as_in_a_plain_loop(edit, name):
    trainer = edited(edit, name, ema={"decay": 0.5})
    trained = {key: value.clone() for key, value in trainer.model.state_dict().items()}
    assert distance(trained, plain(edit)) < 1e-9
    with trainer.eval_weights():
        assert 0 < distance(trainer.model, trained) < 0.5


def test_parameter_that_outgrows_its_moments_is_named_before_the_fused_kernel_runs():
    def grow(trainer):
        trainer.model.xyz.data = trainer.model.xyz.data.repeat(2)

    with pytest.raises(ConfigError, match=r"now has shape \(8,\).*state\.pop"):
        make(Splatting, Points(), TARGETS, None, [hook(on_step_end=grow)]).fit()


def new_head(trainer):
    if trainer.state.epoch == 1:
        torch.manual_seed(0)
        trainer.model[2] = nn.Linear(8, 1).double()
        trainer.optimizer.param_groups[0]["params"][2:] = trainer.model[2].parameters()


def fewer_parameters(trainer):
    if trainer.state.epoch == 1:
        trainer.optimizer.param_groups[0]["params"] = list(trainer.model[2].parameters())
        trainer.model[0].requires_grad_(False)


def new_group(trainer):
    if trainer.state.epoch == 1 and len(trainer.optimizer.param_groups) == 1:
        trainer.optimizer.add_param_group({"params": trainer.model[2].parameters(), "lr": 0.1})


@pytest.mark.parametrize("stop", [5, 7, 10])
@pytest.mark.parametrize("name", ["on_epoch_start", "on_epoch_end"])
@pytest.mark.parametrize("edit", [new_head, fewer_parameters, new_group])
def test_run_whose_hook_edits_the_groups_resumes_exactly(edit, name, stop):
    def run(*callbacks, **options):
        options |= {"max_epochs": 3, "ema": {"decay": 0.5}}
        trainer = make(valid=loader(), callbacks=[hook(**{name: edit}), *callbacks], **options)
        trainer.fit()
        return trainer.model

    run(stop_at(stop), run_dir="run")
    assert distance(run(run_dir="run"), run(run_dir="unbroken")) == 0
    assert distance(*(newest(folder)["ema"] for folder in ("run", "unbroken"))) == 0


def test_best_checkpoint_keeps_the_layer_that_was_scored():
    trainer = make(valid=loader(), callbacks=[hook(on_epoch_end=new_head)], max_epochs=1)
    assert trainer.fit().best_metric == trainer.test(loader())["test/loss"]


def test_head_that_grows_after_each_validation_keeps_its_own_attributes():
    def grow(trainer):
        trainer.model[2] = nn.Linear(8, trainer.model[2].out_features + 1).double()
        trainer.optimizer.param_groups[0]["params"][2:] = trainer.model[2].parameters()

    methods = {"train_step": lambda self, batch: self.model(batch[0]).square().mean()}
    cls, growing = type("Growing", (Trainer,), methods), hook(on_epoch_end=grow)
    (trainer := make(cls, valid=loader(), callbacks=[growing], max_epochs=3, top_k="all")).fit()
    assert trainer.model[2].out_features == len(trainer.model[2].weight) == 4


def gap_on_ranks(edit, strategy):
    return distance(edited(edit, ranks=2, **strategy_options(strategy)).model, plain(edit))


class Staged(Recipe):
    """The config's optimiser holds the frozen layer too, and must give it up to the new group."""

    options = {"optimizer": {"class": "Adam", "lr": 0.02}}  # noqa: RUF012

    @staticmethod
    def new_model():
        (model := mlp())[0].requires_grad_(False)
        return model

    def on_epoch_start(self):
        if self.state.epoch == 2:
            thawed = self.model[0].requires_grad_().parameters()
            self.optimizer.add_param_group({"params": thawed, "lr": 0.005})

    @staticmethod
    def plain(model, batches):
        optimizer = optim.Adam(model[2].parameters(), 0.02)
        for epoch in range(EPOCHS):
            if epoch == 2:
                thawed = model[0].requires_grad_().parameters()
                optimizer.add_param_group({"params": thawed, "lr": 0.005})
            for batch in batches:
                backward(model, batch)
                optimizer.step()


class StagedByAnEndingHook(Staged):
    on_epoch_start, on_epoch_end = Recipe.on_epoch_start, Staged.on_epoch_start


@pytest.mark.parametrize("recipe", [Staged, StagedByAnEndingHook])
def test_add_param_group_thaws_a_layer_of_the_configs_optimiser(recipe):
    check_alone(recipe)


@pytest.mark.slow
def test_on_ranks(tmp_path):
    check_on_ranks([Staged], tmp_path)
    edits, strategies = (swap, enlarge, append), ("ddp", "allreduce")
    cases = {(edit, s): (gap_on_ranks, edit, s) for edit in edits for s in strategies}
    for case, gaps in run_cases(2, cases, tmp_path).items():
        assert max(gaps) < 1e-9, case
