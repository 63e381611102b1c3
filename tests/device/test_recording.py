"""`cuda_graph: true` gives an eager run's results, whether it replays or has to fall back."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import queue
import random
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle
from tests.device.target import DEVICE, NAME, graphs_only, make, on_cpu, simulated_only, start_ranks
from tests.device.test_promises import OPTIMIZERS, PRECISIONS, normed
from tests.distributed.ranks import run_cases
from tests.support import (
    QUIET,
    Regression,
    assert_identical,
    distance,
    final_state,
    hook,
    loader,
    mlp,
)
from treadle.distributed.reducers import flat_gradients
from treadle.features import cuda_graph as replaying
from treadle.features import graph_recording
from treadle.features.graph_recording import LastingGradients
from treadle.model import strategy
from treadle.system import backends

pytestmark = graphs_only
FLOAT = torch.float32
STEPS = 24
#: A global, which a recorded step cannot be seen to read or write.
UNSEEN = []


@pytest.fixture
def counts(monkeypatch):
    found = {"replay": 0, "record": 0}
    for cls, name in ((graph_recording.Recording, "replay"), (graph_recording.Recorder, "record")):

        def counted(*arguments, name=name, method=getattr(cls, name)):  # noqa: B008
            found[name] += 1
            return method(*arguments)

        monkeypatch.setattr(cls, name, counted)
    return found


def noisy():
    return mlp(dtype=FLOAT, noisy=True)


def outcome(trainer):
    history = trainer.fit().history
    timed = ("_second", "_mb", "_share", "seconds", "time", "wait", "left")
    rows = [{k: x for k, x in row.items() if not any(t in k for t in timed)} for row in history]
    return {"model": on_cpu(trainer.model), "history": rows}


def both(cls=Regression, model=noisy, train=None, callbacks=lambda: (), **options):
    """Returns the recorded trainer, once it has ended as an eager one does."""
    options = {"max_steps": STEPS, "log_every": "5 steps", "deterministic": True} | options
    found = []
    for cuda_graph in (False, True):
        data = train() if train else loader(22, dtype=FLOAT, shuffle=True)
        trainer = make(cls, model(), data, callbacks=callbacks(), cuda_graph=cuda_graph, **options)
        found.append(outcome(trainer))
    assert_identical(*found)
    return trainer


def lines(caplog):
    return [message for message in caplog.messages if message.startswith("cuda_graph")]


class Logging(Regression):
    def train_step(self, batch):
        self.log("size", batch[0].abs().mean())
        return {"loss": (loss := super().train_step(batch)), "twice": 2 * loss, "one": 1}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_recorded_run_has_the_bits_of_an_eager_one(precision, optimizer, counts, caplog):
    options = {"optimizer": OPTIMIZERS[optimizer], "accumulate": 2, "micro_batch": 2, "ema": True}
    options |= {"grad_clip": 0.3, "grad_scaler": {"init_scale": 64, "growth_interval": 5}}
    both(Logging, precision=precision, valid=loader(dtype=FLOAT), **options)
    assert counts["replay"] > 3 * STEPS and counts["record"] <= 4 and not lines(caplog)


def test_control_a_replay_that_ignores_the_scale_differs(monkeypatch):
    replay = graph_recording.Recording.replay

    def frozen(self, one):
        one.numbers = self._written or one.numbers
        return replay(self, one)

    monkeypatch.setattr(graph_recording.Recording, "replay", frozen)
    with pytest.raises(AssertionError):
        both(precision="fp16", grad_scaler={"init_scale": 64, "growth_interval": 5})


def test_replay_runs_no_python_and_waits_once():
    waits = []
    UNSEEN.clear()

    class Counting(Regression):
        def train_step(self, batch):
            UNSEEN.append(None)
            return super().train_step(batch)

    from tests.device.simulated import machine

    note = hook(on_step_end=lambda trainer: waits.append(machine.waits))
    make(Counting, train=loader(80), callbacks=[note], max_steps=15, cuda_graph=True).fit()
    assert len(UNSEEN) == 3  # A warm-up and two recordings.
    assert NAME != "sim" or {b - a for a, b in itertools.pairwise(waits[2:])} == {1}


class Tokens(Regression):
    def train_step(self, batch):
        output, kept = self.model(batch[0]), batch[1][:, 0] > 0
        self.log("kept", treadle.Mean(output.mean(), kept.sum()))
        return F.cross_entropy(torch.cat([output, -output], 1), torch.where(kept, 1, -100))


class WithZLoss(Tokens):
    def train_step(self, batch):
        return super().train_step(batch) + 1e-2 * self.model(batch[0]).square().mean()


class Summed(Regression):
    def train_step(self, batch):
        return treadle.Sum(F.mse_loss(self.model(batch[0]), batch[1], reduction="sum"))


class Terms(Regression):
    def train_step(self, batch):
        return {"fit": super().train_step(batch), "size": self.model(batch[0]).square().mean()}

    def batch_weight(self, batch):
        return {"fit": 1 + int((batch[1] > 0).sum()), "size": len(batch[0])}


class Annealed(Regression):
    def train_step(self, batch):
        output = self.model(batch[0])
        self.log("beta", beta := self.scheduled["beta"])
        return F.mse_loss(output * beta, batch[1]) + beta * output.abs().mean()


class ByEpoch(Regression):
    def train_step(self, batch):
        return super().train_step(batch) * {0: 0.5, 2: 3}.get(self.state.epoch, 1)


class Dropped(Regression):
    """A batch that begins with a large number has no finite loss."""

    def train_step(self, batch):
        return super().train_step([batch[0] * (1 - batch[0][0, 0]).sqrt(), batch[1]])


class Penalised(Regression):
    def train_step(self, batch):
        x = batch[0].requires_grad_()
        output = checkpoint(self.model, x * 2, use_reentrant=False, preserve_rng_state=False)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, batch[1]) + slope.square().mean()


class Alternating(Regression):
    """In odd steps the first layer has no gradient, so weight decay must leave it alone."""

    def on_step_start(self):
        self.is_odd = self.state.step % 2 == 1

    def train_step(self, batch):
        hidden = self.model[0](batch[0])
        return F.mse_loss(self.model[1:](hidden.detach() if self.is_odd else hidden), batch[1])


def spectral():
    model = mlp(dtype=FLOAT).to(DEVICE)
    torch.manual_seed(0)
    nn.utils.spectral_norm(model[0])
    return model


def named():
    return [
        (x, y, [f"file {n}", Path(str(n))], n % 2)
        for n, (x, y) in enumerate(loader(22, dtype=FLOAT))
    ]


class Named(Regression):
    def train_step(self, batch):
        return super().train_step(batch[:2]) * (1 + batch[3])

    def batch_weight(self, batch):
        return len(batch[0])


SCHEDULED = {"schedules": {"beta": {"peak": 0.7, "warmup": "5 steps"}}}
RECORDED = {
    "counts": (Tokens, {"accumulate": 2}),
    "a sum": (Summed, {"accumulate": 3}),
    "terms": (Terms, {"accumulate": 2, "model": mlp, "train": lambda: loader(22)}),
    "an added term": (WithZLoss, {"accumulate": 2, "check_split": False}),
    "a schedule": (Annealed, SCHEDULED | {"model": mlp, "train": lambda: loader(22)}),
    "the epoch": (ByEpoch, {"train": lambda: loader(48, dtype=FLOAT), "max_steps": 60}),
    "a penalty": (Penalised, {"model": lambda: mlp(dtype=FLOAT)}),
    "unused layers": (Alternating, {}),
    "bad steps": (Dropped, {"model": lambda: normed(FLOAT), "max_steps": 40}),
    "spectral norm": (Regression, {"model": spectral}),
    "names in the batch": (Named, {"train": named}),
    "a closure": (Regression, {"optimizer": {"class": "LBFGS", "max_iter": 2, "lr": 0.1}}),
    "on_oom": (Regression, {"on_oom": "split"}),
}


@pytest.mark.parametrize("case", RECORDED)
def test_step_is_recorded(case, counts, caplog):
    cls, options = RECORDED[case]
    both(cls, **options)
    assert counts["replay"] > 2 * counts["record"] > 0 and not lines(caplog)
    assert counts["replay"] >= STEPS


def test_tokens_that_are_counted_on_the_device_are_the_cpus():
    options = {"accumulate": 2, "check_split": False}
    trainers = make(WithZLoss, cuda_graph=True, **options), make(WithZLoss, device="cpu", **options)
    assert [one.fit().steps for one in trainers] == [6, 6]
    assert 0 < trainers[0].state.tokens == trainers[1].state.tokens < trainers[1].state.samples
    assert distance(*(on_cpu(one.model) for one in trainers)) < 1e-9


def test_gan_records_each_phase(counts, caplog):
    found = []
    for cuda_graph in (False, True):
        config = {"max_steps": STEPS, "latent_dim": 4, "r1_gamma": 1, "r1_every": 3, "seed": 0}
        config |= {"device": DEVICE, "cuda_graph": cuda_graph, "deterministic": True}
        networks = nn.Sequential(normed(torch.float64), nn.Linear(1, 4).double()), mlp()
        found.append(outcome(treadle.GANTrainer(*networks, loader(), None, QUIET | config)))
    assert_identical(*found)
    assert counts == {"replay": 2 * STEPS, "record": 8} and not lines(caplog)


@pytest.mark.parametrize("kind", ["supervised", "operator"])
def test_built_in_trainers_are_recorded(kind, counts, caplog):
    from tests.device.test_promises import operator

    def trainer(**options):
        if kind == "operator":
            return operator(DEVICE, FLOAT, **options)
        given = {"loss": {"mse": F.mse_loss, "l1": (F.l1_loss, 0.5)}}
        return make(treadle.SupervisedTrainer, dtype=FLOAT, given=given, **options)

    assert_identical(*(outcome(trainer(cuda_graph=x, deterministic=True)) for x in (False, True)))
    assert counts["replay"] and not lines(caplog)


class Doing(Regression):
    """Its loss has a factor, which the test's function gives."""

    def on_fit_start(self):
        self.calls, self.seen, self.cycle = 0, [], itertools.cycle([1, 2, 3])
        self.rng, self.tally = np.random.default_rng(0), torch.zeros(())
        self.same_cycle, self.queue = self.cycle, queue.SimpleQueue()

    def train_step(self, batch):
        loss = super().train_step(batch)
        return loss * self.config.extra["factor"](self, loss)


def count_calls(trainer, loss):
    trainer.calls += 1
    return trainer.calls


def count_late(trainer, loss):
    if trainer.state.epoch:
        trainer.calls += 1
    return 1 + trainer.calls


def draw_late(trainer, loss):
    return random.random() if trainer.state.epoch else 1


EAGER = {
    "draws from": lambda t, loss: random.random(),
    "a random generator": lambda t, loss: np.random.rand(),
    "on the CPU": lambda t, loss: torch.rand(()),
    "self.rng": lambda t, loss: t.rng.random(),
    "self.calls": count_calls,
    "self.seen": lambda t, loss: t.seen.append(1) or len(t.seen),
    "self.tally": lambda t, loss: t.tally.add_(1).item(),
    "uses self.cycle": lambda t, loss: next(t.cycle),
    "uses self.same_cycle": lambda t, loss: next(t.same_cycle),
    "uses self.queue": lambda t, loss: t.queue.put(1) or t.queue.qsize(),
    "self.state.extra": lambda t, loss: t.state.extra.update(n=t.state.step) or 1,
    "waits for a value": lambda t, loss: 1 + (loss.item() > 0.5),
    "fails with": lambda t, loss: len(loss[loss > 0]),
    "between the host and the device": lambda t, loss: torch.ones(1).to(loss.device).sum(),
    "it changes self.calls": count_late,
    "it draws": draw_late,
    "for a change in self.state.step": lambda t, loss: math.exp(-t.state.step),
    "for a change in self.state.samples": lambda t, loss: {8: 2}.get(t.state.samples, 1),
    "uses self.log_text": lambda t, loss: t.log_text("note", "text") or 1,
}
WITH_A_LINE = ("uses", "waits", "fails", "between")


@pytest.mark.parametrize("cause", EAGER)
def test_step_that_cannot_be_replayed_runs_eagerly_and_says_why(cause, caplog):
    # The simulated device borrows the CPU's generator for its dropout, and would get the blame.
    model = (lambda: mlp(dtype=FLOAT)) if "CPU" in cause else noisy
    both(Doing, model, lambda: loader(24, dtype=FLOAT), extra={"factor": EAGER[cause]})
    (line,) = lines(caplog)
    assert cause in line
    if cause.startswith(WITH_A_LINE):
        assert __file__ in line and f'`"{cause}": lambda' in line


def test_only_the_steps_that_wait_run_eagerly(counts):
    def factor(trainer, loss):
        return len(loss[loss > 0]) if trainer.state.epoch == 1 else 1

    both(Doing, train=lambda: loader(24, dtype=FLOAT), extra={"factor": factor})
    assert counts["replay"] == STEPS - 6


def test_recurrent_dropout_is_never_tried(counts, caplog):
    def model():
        (layers := noisy())[0].rnn = nn.LSTM(1, 1, 2, dropout=0.5).requires_grad_(False)
        return layers

    options = {"max_steps": 4, "cuda_graph": True}
    make(model=model(), dtype=FLOAT, **options).fit()
    assert counts["record"] == 0 and "cuDNN" in lines(caplog)[0]


def replace_weight(trainer):
    trainer.model[0].weight.data = trainer.model[0].weight.data * 0.5


CHANGES = {
    "mode": lambda t: t.model[1].eval() and t.model[2].eval(),
    "attribute": lambda t: setattr(t, "calls", 3),
    "layer's attribute": lambda t: [setattr(m, "p", 0.05) for m in t.model.modules()],
    "option": lambda t: t.config.extra.update(scale=3),
    "hook": lambda t: t.model[0].register_forward_hook(lambda *given: given[2] * 2),
    "gradient hook": lambda t: t.model[0].bias.register_hook(torch.neg),
    "frozen parameter": lambda t: t.model[0].weight.requires_grad_(False),
    "replaced memory": replace_weight,
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_by_a_hook_is_recorded_again(change, counts, caplog):
    def factor(trainer, loss):
        return trainer.calls + trainer.config.extra.get("scale", 1)

    def callbacks():
        return [hook(on_step_end=lambda t: t.state.step == 9 and CHANGES[change](t))]

    def train():
        return loader(24, dtype=FLOAT)

    both(Doing, train=train, callbacks=callbacks, extra={"factor": factor})
    # Two recordings before the change and two after, and one that finds an attribute in use.
    assert counts["record"] <= 5 and counts["replay"] == STEPS and not lines(caplog)


def test_attribute_that_the_step_does_not_read_may_change(counts):
    def callbacks():
        return [hook(on_step_end=lambda trainer: trainer.seen.append(trainer.state.step))]

    train = functools.partial(loader, 24, dtype=FLOAT)
    both(Doing, train=train, callbacks=callbacks, extra={"factor": lambda *_: 1})
    assert counts["record"] <= 4 and counts["replay"] == STEPS


def test_type_of_a_changing_attribute_is_seen(counts):
    def callbacks():
        return [hook(on_step_end=lambda trainer: setattr(trainer, "calls", trainer.state.epoch))]

    def factor(trainer, loss):
        return 3 if isinstance(trainer.calls, int) else 1

    train = functools.partial(loader, 48, dtype=FLOAT)
    both(Doing, train=train, callbacks=callbacks, extra={"factor": factor})
    assert counts["replay"] == STEPS


def test_step_may_edit_its_batch_and_write_to_frozen_weights(counts):
    class Following(Regression):
        def train_step(self, batch):
            self.model[0].bias.requires_grad or self.model[0].bias.data.add_(0.01)
            return super().train_step([batch[0].mul_(2), batch[1]])

    def model():
        (layers := noisy())[0].bias.requires_grad_(False)
        return layers

    both(Following, model, accumulate=2)
    assert counts["replay"] == 2 * (STEPS - 1)  # The first step is eager, to check its split.


def test_pass_that_sets_an_attribute_is_not_taken_back(counts):
    class Scaled(Regression):
        is_set = False

        def train_step(self, batch):
            if not self.is_set:
                self.model[0].bias.data.copy_(batch[0].mean())
                self.is_set = True
            return super().train_step(batch)

    both(Scaled)
    assert counts["replay"] == STEPS - 1


class Stage(enum.Enum):
    WARM, MAIN, FINE = range(3)


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0


class Staged(Regression):
    """Its hook moves several kinds of state on in each epoch. The test's function reads one."""

    def on_fit_start(self):
        self.stage, self.slotted, self.model.epoch, self.seen = Stage.WARM, Slotted(), 0, 0
        self.world_model, self.on_host = Slotted(), torch.ones(())
        self.multiplier = torch.ones((), device=self.device, requires_grad=True)
        enclosed = 1

        def advance():
            nonlocal enclosed
            enclosed += 1

        self.read, self.advance = lambda: enclosed, advance

    def on_epoch_end(self):
        self.stage, self.slotted.factor = Stage(min(2, self.state.epoch)), 1 + self.state.epoch
        self.world_model.factor += 1
        self.on_host.data.mul_(2)
        self.advance()

    def on_step_end(self):
        if self.multiplier.grad is not None:
            self.multiplier.data += 0.1 * self.multiplier.grad
            self.multiplier.grad = None

    def train_step(self, batch):
        return super().train_step(batch) * self.config.extra["factor"](self)


def with_fallback(trainer):
    try:
        return [1, 2][trainer.state.epoch]
    except Exception:
        return 3


READS = {
    "an enum": lambda t: 3 if t.stage is Stage.FINE else 1,
    "a slot": lambda t: t.slotted.factor,
    "a closure": lambda t: t.read(),
    "a name that begins like one of Treadle's": lambda t: t.world_model.factor,
    "a write through .data on the CPU": lambda t: t.on_host,
    "a remainder of the epoch": lambda t: 1 + divmod(t.state.epoch, 2)[1],
    "a tensor outside the optimiser": lambda t: t.multiplier,
    "the epoch, within a try": with_fallback,
    "a bit of the epoch": lambda t: 1 << (t.state.epoch & 1),
}


@pytest.mark.parametrize("read", READS)
def test_state_that_a_hook_changes_is_followed(read, counts, caplog):
    train = functools.partial(loader, 40, dtype=FLOAT)
    both(Staged, train=train, max_steps=40, extra={"factor": READS[read]})
    assert counts["replay"] == 40 and not lines(caplog)


@pytest.mark.parametrize("name", ["epoch", "seen"])
def test_step_that_stores_the_epoch_runs_eagerly(name, caplog):
    def holder(trainer):
        return trainer.model if name == "epoch" else trainer

    trainer = both(Staged, extra={"factor": lambda t: setattr(holder(t), name, t.state.epoch) or 1})
    assert getattr(holder(trainer), name) == 3 and "it changes" in lines(caplog)[0]


def test_step_is_recorded_once_its_attribute_has_settled(counts):
    def callbacks():
        return [hook(on_step_end=lambda t: setattr(t, "calls", min(20, t.state.step)))]

    options = {"callbacks": callbacks, "max_steps": 150}
    both(Doing, extra={"factor": lambda t, _: (1 + t.calls) / 20}, **options)
    assert counts["replay"] > 30


def test_cache_for_each_shape_and_unread_lists_do_not_prevent_recording(counts, caplog):
    class Caching(Named):
        def on_fit_start(self):
            self._ones = {}

        def train_step(self, batch):
            if (size := len(batch[0])) not in self._ones:
                self._ones[size] = torch.ones(size, 1, device=self.device)
            scale = 1 + batch[2]["task"]
            return F.mse_loss(self.model(batch[0]) * self._ones[size], batch[1]) * scale

    def train():
        pairs = [next(iter(loader(12, 2 + n % 8, FLOAT))) for n in range(48)]
        return [(*x, {"task": 1, "words": [["a"] * n, [True]]}) for n, x in enumerate(pairs)]

    both(Caching, train=train, max_steps=48)
    assert counts["replay"] == 40 and not lines(caplog)


def test_attribute_that_changes_at_each_step_is_named(caplog):
    def callbacks():
        return [hook(on_step_end=lambda trainer: setattr(trainer, "calls", trainer.state.step))]

    options = {"callbacks": callbacks, "train": lambda: loader(24, dtype=FLOAT)}
    both(Doing, extra={"factor": lambda trainer, loss: 1 + trainer.calls}, **options)
    assert "keep recording anew, for a change in self.calls" in lines(caplog)[0]


@pytest.mark.parametrize("changes", [False, True])
def test_unseen_change_stops_the_run_within_a_hundred_steps(changes, counts):
    UNSEEN[:] = [2]
    change = hook(on_step_end=lambda t: changes and t.state.step == 50 and UNSEEN.append(3))
    options = {"extra": {"factor": lambda *_: UNSEEN[-1]}, "callbacks": [change]}
    trainer = make(Doing, train=loader(24), max_steps=150, cuda_graph=True, **options)
    if changes:
        with pytest.raises(treadle.TreadleError, match=r"recorded at step 0: .*mul.*'2'.*'3'"):
            trainer.fit()
    assert changes or trainer.fit().steps == 150
    assert counts["record"] == 3


def test_each_graph_is_checked_however_seldom_it_is_used():
    def factor(trainer, loss):
        return UNSEEN[-1] if trainer.is_rare else 1

    def on_step_start(trainer):
        trainer.is_rare = trainer.state.step % 10 == 7
        UNSEEN[:] = [2 + (trainer.state.step > 50)]

    options = {"extra": {"factor": factor}, "callbacks": [hook(on_step_start=on_step_start)]}
    trainer = make(Doing, train=loader(24), max_steps=150, cuda_graph=True, **options)
    with pytest.raises(treadle.TreadleError, match="recorded at step 7"):
        trainer.fit()


def test_graph_that_is_recorded_anew_in_each_epoch_is_checked():
    count = hook(on_step_start=lambda trainer: UNSEEN.append(trainer.state.step))
    options = {"extra": {"factor": lambda t, _: t.state.epoch + UNSEEN[-1]}, "callbacks": [count]}
    trainer = make(Doing, train=loader(200), max_steps=150, cuda_graph=True, **options)
    with pytest.raises(treadle.TreadleError, match="recorded at step 100"):
        trainer.fit()


def test_global_tensor_that_is_replaced_stops_the_run():
    UNSEEN[:] = [torch.ones((), device=DEVICE)]
    change = hook(on_step_end=lambda t: t.state.step == 50 and UNSEEN.append(2 * UNSEEN[0]))
    options = {"extra": {"factor": lambda *_: UNSEEN[-1]}, "callbacks": [change]}
    with pytest.raises(treadle.TreadleError, match="it uses another tensor"):
        make(Doing, train=loader(24), max_steps=150, cuda_graph=True, **options).fit()


def test_step_that_writes_to_a_global_tensor_does_so_once(counts):
    def callbacks():
        UNSEEN[:] = [torch.ones((), device=DEVICE)]
        return []

    extra = {"factor": lambda *_: UNSEEN[0].mul_(1.1).clone()}
    both(Doing, train=lambda: loader(24, dtype=FLOAT), callbacks=callbacks, extra=extra)
    assert counts["replay"] == STEPS - 1


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_step_that_draws_from_a_global_generator_runs_eagerly(kind, counts, caplog):
    seeded = hook(on_epoch_start=lambda trainer: UNSEEN.append(kind(trainer.state.epoch)))
    extra = {"factor": lambda *_: 1 + (UNSEEN[-1].random() < 0.1)}
    make(Doing, callbacks=[seeded], max_steps=STEPS, cuda_graph=True, extra=extra).fit()
    assert not counts["replay"] and "draws from a random generator" in lines(caplog)[0]


def test_step_may_be_decorated_with_a_context_manager(counts, caplog):
    @contextlib.contextmanager
    def region():
        yield

    class Decorated(Regression):
        @region()
        def train_step(self, batch):
            return super().train_step(batch)

    both(Decorated)
    assert counts["replay"] == STEPS and not lines(caplog)


def test_step_that_reads_the_clock_runs_eagerly(counts, caplog):
    extra = {"factor": lambda *_: 1 + time.perf_counter_ns() % 10**9 / 1e9}
    make(Doing, train=loader(24), max_steps=5, cuda_graph=True, extra=extra).fit()
    assert not counts["replay"] and "changes in each call" in lines(caplog)[0]


@pytest.mark.parametrize("reached", ["a number", "the model", "an iterator"])
def test_step_may_reach_its_state_without_the_trainer(reached, counts, caplog):
    def run(cuda_graph):
        factor, cycle = 1, itertools.cycle([1, 2]) if reached == "an iterator" else None
        UNSEEN[:] = [noisy()]

        class Enclosing(Regression):
            def train_step(self, batch):
                loss = F.mse_loss(UNSEEN[0](batch[0]), batch[1])
                return loss * factor * (next(cycle) if cycle else 1)

            def on_epoch_end(self):
                nonlocal factor
                factor += reached == "a number"
                UNSEEN[0][1].momentum /= 1 + (reached == "the model")

        options = {"max_steps": 40, "deterministic": True, "cuda_graph": cuda_graph}
        return outcome(make(Enclosing, UNSEEN[0], loader(40, dtype=FLOAT), **options))

    assert_identical(run(False), run(True))
    assert counts["replay"] == (0 if reached == "an iterator" else 40)
    assert len(lines(caplog)) == (reached == "an iterator")


def test_shapes_beyond_the_limit_run_eagerly(monkeypatch, counts, caplog):
    monkeypatch.setattr(replaying, "MOST_SHAPES", 3)
    both(train=lambda: [next(iter(loader(8, size, FLOAT))) for size in range(2, 7)], accumulate=2)
    assert counts["record"] == 6 and "over 3 shapes" in lines(caplog)[0]


def test_optimiser_may_keep_a_gradient():
    class Lagging(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data -= 0.1 * self.state[param].get("last", param.grad)
                self.state[param]["last"] = param.grad

    both(optimizer={"class": Lagging})


@pytest.mark.parametrize("precision", PRECISIONS)
def test_recorded_run_resumes_exactly(precision):
    def run(run_dir, steps):
        options = {"precision": precision, "deterministic": True, "ema": True, "accumulate": 2}
        options |= {"run_dir": run_dir, "max_steps": steps, "cuda_graph": True}
        make(model=noisy(), dtype=FLOAT, **options).fit()
        return final_state(run_dir)

    run("run", 7)
    assert_identical(run("run", 12), run("whole", 12))


@pytest.mark.skipif(not backends.torch_is_at_least(2, 11), reason="too old")
@pytest.mark.parametrize("kind", [True, "step"])
def test_compiled_code_is_recorded(kind, counts, caplog, compiler):
    options = {"compile": kind, "max_steps": 12, "schedules": {"lr": {}}, "accumulate": 2}
    trainers = [make(train=loader(24), cuda_graph=x, **options) for x in (False, True)]
    for trainer in trainers:
        compiler.clear()
        trainer.fit()
    assert distance(*(on_cpu(trainer.model) for trainer in trainers)) < 1e-9
    assert counts["record"] == 2 and counts["replay"] >= 19 and not lines(caplog)
    assert NAME != "sim" or len(compiler) >= 4  # The recording was of the compiled code too.


@simulated_only
@pytest.mark.parametrize("device_is_busy", [False, True])
def test_benchmark_suggests_it_when_the_device_waits(device_is_busy, monkeypatch, caplog):
    from tests.device.simulated import machine

    class Queuing(Regression):
        def train_step(self, batch):
            machine.work_on_host(1.0)
            return super().train_step(batch)

    machine.reset(product=2.0 * device_is_busy)
    monkeypatch.setattr("time.perf_counter", lambda: machine.work_on_host(1e-3) or machine.now)
    make(Queuing).benchmark(3, 1)
    assert ("Try cuda_graph" in caplog.text) != device_is_busy
    assert make(cuda_graph=True).benchmark(3, 0) and not lines(caplog)


@pytest.mark.parametrize("fused", [None, True, False])
def test_passed_optimiser_that_could_be_fused_is_named_once(fused, caplog):
    caplog.set_level("INFO", "treadle")
    optimizer = torch.optim.AdamW((model := mlp().to(DEVICE)).parameters(), fused=fused)
    make(model=model, given={"optimizer": optimizer}).fit()
    assert caplog.text.count("Your AdamW is not fused") == (fused is None)


def on_two_ranks(cls, cuda_graph):
    replays = []
    replay = graph_recording.Recording.replay
    graph_recording.Recording.replay = lambda *given: replays.append(None) or replay(*given)
    options = {"max_steps": 12, "accumulate": 2, "deterministic": True, "strategy": "allreduce"}
    options["check_split"] = cls is Tokens
    found = outcome(make(cls, noisy(), dtype=FLOAT, cuda_graph=cuda_graph, **options))
    graph_recording.Recording.replay = replay
    return found, len(replays)


def test_ranks_sum_the_lasting_gradients_where_they_lie():
    params = list(mlp().to(DEVICE).parameters())
    with LastingGradients().receiving(params):
        flat = flat_gradients(params).fill_(2)
        assert flat.data_ptr() == params[0].grad.data_ptr() and params[-1].grad.item() == 2
        params[1].grad = params[1].grad.clone()
        assert flat_gradients(params).data_ptr() != flat.data_ptr()


@pytest.mark.parametrize("cls", [Tokens, WithZLoss])
def test_two_ranks_have_the_bits_of_eager_ones(cls, tmp_path):
    cases = {"start": (start_ranks,)} | {x: (on_two_ranks, cls, x) for x in (False, True)}
    found = run_cases(2, cases, tmp_path)
    assert_identical(found[True][0][0], found[False][0][0])
    assert all(replays > 6 for _, replays in found[True])


def warnings_on_ranks():
    with mock.patch.object(strategy.log, "warning") as warning:
        make(cuda_graph=True, max_steps=2).fit()
    return [call.args[0] for call in warning.call_args_list]


def test_ranks_are_told_once_that_the_sum_no_longer_overlaps(tmp_path):
    found = run_cases(2, {"start": (start_ranks,), "fit": (warnings_on_ranks,)}, tmp_path)
    (line,), others = found["fit"]
    assert "after backward, not during it" in line and not others
