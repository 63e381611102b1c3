"""A resume or a trial fills an object only if the run had kept it, since others may hold it too."""

import weakref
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


@pytest.mark.parametrize("when", ["on_step_end", "on_valid_end", "on_epoch_end"])
@pytest.mark.parametrize(
    ("place", "kind"),
    [
        ("attribute", "dict"),
        ("attribute", "nested"),
        *(("extra", k) for k in STAGES if k != "nested"),
    ],
)
def test_object_that_all_its_holders_have_left_is_filled_for_them(place, kind, when):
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


@pytest.mark.parametrize("kind", STAGES)
@pytest.mark.parametrize("place", PLACES)
def test_constant_within_a_container_keeps_its_values(place, kind):
    held, (new, read) = PLACES[place], STAGES[kind]

    def build(**options):
        stages = [new(1.0), new(2.0), new(3.0)]

        class Staged(Regression):
            def on_fit_start(self):
                held(self)["plan"] = {"stages": [stages[0]]}

            def on_epoch_start(self):
                held(self)["plan"]["stages"][0] = stages[self.state.epoch % 3]

            def train_step(self, batch):
                held(self)["plan"]["step"] = self.state.step
                assert list(map(read, stages)) == [1, 2, 3]
                return super().train_step(batch) * read(held(self)["plan"]["stages"][0])

        return make(Staged, max_epochs=5, optimizer="SGD", **options)

    assert gap_after_a_resume(build) == 0


def test_current_entry_of_a_list_is_that_entry_again():
    class Recording(Regression):
        def on_epoch_end(self):
            self.by_epoch.append([])
            self.current = self.by_epoch[-1]

        def train_step(self, batch):
            self.current.append(self.state.step)
            return super().train_step(batch) / sum(map(len, self.by_epoch))

    def build(**options):
        (trainer := make(Recording, max_epochs=3, optimizer="SGD", **options)).by_epoch = []
        trainer.on_epoch_end()
        return trainer

    assert gap_after_a_resume(build) == 0


def test_names_that_have_gone_separate_ways_stay_apart():
    class Parting(Regression):
        def on_epoch_end(self):
            self.first, self.second = [2.0], [3.0]

        def train_step(self, batch):
            return super().train_step(batch) * self.first[0] / self.second[0]

    def build(**options):
        trainer = make(Parting, optimizer="SGD", **options)
        trainer.first = trainer.second = [1.0]
        return trainer

    assert gap_after_a_resume(build) == 0


@pytest.mark.parametrize("place", PLACES)
def test_buffer_that_a_step_drops_is_freed_at_once(place):
    held, freed = PLACES[place], []

    class Buffering(Regression):
        def on_epoch_start(self):
            self.started = self.state.epoch

        def train_step(self, batch):
            held(self)["buffer"].append(torch.ones(2))
            if self.state.step % 5 == 3:
                first = weakref.ref(held(self)["buffer"][0])
                held(self)["buffer"] = []
                freed.append(first() is None)
            return super().train_step(batch)

    held(trainer := make(Buffering, valid=loader(), max_epochs=3))["buffer"] = []
    trainer.fit()
    assert freed == [True] * 3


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
