"""The device never waits for Treadle, by the simulated device's counts and virtual time."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from tests.device.simulated import machine
from tests.device.target import DTYPE, TOLERANCE, full_simulation_only, make, on_cpu, simulated_only
from tests.support import QUIET, Regression, distance, hook, mlp, points

pytestmark = simulated_only
#: Forward and backward of `mlp` have five matrix products.
COMPUTING = 5.0


class Slow(Dataset):
    """A batch of four takes the host `seconds`."""

    def __init__(self, batches, seconds=COMPUTING):
        self.points, self.seconds = points(4 * batches, dtype=DTYPE), seconds

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        machine.work_on_host(self.seconds / 4)
        return self.points[index]


class Stream:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def virtual_time(run):
    machine.reset(product=1.0, update=0.5)
    run()
    return machine.finish()


def from_first_step(trainer):
    """Before it, a few samples are loaded once, to identify the data."""
    trainer.callbacks.append(hook(on_fit_start=lambda _: machine.reset(product=1.0, update=0.5)))
    return virtual_time(trainer.fit)


def by_hand(model, loader, accumulate=1, reads_loss=False):
    optimizer = torch.optim.AdamW(model.parameters(), fused=not machine.bare)
    for _ in range(2):
        for index, batch in enumerate(loader, 1):
            x, y = (t if machine.bare else t.pin_memory() for t in batch)
            loss = F.mse_loss(model(x.to("sim", non_blocking=True)), y.to("sim", non_blocking=True))
            loss.backward()
            if reads_loss:
                loss.item()
            if index % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()


def ratio(loader, accumulate=1, **options):
    model, trainer = (
        mlp(dtype=DTYPE).to("sim"),
        make(train=loader, accumulate=accumulate, **options),
    )
    return from_first_step(trainer) / virtual_time(lambda: by_hand(model, loader, accumulate))


@pytest.mark.parametrize("grad_clip", [None, 0.1])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("ema", [False, True])
def test_run_takes_as_long_as_a_loop_that_never_waits(grad_clip, accumulate, ema):
    loader = DataLoader(Slow(25 * accumulate), 4, shuffle=True)
    assert ratio(loader, accumulate, grad_clip=grad_clip, ema=ema) <= 1.05


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "RMSprop"},
        {"optimizer": {"class": "SGD", "lr": 0.1, "momentum": 0.9}},
        {"callbacks": [hook(before_update=lambda trainer: None)]},
        {"spike_guard": True, "on_oom": "split"},
    ],
    ids=["unfused", "sgd", "before_update", "guards"],
)
def test_so_it_does_with_other_updates_and_on_a_stream(options):
    assert ratio(Stream(DataLoader(Slow(25), 4)), read_ahead=True, **options) <= 1.05


def test_control_loops_that_wait_before_they_load_take_twice_as_long():
    loader, model = DataLoader(Slow(25), 4), mlp(dtype=DTYPE).to("sim")
    never, always = (virtual_time(lambda r=r: by_hand(model, loader, 1, r)) for r in (False, True))
    assert always / never > 1.7 and ratio(loader, read_ahead=False) > 1.7


@full_simulation_only
def test_gan_loads_beside_both_phases_and_places_each_batch_once():
    def run(seconds):
        generator = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)).double()
        config = QUIET | {"device": "sim", "latent_dim": 3, "max_epochs": 1, "ema": True}
        config["pictures"] = {"train_every": "never"}
        loader = DataLoader(Slow(40, seconds), 4)
        return from_first_step(treadle.GANTrainer(generator, mlp(), loader, None, config))

    computing = run(0)
    assert run(computing / 40) <= 1.05 * computing
    assert machine.uploads == 2 * 40


@full_simulation_only
def test_large_transfers_run_beside_the_computation(monkeypatch):
    monkeypatch.setattr("treadle.data.transfer.SMALL_BYTES", 0)
    trainer = make(train=DataLoader(Slow(30, 0), 4))
    machine.reset(product=1.0, upload=2.0)
    trainer.fit()
    assert machine.finish() <= 1.05 * 60 * COMPUTING


class Logging(Regression):
    def train_step(self, batch):
        self.log("size", batch[0].abs().mean())
        return {"loss": (loss := super().train_step(batch)), "twice": 2 * loss}


def in_each_step(counter, cls=Logging, model=None, **options):
    """How much a counter of the machine grows, in each of steps 3 to 9."""
    counts = []
    note = hook(on_step_end=lambda trainer: counts.append(getattr(machine, counter)))
    model = mlp(dtype=DTYPE, noisy=True) if model is None else model
    train = DataLoader(Slow(40), 4)
    make(cls, model, train, callbacks=[note], max_steps=10, **options).fit()
    return {b - a for a, b in itertools.pairwise(counts[2:])}


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2, "grad_clip": 1, "ema": True, "spike_guard": True},
        {"micro_batch": 2, "optimizer": "RMSprop"},
        {"precision": "fp16", "schedules": {"lr": {}}},
    ],
)
def test_one_wait_for_each_update(options):
    assert in_each_step("waits", **options) == {1}


class Counted(Regression):
    def train_step(self, batch):
        output, kept = self.model(batch[0]), batch[1][:, 0] > 0
        self.log("kept", treadle.Mean(output.mean(), kept.sum()))
        if self.config.extra["by_hand"]:
            total = (output[:, 0] * kept).square().sum()
            return treadle.Mean(total / kept.sum().clamp(min=1), kept.sum())
        labels = torch.where(kept, 1, -100)
        return 0.5 * F.cross_entropy(torch.cat([output, -output], 1), labels)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("by_hand", [False, True])
def test_counts_stay_on_the_device(by_hand, accumulate):
    options = {"accumulate": accumulate, "extra": {"by_hand": by_hand}}
    assert in_each_step("waits", Counted, **options) == {1}
    trainers = [make(Counted, device=name, **options) for name in ("sim", "cpu")]
    found = [trainer.fit().metrics for trainer in trainers]
    assert distance(*(on_cpu(trainer.model) for trainer in trainers)) < TOLERANCE
    for name in ("train/loss", "train/kept", "train/tokens"):
        assert found[0][name] == pytest.approx(found[1][name], abs=TOLERANCE)


def test_control_a_step_that_reads_its_loss_waits_twice():
    class Reading(Regression):
        def train_step(self, batch):
            return {"loss": (loss := super().train_step(batch)), "read": loss.item()}

    assert in_each_step("waits", Reading) == {2}


@full_simulation_only
def test_checkpoint_takes_as_few_waits_for_many_tensors_as_for_few():
    deep = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)), mlp()).double()
    few, many = (in_each_step("waits", model=m, save_every="1 step") for m in (mlp(), deep))
    assert few == many and max(many) <= 3


@pytest.mark.parametrize("method", ["validate", "predict"])
def test_evaluation_loads_while_the_device_works(method):
    evaluate = getattr(make(Logging), method)
    assert virtual_time(lambda: evaluate(DataLoader(Slow(40, 2.0), 4))) <= 1.05 * 40 * 2.0
    assert machine.waits <= (3 if method == "validate" else 42)


@full_simulation_only
def test_objects_that_move_themselves_do_not_wait():
    class Encoding(dict):
        def to(self, device, *, non_blocking=False):
            return Encoding({k: v.to(device, non_blocking=non_blocking) for k, v in self.items()})

    class Keyed(Regression):
        def train_step(self, batch):
            return super().train_step([batch["x"], batch["y"]])

        def on_step_end(self):
            waits.append(machine.waits)

    waits = []
    make(Keyed, train=[Encoding(x=x, y=y) for x, y in DataLoader(points(), 4)], max_steps=5).fit()
    assert waits[4] - waits[1] == 3


class Masked(nn.Module):
    def __init__(self, write=None):
        super().__init__()
        self.layers, self.write = mlp(dtype=DTYPE), write
        self.register_buffer("mask", torch.ones(2**19, dtype=DTYPE))

    def forward(self, x):
        if self.write:
            self.write(self.mask, x)
        return self.layers(x)


def test_large_constant_buffer_is_not_copied_at_each_update():
    assert max(in_each_step("copied_bytes", model=Masked())) < 2**19
    assert min(in_each_step("copied_bytes", model=Masked(lambda m, x: m.data.add_(1)))) > 2**19


@pytest.mark.parametrize("through_data", [False, True])
def test_large_buffer_that_changes_only_in_a_bad_step_is_put_back(through_data):
    class LateFault(Regression):
        def train_step(self, batch):
            if self.state.step != 6:
                return super().train_step(batch)
            (self.model.mask.data if through_data else self.model.mask).mul_(math.nan)
            return super().train_step(batch) * math.nan

    assert (trainer := make(LateFault, Masked())).fit().skipped_steps == 1
    assert (trainer.model.mask == 1).all()


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}, {"accumulate": 2}])
def test_change_to_the_dataset_at_an_epochs_start_takes_effect_at_once(options):
    class Stamped(Slow):
        def __getitem__(self, index):
            return self.points[index][0], torch.full((1,), self.epoch, dtype=DTYPE)

    class Checking(Regression):
        def on_epoch_start(self):
            self.train_loader.dataset.epoch = self.state.epoch

        def train_step(self, batch):
            seen.append(batch[1][0].item() == self.state.epoch)
            return super().train_step(batch)

    seen = []
    make(Checking, train=DataLoader(Stamped(5), 4), max_epochs=4, **options).fit()
    assert len(seen) >= 12 and all(seen)


def test_reading_ahead_loses_no_batch_when_a_hook_resizes_the_window_or_a_fit_ends():
    def run(device, limits):
        batches = iter(list(DataLoader(points(120, dtype=DTYPE), 4)))
        grow = hook(on_step_end=lambda t: setattr(t.config, "accumulate", 1 + t.state.step % 3))
        trainer = make(train=batches, device=device, callbacks=[grow], max_steps=1)
        for trainer.config.max_steps in limits:
            trainer.fit()
        return on_cpu(trainer.model)

    assert distance(run("sim", [2, 3, 10]), run("cpu", [10])) < 1e-6
