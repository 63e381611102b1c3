"""`compile: step` against the eager step, with the real compiler."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from tests.distributed.ranks import run_cases
from tests.support import (
    QUIET,
    Regression,
    Tokens,
    assert_identical,
    child_environment,
    distance,
    final_state,
    hook,
    loader,
    mlp,
    newest,
    points,
    stop_at,
    succeed,
    token_points,
    weights,
)
from tests.support import make as make_any
from treadle.system import backends, torch_private

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not backends.torch_is_at_least(2, 11), reason="too old"),
]
input_gradients = pytest.mark.skipif(torch.__version__ < "2.13", reason="cannot compile them")
ADAM = {"class": "AdamW", "lr": 0.02, "eps": 1e-3}


def make(cls=Regression, *arguments, **options):
    usual = {"seed": 0, "log_every": "2 steps", "optimizer": ADAM}
    return make_any(cls, *arguments, **usual | options)


@pytest.fixture
def graphs(monkeypatch):
    """One entry for each graph that is compiled, which counts its runs."""
    runs, inductor = [], torch_private.inductor

    def counting(*arguments):
        compiled, index = inductor(*arguments), len(runs)
        runs.append(0)

        def run(*inputs):
            runs[index] += 1
            return compiled(*inputs)

        return run

    monkeypatch.setattr(torch_private, "inductor", counting)
    return runs


def messages(caplog):
    return [text for text in caplog.messages if text.startswith("compile: step")]


def assert_like_eager(build):
    """`build(compile=...)` gives a trainer. Returns the compiled one."""
    trainers = [build(compile=setting) for setting in ("step", False)]
    initial = weights(trainers[0].model)
    ours, eager = (trainer.fit() for trainer in trainers)
    found, wanted = newest(ours.run_dir), newest(eager.run_dir)
    assert distance(found["model"], wanted["model"]) < 1e-9 < distance(found["model"], initial)
    assert wanted["ema"] is None or distance(found["ema"], wanted["ema"]) < 1e-9
    assert ours.skipped_steps == eager.skipped_steps
    for row, other in zip(ours.history, eager.history, strict=True):
        assert row.keys() == other.keys()
        for name in (n for n in row if not n.endswith(("second", "wait", "left", "_mb"))):
            assert row[name] == pytest.approx(other[name], rel=1e-9, abs=1e-9), name
    return trainers[0]


def test_one_graph_serves_every_step_under_a_schedule(graphs, caplog):
    options = {"grad_clip": 0.5, "ema": {"decay": 0.8, "start": 2}}
    options["schedules"] = {"lr": {"warmup": "3 steps"}}
    assert_like_eager(lambda compile: make(compile=compile, **options))
    assert graphs == [10] and not messages(caplog)


def test_a_short_last_batch_costs_one_more_graph(graphs):
    assert_like_eager(lambda compile: make(train=loader(18), compile=compile, max_epochs=3))
    assert graphs == [12, 3]


class Logging(Tokens):
    def train_step(self, batch):
        loss = super().train_step(batch)
        self.log("size", batch[0].abs().mean())
        self.log("constant", 2)
        return {"loss": loss * self.scheduled["factor"], "plain": loss}


def test_accumulation_weighs_tokens_and_logs_as_ever(graphs, caplog):
    options = {"accumulate": 2, "schedules": {"factor": {"peak": 2, "end": 1}}}
    data = DataLoader(token_points(24), 2)
    assert_like_eager(lambda compile: make(Logging, train=data, compile=compile, **options))
    assert len(graphs) <= 3 and not messages(caplog)


class Terms(Tokens):
    def train_step(self, batch):
        return {"fit": super().train_step(batch), "size": self.model(batch[0]).square().mean()}

    def batch_weight(self, batch):
        return {"fit": batch[2].sum(), "size": len(batch[0])}


def test_terms_keep_their_own_weights(graphs, caplog):
    data = DataLoader(token_points(24), 4)
    assert_like_eager(lambda compile: make(Terms, train=data, compile=compile, accumulate=2))
    assert sum(graphs) == 12 and not messages(caplog)


def test_a_bad_step_leaves_weights_moments_buffers_and_average_alone(graphs, caplog):
    def build(compile):
        data = points(20)
        data.tensors[0][5, 0], data.tensors[1][14] = math.nan, math.inf
        first, *rest = mlp()
        model = nn.Sequential(first, nn.BatchNorm1d(8).double(), *rest)
        return make(model=model, train=DataLoader(data, 4), compile=compile, ema=True)

    assert assert_like_eager(build).state.skipped_steps == 4
    assert graphs == [10] and not messages(caplog)


def test_a_spike_is_skipped(graphs):
    def build(compile):
        data = points(40)
        data.tensors[1][33] = 1e4
        guard = {"window": 5}
        return make(train=DataLoader(data, 4), compile=compile, spike_guard=guard, max_epochs=1)

    assert assert_like_eager(build).state.skipped_steps == 1
    assert graphs == [10]


def test_fp16_overflows_lower_the_scale_without_a_new_graph(graphs):
    results = []
    for setting in ("step", False):
        options = {"precision": "fp16", "grad_scaler": {"init_scale": 2**20}, "compile": setting}
        model, data = mlp(dtype=torch.float32), loader(dtype=torch.float32)
        results.append(make(model=model, train=data, **options).fit())
    ours, eager = (result.metrics for result in results)
    assert 0 < results[0].skipped_steps < 10 and graphs == [10]
    assert ours["train/loss_scale"] == 2 ** (20 - results[0].skipped_steps)
    assert ours["train/loss"] == pytest.approx(eager["train/loss"], rel=0.2)


class Ramped(Regression):
    def train_step(self, batch):
        loss = super().train_step(batch) * (1 + self.state.step / 7)
        return loss * 3 if self.state.step % 4 == 3 else loss


def test_a_step_may_read_the_counters(graphs, caplog):
    assert_like_eager(lambda compile: make(Ramped, compile=compile))
    assert sum(graphs) == 10 and not messages(caplog)


class Counting(Regression):
    calls = 0

    def train_step(self, batch):
        self.calls += 1
        return super().train_step(batch) * self.calls


class Branching(Regression):
    def train_step(self, batch):
        loss = super().train_step(batch)
        return loss if loss > 0.4 else 2 * loss


class Printing(Regression):
    def train_step(self, batch):
        print("step")
        return super().train_step(batch)


@pytest.mark.parametrize(
    "cls, cause", [(Counting, "recompiling.*calls"), (Branching, "loss > 0.4"), (Printing, "print")]
)
def test_what_cannot_be_compiled_runs_eagerly_and_says_why_once(cls, cause, caplog, capsys):
    trainer = assert_like_eager(lambda compile: make(cls, compile=compile))
    (message,) = messages(caplog)
    assert re.search(f"runs eagerly, because .*{cause}", message)
    assert getattr(trainer, "calls", 10) == 10
    assert capsys.readouterr().out.count("step\n") == (20 if cls is Printing else 0)


class Keeping(Regression):
    def train_step(self, batch):
        loss = super().train_step(batch)
        self.latest = loss.detach()
        self.state.extra["total"] = self.state.extra["total"] + loss.detach()
        return loss

    def on_fit_start(self):
        self.state.extra["total"] = torch.zeros((), dtype=torch.float64)


def test_side_effects_happen_in_every_step():
    ours = assert_like_eager(lambda compile: make(Keeping, compile=compile))
    (eager := make(Keeping)).fit()
    assert float(ours.latest) == pytest.approx(float(eager.latest), rel=1e-9)
    assert float(ours.state.extra["total"]) == pytest.approx(float(eager.state.extra["total"]))


def test_the_steps_own_error_is_raised_as_it_is():
    class Wrong(Regression):
        def train_step(self, batch):
            return self.model(batch[0][:, :3]).mean()

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        make(Wrong, compile="step").fit()


def test_hooks_may_freeze_layers_and_edit_rates(graphs, caplog):
    def edit(trainer):
        trainer.model[0].requires_grad_(trainer.state.epoch != 1)
        trainer.optimizer.param_groups[0]["lr"] = 0.02 / (1 + trainer.state.epoch)

    options = {"callbacks": [hook(on_epoch_start=edit)], "max_epochs": 3}
    assert_like_eager(lambda compile: make(compile=compile, **options))
    assert sorted(graphs) == [5, 10] and not messages(caplog)


def test_any_optimiser_and_before_update_follow_the_graph(graphs, caplog):
    options = {"optimizer": {"class": "RMSprop", "eps": 1e-3}}
    options["callbacks"] = [hook(before_update=lambda t: t.model[0].bias.grad.zero_())]
    assert_like_eager(lambda compile: make(compile=compile, **options))
    assert graphs == [10] and not messages(caplog)


class Twins(nn.Module):
    """Both of its parameters get the very same gradient tensor."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.full((4, 1), x).double()) for x in (0.1, 0.2))

    def forward(self, x):
        return x @ (self.a + self.b)


def test_gradients_that_share_memory_are_accumulated_and_clipped_apart():
    options = {"accumulate": 2, "grad_clip": 0.1, "optimizer": {"class": "SGD", "lr": 0.1}}
    assert_like_eager(lambda compile: make(model=Twins(), compile=compile, **options))


def test_a_gradient_hook_is_not_passed_by(caplog):
    def build(compile):
        model = mlp()
        model[0].weight.register_hook(lambda grad: 0 * grad)
        return make(model=model, compile=compile)

    assert_like_eager(build)
    assert "gradient hook" in messages(caplog)[0]


def test_an_older_torch_runs_eagerly(monkeypatch, graphs, caplog):
    monkeypatch.setattr(backends, "torch_is_at_least", lambda *version: version < (2, 11))
    assert_like_eager(lambda compile: make(compile=compile))
    assert not graphs and "needs torch 2.11" in messages(caplog)[0]


def test_a_machine_without_a_compiler_runs_eagerly(tmp_path):
    program = "from tests.support import make; print(make(compile='step').fit().steps)"
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = succeed("-c", program, env=child_environment() | missing)
    assert done.stdout.split()[-1] == "10"
    (message,) = [line for line in (done.stdout + done.stderr).splitlines() if "compile: " in line]
    assert "runs eagerly" in message and "C++ compiler" in message


def test_resume_is_exact_with_dropout_and_a_short_batch():
    def run(folder, *callbacks):
        options = {"compile": "step", "ema": True, "callbacks": callbacks, "run_dir": folder}
        make(model=mlp(noisy=True), train=loader(18, shuffle=True), **options).fit()
        return final_state(folder)

    whole = run("whole")
    assert distance(run("broken", stop_at(4))["model"], whole["model"]) > 1e-6
    assert_identical(run("broken"), whole)


def test_a_resume_may_meet_all_its_shapes_at_once(graphs, caplog):
    x, y = points(20).tensors
    train = [(x[:size], y[:size]) for size in (2, 2, 3, 3, 4, 5, 2, 3)]
    for callbacks in ([stop_at(4)], []):
        make(train=train, compile="step", max_epochs=1, run_dir="run", callbacks=callbacks).fit()
    assert graphs == [2, 2, 1, 1, 1, 1] and not messages(caplog)


def test_a_checkpoint_moves_between_compiled_and_eager_runs():
    whole = make(run_dir="whole", ema=True)
    whole.fit()
    for setting, end in (("step", 3), (False, 6), ("step", None)):
        moved = make(run_dir="moved", ema=True, compile=setting, callbacks=[stop_at(end)])
        moved.fit()
    assert distance(moved.model, whole.model) < 1e-9
    assert distance(newest("moved")["ema"], newest("whole")["ema"]) < 1e-9


def test_supervised_losses(graphs, caplog):
    def build(compile):
        given = {"loss": {"mse": F.mse_loss, "l1": (nn.L1Loss(), 0.1)}}
        return make(treadle.SupervisedTrainer, valid=loader(), given=given, compile=compile)

    assert_like_eager(build)
    assert graphs == [10] and not messages(caplog)


@pytest.mark.parametrize(
    "options", [{"d_steps": 2}, pytest.param({"r1_gamma": 1, "r1_every": 3}, marks=input_gradients)]
)
def test_both_phases_of_a_gan(options, graphs, caplog):
    def build(compile):
        discriminator = mlp()
        generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4)).double()
        config = {"max_epochs": 2, "latent_dim": 3, "ema": True, "optimizer": ADAM, "seed": 0}
        config |= QUIET | options | {"compile": compile}
        return treadle.GANTrainer(generator, discriminator, loader(), None, config)

    assert_like_eager(build)
    assert sum(graphs) == 10 + 10 // options.get("d_steps", 1) and not messages(caplog)


class Pinn(Regression):
    def train_step(self, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return (bend[:, :1] + slope[:, 1:2] - batch[1]).square().mean()


@input_gradients
def test_a_loss_that_holds_gradients(graphs, caplog):
    assert_like_eager(lambda compile: make(Pinn, compile=compile))
    assert graphs == [10] and not messages(caplog)


@input_gradients
def test_an_operator_with_input_gradients_and_dict_batches(graphs, caplog):
    def residual(u, target, x):
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return (slope - x.cos()).square().mean()

    def build(compile):
        data = [{"x": x, "y": y} for x, y in loader()]
        options = {"given": {"loss": residual, "metrics": {}}, "input_gradients": True}
        return make(treadle.OperatorTrainer, train=data, compile=compile, **options)

    assert_like_eager(build)
    assert graphs == [10] and not messages(caplog)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, dtype=torch.complex128))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.weight)


@pytest.mark.filterwarnings("ignore:.*complex")
def test_an_operator_with_complex_weights(graphs, caplog):
    model, x = Spectral(), torch.randn(20, 1, 8, dtype=torch.float64)

    def build(compile):
        data = DataLoader(TensorDataset(x, x.roll(1, 2) + 1), 4)
        options = {"compile": compile, "normalize": ["x", "y"], "ema": True}
        return make(treadle.OperatorTrainer, copy.deepcopy(model), data, **options)

    assert_like_eager(build)
    assert sum(graphs) == 10 and not messages(caplog)


def on_ranks(batch_size, **options):
    trainer = make(Tokens, train=DataLoader(token_points(22), batch_size), grad_clip=1, **options)
    trainer.fit()
    return weights(trainer.model)


def compiled_on_ranks():
    return on_ranks(2, compile="step", accumulate=2)


def test_two_ranks_give_the_update_of_one_big_batch(tmp_path):
    first, second = run_cases(2, {"run": (compiled_on_ranks,)}, tmp_path)["run"]
    assert_identical(first, second)
    assert distance(first, on_ranks(8)) < 1e-9 < distance(first, on_ranks(4))
