"""A resume or a trial fills an object only if the run had kept it, since others may hold it too."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.support import Regression, distance, hook, loader, make, mlp, newest, stop_at

PLACES = {"attribute": vars, "extra": lambda trainer: trainer.state.extra}
#: How a stage holds its factor, and how that is read.
STAGES = {
    "dict": (lambda x: {"factor": x}, lambda stage: stage["factor"]),
    "nested": (lambda x: ({"factors": [x]},), lambda stage: stage[0]["factors"][0]),
    "tensor": (torch.tensor, float),
    "array": (np.array, float),
}


def gap_after_a_resume(build, step=7):
    build(run_dir="run", callbacks=[stop_at(step)]).fit()
    (resumed := build(run_dir="run")).fit()
    (whole := build(run_dir="whole")).fit()
    return distance(resumed.model, whole.model)


@pytest.mark.parametrize("first", ["__init__", "on_fit_start"])
@pytest.mark.parametrize("kind", STAGES)
@pytest.mark.parametrize("place", PLACES)
def test_stage_that_the_run_has_left_keeps_its_values(place, kind, first):
    held, (new, read) = PLACES[place], STAGES[kind]

    def build(**options):
        stages = [new(1.0), new(2.0), new(3.0)]

        class Staged(Regression):
            def on_fit_start(self):
                if first == "on_fit_start":
                    held(self)["stage"] = stages[0]

            def on_epoch_end(self):
                held(self)["stage"] = stages[self.state.epoch % 3]
                assert list(map(read, stages)) == [1, 2, 3]

            def train_step(self, batch):
                return super().train_step(batch) * read(held(self)["stage"])

        trainer = make(Staged, max_epochs=5, optimizer="SGD", **options)
        held(trainer)["stage"] = stages[0]
        return trainer

    assert gap_after_a_resume(build) == 0


@pytest.mark.parametrize("place", PLACES)
def test_default_that_each_epoch_copies_keeps_its_values(place):
    held = PLACES[place]

    def build(**options):
        default = torch.ones(())

        class Decaying(Regression):
            def on_epoch_start(self):
                held(self)["factor"] = default.clone()

            def train_step(self, batch):
                return super().train_step(batch) * held(self)["factor"].mul_(0.9).item()

        trainer = make(Decaying, max_epochs=3, optimizer="SGD", **options)
        held(trainer)["factor"] = default
        return trainer

    assert gap_after_a_resume(build) == 0


def test_new_container_keeps_its_second_name_and_its_factory():
    class Counting(Regression):
        def on_epoch_end(self):
            self.counts = self.state.extra["counts"] = self.also = {"steps": [0]}
            self.by_name = {"seen": defaultdict(int)}

        def train_step(self, batch):
            self.counts["steps"][0] += 1
            self.by_name["seen"][self.state.step] += 1
            factor = self.also["steps"][0] + self.state.extra["counts"]["steps"][0]
            return super().train_step(batch) * (factor + len(self.by_name["seen"]))

    def build(**options):
        (trainer := make(Counting, optimizer="SGD", **options)).on_epoch_end()
        return trainer

    assert gap_after_a_resume(build) == 0


def test_second_fit_keeps_the_container_that_the_first_has_made():
    note = hook(on_step_end=lambda t: vars(t).setdefault("steps", []).append(t.state.step))
    (trainer := make(run_dir="run", max_steps=2, callbacks=[note])).fit()
    steps, trainer.config.max_steps = trainer.steps, 4
    trainer.fit()
    assert steps == [1, 2, 3, 4]


class Remembering(Regression):
    diverges = False

    def train_step(self, batch):
        self.state.extra["last"] = self.state.extra["nested"]["last"] = batch[0]
        is_bad = self.diverges and self.state.step >= 3 and self._failures < 2
        self._failures += is_bad
        return super().train_step(batch) * (float("nan") if is_bad else 1)


@pytest.mark.parametrize("call", ["dry_run", "fit"])
def test_going_back_leaves_the_batches_that_extra_has_held(call):
    data, zeros = list(loader()), torch.zeros(4, 4, dtype=torch.float64)
    trainer = make(Remembering, train=data, on_diverge="rewind", max_bad_steps=2)
    trainer.state.extra.update(last=zeros, nested={"last": zeros.clone()})
    trainer._failures, trainer.diverges = 0, call == "fit"
    result = getattr(trainer, call)()
    assert all(torch.equal(a[0], b[0]) for a, b in zip(data, loader(), strict=True))
    assert (
        newest(result.run_dir)["rewinds"] if call == "fit" else trainer.state.extra["last"] is zeros
    )


def test_numpy_values_resume_in_any_state():
    class Replay:
        def __init__(self):
            self.rows, self.generator = np.zeros((5000, 4)), np.random.RandomState(0)

        def state_dict(self):
            return {"rows": self.rows, "generator": self.generator.get_state(), "no": np.ones(0)}

        def load_state_dict(self, state):
            self.rows = state["rows"]
            self.generator.set_state(state["generator"])

    class Replaying(Regression):
        def train_step(self, batch):
            extra, rows = self.state.extra, self.replay.rows
            rows[self.state.step] = self.replay.generator.rand(4)
            self._sums += 1
            extra["mean"] = np.float32(0.9) * extra["mean"] + rows.sum(dtype=np.float32)
            return super().train_step(batch) * float(extra["mean"] + extra["sums"][0])

    def build(**options):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 1e-4)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, np.array([4, 9]))
        given = {"optimizer": optimizer, "scheduler": scheduler}
        trainer = make(Replaying, model, given=given, max_steps=12, **options)
        trainer.replay, trainer._sums = Replay(), np.zeros(2)
        trainer.state.extra.update(mean=np.float32(0), sums=trainer._sums)
        return trainer

    assert gap_after_a_resume(build) == 0
    assert newest("run")["extra"]["mean"][0] == "__numpy__"
