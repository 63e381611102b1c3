"""Frozen and averaged copies, copies made by hand, on-policy training and recomputed blocks."""

import copy
import random

import pytest
import torch
from torch import nn

import treadle
from tests.combinations import Student
from tests.distributed.ranks import needs_fsdp, run_cases, strategy_options, whole
from tests.support import Regression, distance, hook, loader, make, mlp, stop_at, weights


def anchored(make_copy, where="__init__"):
    class Anchored(Regression):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            if where == "__init__":
                self._other = make_copy(self.model)

        def on_fit_start(self):
            if where == "on_fit_start":
                self._other = make_copy(self.model)

        def train_step(self, batch):
            gap = self.model(batch[0]) - self._other(batch[0])
            return super().train_step(batch) + gap.square().mean()

    return Anchored


def by_hand(model):
    return copy.deepcopy(model).requires_grad_(False).eval()


@pytest.fixture
def start():
    torch.save(mlp(seed=5).state_dict(), "start.pt")
    return {"init_from": "start.pt", "seed": 0}


@pytest.mark.usefixtures("toys_are_left_out")
@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize(
    ("make_copy", "where"),
    [(treadle.Frozen, "__init__"), (treadle.Frozen, "on_fit_start"), (by_hand, "on_fit_start")],
)
def test_reference_is_the_model_as_the_run_began(make_copy, where, save_frozen, start):
    def run(run_dir, steps):
        options = start | {"run_dir": run_dir, "max_steps": steps, "save_frozen": save_frozen}
        (trainer := make(anchored(make_copy, where), **options)).fit()
        return trainer

    run("run", 3), run("run", 5)
    resumed = run("run", 8)
    assert distance(getattr(resumed._other, "module", resumed._other), mlp(seed=5)) == 0
    assert distance(resumed.model, run("unbroken", 8).model) == 0 < distance(resumed.model, mlp(5))


def test_reference_of_a_meta_model_gets_its_weights(start):
    with torch.device("meta"):
        model = mlp()
    (trainer := make(anchored(treadle.Frozen), model, **start)).fit()
    assert distance(trainer._other.module, mlp(seed=5)) == 0


def test_copy_that_misses_init_from_is_refused_by_name(start):
    with pytest.raises(treadle.ConfigError, match=r"self\._other = treadle\.Frozen"):
        make(anchored(by_hand), **start).fit()
    follow = hook(on_fit_start=lambda t: t._other.load_state_dict(t.model.state_dict()))
    assert make(anchored(by_hand), callbacks=[follow], **start).fit().steps == 10


def test_copies_stay_in_eval_mode_and_untrained():
    (trainer := make(anchored(treadle.Frozen), mlp(noisy=True))).fit()
    assert not any(module.training for module in trainer._other.train().modules())
    assert distance(trainer._other.module, mlp(noisy=True)) == 0


def test_average_follows_each_applied_update_at_exactly_its_decay():
    wanted = weights(mlp())

    def follow(trainer):
        for key, value in trainer.model.state_dict().items() if trainer.state.step != 3 else ():
            wanted[key] = 0.9 * wanted[key] + 0.1 * value

    spoil = hook(
        before_update=lambda t: t.state.step == 2 and t.model[0].bias.grad.fill_(torch.nan)
    )
    cls = anchored(lambda model: treadle.Averaged(model, decay=0.9))
    callbacks = [spoil, hook(on_step_end=follow)]
    make(cls, run_dir="run", callbacks=[*callbacks, stop_at(4)]).fit()
    assert (trainer := make(cls, run_dir="run", callbacks=callbacks)).fit().skipped_steps == 1
    assert distance(trainer._other.module, wanted) < 1e-12 < distance(trainer.model, wanted)


def test_average_of_16_bit_weights_moves():
    cls = anchored(lambda model: treadle.Averaged(model, decay=0.9999))
    data = loader(dtype=torch.bfloat16)
    (trainer := make(cls, mlp(dtype=torch.bfloat16), data, precision="bf16-true")).fit()
    assert 0 < distance(trainer._other.module, mlp(dtype=torch.bfloat16)) < 1e-4


class Bandit(treadle.OnPolicyTrainer):
    """A prompt gives two samples, and as many forward passes as its first number says."""

    def on_fit_start(self):
        self._collected, self._seen = [], []

    def collect(self, batch):
        assert not (self.model.training or torch.is_grad_enabled())
        self._collected.append(self.state.step)
        x = batch[0].repeat(2, 1)
        for _ in range(1 + int(x[0, 0] > 0)):
            action = self.model(x) + torch.randn(len(x), 1, dtype=x.dtype)
        return {"x": x, "action": action, "reward": -(action - x[:, :1]).abs()}

    def train_step(self, batch):
        self._seen.append(batch["action"].flatten().tolist())
        gap = self.model(batch["x"]) - batch["action"]
        return (batch["reward"].exp() * gap.square()).mean()


def bandit(**options):
    options = {"passes": 2, "minibatch": 5, "seed": 0, "global_batch": 6} | options
    return make(Bandit, train=loader(8, 2, shuffle=True), valid=loader(4), **options)


def test_experience_is_seen_once_in_each_pass_in_shuffled_minibatches():
    result = (trainer := bandit(max_epochs=1, validate_every="never", top_k=0)).fit()
    seen = trainer._seen[: result.steps]
    assert list(map(len, seen)) == [5, 5, 2, 5, 5, 2, 4, 4] and trainer._collected[:4] == [
        0,
        0,
        0,
        6,
    ]
    first, second = ([x for one in part for x in one] for part in (seen[:3], seen[3:6]))
    assert sorted(first) == sorted(second) and first != second and len(set(first)) == 12


@pytest.mark.parametrize("step", [2, 6, 7])
def test_resume_between_passes_is_exact_and_collects_nothing_again(step):
    bandit(run_dir="run", callbacks=[stop_at(step)]).fit()
    (resumed := bandit(run_dir="run")).fit()
    (unbroken := bandit()).fit()
    assert distance(resumed.model, unbroken.model) == 0 < distance(resumed.model, mlp())
    assert min(resumed._collected) == (6 if step <= 6 else 8)


def test_schedules_know_the_length_without_minibatches():
    trainer = bandit(minibatch=None, schedules={"lr": {}})
    assert trainer.fit().steps == trainer.total_steps == 8


@pytest.mark.parametrize(
    ("experience", "cause"),
    [(object(), "cannot hold"), ([torch.ones(2), torch.ones(3)], "a row for")],
)
def test_experience_that_cannot_be_dealt_is_refused(experience, cause):
    (trainer := bandit()).collect = lambda batch: experience
    with pytest.raises(treadle.ConfigError, match=cause):
        trainer.fit()


@pytest.mark.parametrize("uses", [1, 4])
def test_stream_that_keeps_old_rollouts_cannot_resume(uses):
    class Rollouts:
        def __init__(self, model):
            self.model = model

        def __iter__(self):
            while True:
                x = torch.randn(4, 4).double()
                yield from [(x, self.model(x).detach() + 1)] * uses

    def run(run_dir, steps):
        make(
            model=(model := mlp()), train=Rollouts(model), run_dir=run_dir, max_steps=steps, seed=0
        ).fit()
        return model

    run("run", 6)
    if uses == 1:
        assert distance(run("run", 9), run("unbroken", 9)) == 0
    else:
        with pytest.raises(treadle.ConfigError, match="OnPolicyTrainer"):
            run("run", 9)


class MeanTeacher(anchored(by_hand)):
    @torch.no_grad()
    def on_step_end(self):
        for average, live in zip(self._other.parameters(), self.model.parameters(), strict=True):
            average.lerp_(live, 0.1)

    @torch.no_grad()
    def on_epoch_start(self):
        self.log("probe", self.model(torch.ones(1, 4).double()).sum())


KINDS = {
    "frozen": anchored(treadle.Frozen),
    "averaged": anchored(lambda model: treadle.Averaged(model, 0.8)),
    "by hand": MeanTeacher,
}


def fitted(kind, strategy=None):
    options = strategy_options(strategy, ["0"]) if strategy else {}
    for steps in (3, 7) if kind != "by hand" else (7,):
        own = options | {"run_dir": f"{kind}-{strategy}", "max_steps": steps}
        train = loader(10, 2)
        trainer = (
            make(KINDS[kind], train=train, global_batch=4, **own)
            if kind in KINDS
            else bandit(**own)
        )
        trainer.fit()
    other = getattr(trainer, "_other", trainer.model)
    return whole(trainer.model), whole(other), hasattr(next(other.parameters()), "placements")


@pytest.mark.slow
@needs_fsdp
def test_two_ranks_give_the_weights_of_one(tmp_path, subtests):
    cases = [(kind, strategy) for kind in (*KINDS, "on-policy") for strategy in ("ddp", "fsdp")]
    found = run_cases(2, {case: (fitted, *case) for case in cases}, tmp_path)
    alone = {kind: fitted(kind) for kind, _ in cases[::2]}
    for (kind, strategy), (_, (model, other, is_sharded)) in found.items():
        with subtests.test(kind=kind, strategy=strategy):
            assert distance(model, alone[kind][0]) < 1e-9 and distance(other, alone[kind][1]) < 1e-9
            assert is_sharded == (strategy == "fsdp")


class Block(nn.Sequential):
    def __init__(self):
        layers = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Tanh(), nn.Linear(64, 4)
        super().__init__(*layers)

    def forward(self, x):
        return x + random.random() * super().forward(x)


def test_recomputed_blocks_give_the_same_update_in_less_memory():
    def run(**options):
        torch.manual_seed(0)
        model, kept = nn.Sequential(Block(), Block(), nn.Linear(4, 1)).double(), []
        trainer = make(model=model, seed=0, accumulate=2, **options)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.nbytes) or x, lambda x: x
        ):
            trainer.fit()
        assert "forward" not in vars(model[0])
        return model, sum(kept)

    (plain, usual), (model, less) = run(), run(activation_checkpointing=["Block"])
    assert distance(model, plain) == 0 and less < usual / 4


def test_model_without_a_switch_is_told_to_name_its_blocks():
    with pytest.raises(treadle.ConfigError, match="List its blocks"):
        make(activation_checkpointing=True).fit()


@pytest.mark.usefixtures("toys_are_left_out")
@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_second_models_resume_whatever_the_new_model_holds(device, save_frozen):
    def fit(run_dir, steps, seed=0):
        with torch.device(device):
            model = mlp(seed)
        options = {"max_steps": steps, "seed": 0, "save_frozen": save_frozen}
        (trainer := make(Student, model, run_dir=run_dir, **options)).fit()
        return trainer

    fit("resumed", 3)
    assert distance(fit("resumed", 6, seed=1).model, fit("unbroken", 6).model) == 0


def test_an_epoch_in_steps_outlasts_a_pass_whose_last_batch_gives_nothing():
    class Choosy(treadle.OnPolicyTrainer):
        def collect(self, batch):
            return batch if len(batch[0]) == 4 else None

        def train_step(self, batch):
            return (self.model(batch[0]) - batch[1]).square().mean()

    assert make(Choosy, train=loader(10), steps_per_epoch=5, max_epochs=2).fit().steps == 10
