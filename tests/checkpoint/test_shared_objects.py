"""A resume fills containers and arrays where they are. A trial gives each place its own back."""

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


@pytest.mark.parametrize("when", ["on_step_end", "on_valid_end", "on_epoch_end"])
@pytest.mark.parametrize(
    ("place", "kind"),
    [
        ("attribute", "dict"),
        ("attribute", "nested"),
        *(("extra", k) for k in STAGES if k != "nested"),
    ],
)
def test_second_name_follows_an_object_that_the_run_assigns_to_both(place, kind, when):
    held, (new, read) = PLACES[place], STAGES[kind]

    def assign(trainer, *metrics):
        held(trainer)["stage"] = trainer._stage = new(1.0 + trainer.state.step)

    class Staged(Regression):
        def train_step(self, batch):
            return super().train_step(batch) / read(self._stage)

    def build(callbacks=(), **options):
        callbacks = [hook(**{when: assign}), *callbacks]
        assign(trainer := make(Staged, valid=loader(), callbacks=callbacks, **options))
        return trainer

    assert gap_after_a_resume(build) == 0


def test_tensor_that_the_run_resizes_is_resumed():
    class Growing(Regression):
        def train_step(self, batch):
            self.seen.resize_(self.state.step + 2)[-1] = self.state.step
            return super().train_step(batch) / self.seen.sum()

    def build(**options):
        (trainer := make(Growing, optimizer="SGD", **options)).seen = torch.ones(1)
        return trainer

    assert gap_after_a_resume(build) == 0


class Remembering(Regression):
    diverges = False

    def train_step(self, batch):
        self.state.extra["last"] = self.state.extra["nested"]["last"] = batch[0]
        is_bad = self.diverges and self.state.step >= 3 and self._failures < 2
        self._failures += is_bad
        return super().train_step(batch) * (float("nan") if is_bad else 1)


def test_dry_run_leaves_the_batches_that_extra_has_held():
    data, zeros = list(loader()), torch.zeros(4, 4, dtype=torch.float64)
    trainer = make(Remembering, train=data)
    trainer.state.extra.update(last=zeros, nested={"last": zeros.clone()})
    trainer._failures, trainer.diverges = 0, False
    trainer.dry_run()
    assert all(torch.equal(a[0], b[0]) for a, b in zip(data, loader(), strict=True))
    assert trainer.state.extra["last"] is zeros


@pytest.mark.parametrize("how", ["resume", "rewind"])
def test_tensor_that_a_step_has_put_into_extra_goes_on_learning(how):
    class Learning(Remembering):
        def on_step_end(self):
            factor = self.state.extra.setdefault("factor", torch.ones((), requires_grad=True))
            factor.data -= 0.1 * torch.autograd.grad(factor.square(), factor)[0]

    for callbacks in [[stop_at(3)], []] if how == "resume" else [[]]:
        options = {"on_diverge": "rewind", "max_bad_steps": 2, "save_every": "2 steps"}
        trainer = make(Learning, run_dir="run", callbacks=callbacks, **options)
        trainer.state.extra["nested"], trainer._failures, trainer.diverges = {}, 0, how == "rewind"
        trainer.fit()
    assert newest("run")["rewinds"] == [2] * (how == "rewind")
    assert trainer.state.extra["factor"].item() == pytest.approx(0.8**trainer.state.step)


@pytest.mark.parametrize("size", [10, 10**4, 10**6])
def test_numpy_arrays_of_one_size_each_keep_their_values(size):
    values = {n: np.full(size, n) for n in range(4)} | {"empty": np.str_("")}
    (trainer := make(run_dir="run", max_steps=1)).state.extra.update(values)
    trainer.fit()
    (resumed := make(run_dir="run", max_steps=2)).fit()
    np.testing.assert_equal(resumed.state.extra, values)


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
