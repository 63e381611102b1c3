import itertools
import math
import multiprocessing
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.data import DataLoader

from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    checkpoints,
    distance,
    final_state,
    hook,
    loader,
    make,
    mlp,
    points,
    rows,
    stop_at,
    succeed,
)
from treadle import CheckpointError, ConfigError, Phase, Trainer
from treadle.engine import hooks


def by_hand(lr, epochs=2, clip=None):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for _ in range(epochs):
        for x, y in loader(22):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model


@pytest.mark.parametrize("clip", [None, 0.1])
def test_run_equals_a_hand_written_loop(clip):
    trainer = make(train=loader(22), optimizer={"lr": 0.01}, grad_clip=clip)
    trainer.fit()
    assert distance(trainer.model, by_hand(0.01, clip=clip)) < 1e-12
    assert distance(trainer.model, by_hand(0.01, clip=None if clip else 0.1)) > 1e-4


@pytest.mark.parametrize(
    ("limit", "steps"),
    [({"max_epochs": 2}, 10), ({"max_steps": 7}, 7), ({"max_samples": 25}, 7)],
)
def test_each_limit_ends_the_run_and_is_known_beforehand(limit, steps):
    trainer = make(**limit)
    result = trainer.fit()
    assert (result.steps, result.stop_reason) == (steps, *limit)
    assert trainer.total_steps == steps


def test_time_limit_and_time_intervals():
    slow = hook(on_step_end=lambda trainer: time.sleep(0.02))
    result = make(callbacks=[slow], max_time="0.3 s", log_every="0.1 s").fit()
    assert result.stop_reason == "max_time"
    assert 1 <= len(result.history) <= min(4, result.steps)


def test_hooks_run_in_order_and_before_callbacks():
    calls = []

    def recorder(label):
        return lambda trainer, *rest: calls.append(label)

    cls = type("Hooked", (Regression,), {name: recorder(name) for name in hooks.NAMES})
    callback = hook(**{name: recorder(f"callback {name}") for name in hooks.NAMES})
    make(cls, train=loader(8), valid=loader(), callbacks=[callback], max_epochs=1).fit()
    step = ["on_step_start", "before_update", "on_step_end"]
    expected = ["on_fit_start", "on_epoch_start", *step, *step, "on_valid_start", "on_valid_end"]
    expected += ["on_epoch_end", "on_checkpoint", "on_fit_end"]
    assert calls == [label for name in expected for label in (name, f"callback {name}")]


def test_run_logs_validates_and_saves_once_at_its_end():
    ends = []
    counter = hook(on_valid_end=lambda trainer, metrics: ends.append(trainer.state.step))
    result = make(valid=loader(), callbacks=[counter], max_steps=7, log_every="8 samples").fit()
    assert ends == [5, 7]
    assert [row["step"] for row in rows(result.run_dir)] == [2, 4, 5, 6, 7]
    assert result.last_checkpoint.name == "step-00000007.pt"
    assert [row["step"] for row in result.history] == [2, 4, 5, 6, 7]
    ends.clear()
    make(valid=loader(), callbacks=[counter], max_steps=10).fit()
    assert ends == [5, 10]


def test_stop_ends_the_run_after_that_step():
    result = make(callbacks=[stop_at(3)]).fit()
    assert (result.steps, result.stop_reason) == (3, "requested")


def test_stop_before_the_update_ends_the_run_after_it():
    stop = hook(before_update=lambda trainer: trainer.state.step == 2 and trainer.stop())
    assert make(callbacks=[stop]).fit().steps == 3


@pytest.mark.parametrize("count", [0, 1])
def test_batch_may_hold_a_tiny_strided_column(count):
    labels = torch.zeros(count, 3, dtype=torch.long)[:, -1]
    cls = type("First", (Regression,), {"train_step": lambda s, b: s.model(b[0]).sum()})
    trainer = make(cls, train=[(torch.ones(1, 4).double(), labels)])
    trainer.batch_weight = lambda batch: 1
    assert trainer.fit().steps == 2


class Blind(Trainer):
    def train_step(self, batch):
        return self.model(torch.ones(1, 4).double()).mean()


class Reusing:
    def __iter__(self):
        x, y = torch.zeros(4, 4).double(), torch.zeros(4, 1).double()
        return ((x.copy_(new_x), y.copy_(new_y)) for new_x, new_y in loader())


class Unsized:
    def __iter__(self):
        return iter(list(loader()))


@pytest.mark.parametrize("claimed", [None, 2, 50])
def test_loader_with_no_length_or_a_wrong_one(claimed):
    kind = type("Wrong", (Unsized,), {"__len__": lambda self: claimed} if claimed else {})
    scheduler = {"class": "OneCycleLR", "max_lr": 0.1} if claimed else None
    assert make(train=kind(), scheduler=scheduler).fit().steps == 10


def test_steps_per_epoch_continues_an_endless_loader():
    seen = []

    class Watching(Regression):
        def train_step(self, batch):
            seen.append(int(batch[1][0]))
            return super().train_step(batch)

    endless = (
        (torch.ones(2, 4).double(), torch.full((2, 1), n).double()) for n in itertools.count()
    )
    trainer = make(Watching, train=endless, steps_per_epoch=3, max_epochs=2)
    assert trainer.fit().steps == 6
    assert seen == list(range(6))
    trainer.config.max_epochs = 3
    trainer.fit()
    assert seen == list(range(9))


def test_validation_is_weighted_and_named():
    trainer = make()
    x, y = points(10).tensors
    expected = F.mse_loss(trainer.model(x), y).item()
    metrics = trainer.validate({"a": loader(10, 3), 16: loader(10, 7)})
    assert metrics == pytest.approx({"a/loss": expected, "16/loss": expected}, abs=1e-12)


@pytest.mark.parametrize("fails", [False, True])
def test_validation_restores_each_submodules_mode(fails):
    class Checking(Regression):
        def valid_step(self, batch):
            assert not any(m.training for m in self.model.modules())
            assert not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            return 1 / (not fails)

    model = mlp(noisy=True)
    model[1].eval()
    modes = [m.training for m in model.modules()]
    trainer = make(Checking, model, valid=loader())
    if fails:
        with pytest.raises(ZeroDivisionError):
            trainer.fit()
    else:
        trainer.fit()
    assert [m.training for m in model.modules()] == modes


def test_model_in_eval_mode_is_put_into_training():
    trainer = make(model=mlp().eval())
    trainer.fit()
    assert trainer.model.training


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_predict_gives_dataset_order_even_when_shuffled(micro_batch):
    trainer = make(micro_batch=micro_batch)
    expected = trainer.model(points(11).tensors[0])
    torch.testing.assert_close(trainer.predict(loader(11, 3, shuffle=True)), expected.detach())


def scripted(values, **config):
    class Scripted(Regression):
        def valid_step(self, batch):
            return values[self.state.step - 1]

    config = {"max_steps": len(values), "validate_every": "1 step"} | config
    return make(Scripted, valid=loader(4), **config)


def test_patience_counts_against_the_best_value():
    result = scripted([5, 3, 9, 8, 7, 1], patience=3).fit()
    assert (result.steps, result.stop_reason, result.best_metric) == (5, "patience", 3)


def test_small_gains_add_up_to_min_delta():
    assert scripted([5, 4.7, 4.4, 4.3, 4.2, 0], patience=2, min_delta=0.5).fit().steps == 5


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_is_never_best_and_never_resets_patience(mode):
    result = scripted([math.nan, 2, math.nan, math.nan, 2], patience=2, mode=mode).fit()
    assert (result.steps, result.best_metric) == (4, 2)
    assert result.best_checkpoint.name == "step-00000002.pt"


@pytest.mark.parametrize(
    ("top_k", "keep_last", "kept"),
    [
        (2, 1, [2, 4, 6]),
        (1, 3, [2, 4, 5, 6]),
        (0, 1, [6]),
        (1, 0, [2]),
        (0, 0, []),
        (0, "all", [1, 2, 3, 4, 5, 6]),
    ],
)
def test_best_and_newest_are_kept_apart(top_k, keep_last, kept):
    options = {"top_k": top_k, "keep_last": keep_last, "save_every": "1 step"}
    assert checkpoints(scripted([5, 1, 4, 2, 6, 7], **options).fit().run_dir) == kept


def test_only_our_own_files_are_deleted():
    def plant(trainer):
        for name in ("notes.txt", "step-00000000.pt"):
            Path("run/checkpoints", name).write_text("mine")

    make(callbacks=[hook(on_fit_start=plant)], run_dir="run", save_every="1 step").fit()
    assert checkpoints("run") == [0, 10]
    assert Path("run/checkpoints/notes.txt").exists()


def test_phases_take_turns_and_only_their_own_gradients():
    turns = []

    class Two(Regression):
        def phases(self):
            first, last = (torch.optim.SGD(self.model[i].parameters(), 0.1) for i in (0, 2))
            return [Phase("first", first), Phase("last", last, every=2)]

        def before_update(self):
            has = [self.model[i].weight.grad is not None for i in (0, 2)]
            turns.append((self.state.step, self.state.phase, has))

    trainer = make(Two, max_steps=3)
    metrics = trainer.fit().metrics
    first, last = ("first", [True, False]), ("last", [False, True])
    assert turns == [(0, *first), (0, *last), (1, *first), (2, *first), (2, *last)]
    assert {"train/first/loss", "train/last/lr"} <= set(metrics)
    assert all(p.requires_grad for p in trainer.model.parameters())


def test_run_folders_are_versioned_and_describe_the_run():
    first, second = make(seed=5).fit().run_dir, make().fit().run_dir
    assert (first.name, second.name) == ("version_0", "version_1")
    assert yaml.safe_load((first / "config.yaml").read_text())["seed"] == 5
    environment = yaml.safe_load((first / "environment.yaml").read_text())
    assert environment["torch"] == torch.__version__ and environment["command"]


def test_environment_has_the_git_commit_and_dirtiness():
    import subprocess

    Path("train.py").write_text("from tests.support import make\nmake(run_dir='run').fit()\n")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "start"]):
        subprocess.run(["git", *command], check=True)
    Path("train.py").write_text(Path("train.py").read_text() + "\n")
    succeed("train.py")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    found = yaml.safe_load(Path("run/environment.yaml").read_text())["git"]
    assert found == {"commit": commit, "dirty": True}


def test_a_users_own_config_in_the_run_folder_is_not_overwritten():
    Path("config.yaml").write_text("max_steps: 1  # mine\nrun_dir: .\n")
    Regression(mlp(), loader(), config="config.yaml").fit()
    assert "# mine" in Path("config.yaml").read_text()


def test_torch_manual_seed_governs_the_seed_and_streams_are_left_alone():
    def run(seed):
        model = mlp(noisy=True)
        torch.manual_seed(seed)
        trainer = make(model=model, train=loader(shuffle=True))
        before = torch.get_rng_state()
        trainer.fit()
        assert torch.equal(before, torch.get_rng_state())
        return model

    assert distance(run(1), run(1)) == 0 < distance(run(1), run(2))


def returning(value):
    return type("Odd", (Trainer,), {"train_step": lambda self, batch: value(self.model(batch[0]))})


class TakesIndex(Trainer):
    def train_step(self, batch, batch_idx): ...


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(paitence=3), "Did you mean 'patience'"),
        (lambda: make(TakesIndex), r"self\.state\.step"),
        (lambda: make(device="cuda:99"), "not available"),
        (lambda: make(model=nn.DataParallel(mlp())), "already wrapped"),
        (lambda: make(train=iter(loader())), "one-shot"),
        (lambda: make(optimizer="adamx"), "Did you mean 'Adamax'"),
        (lambda: make(optimizer={"weight_dekay": 1}), r"optimizer\.weight_dekay.*'weight_decay'"),
        (lambda: make(callbacks=[object()]), "no callback"),
        (lambda: make(callbacks=[hook(on_epoch_end=lambda: 0)]), r"on_epoch_end\(self, trainer\)"),
        (lambda: make(type("T", (Trainer,), {"on_valid_end": lambda self: 0})), "self, metrics"),
        (lambda: make(mean_over_sets=True), "list of names"),
        (lambda: make(valid={"train": loader()}), "other than 'train'"),
    ],
)
def test_bad_input_is_refused_at_construction(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(train=[]), "empty"),
        (lambda: make(train=loader(3, drop_last=True)), "drop_last"),
        (lambda: make(valid=[]), "'valid' is empty"),
        (lambda: make(valid=iter(loader())), "one-shot"),
        (lambda: make(train=points()), "is a dataset"),
        (lambda: make(train=iter(loader()), max_steps=9), "one-shot"),
        (lambda: make(train=Reusing(), accumulate=2), "overwrites a batch"),
        (lambda: make(Blind, train=[object()] * 2, accumulate=2), "batch_weight"),
        (lambda: make(Trainer), "must define train_step"),
        (lambda: make(returning(lambda out: out)), r"scalar.*\(4, 1\)"),
        (lambda: make(returning(lambda out: out.mean().detach())), "no graph"),
        (lambda: make(returning(lambda out: out.mean().item())), r"\.item\(\)"),
        (lambda: make(returning(lambda out: {"mse": out.mean()})), "without 'loss'.*mse"),
        (lambda: make(patience=2), "needs validation"),
        (lambda: make(valid=loader(), monitor="valid/acc"), "'valid/acc' was not.*valid/loss"),
        (lambda: make(valid=loader(), validation={"vald": {}}), "Did you mean 'valid'"),
        (lambda: make(model=nn.LazyLinear(1)), "lazy"),
    ],
)
def test_bad_input_is_refused_by_fit(build, message):
    trainer = build()
    with pytest.raises(ConfigError, match=message):
        trainer.fit()


def test_wrong_monitor_loses_no_steps():
    with pytest.raises(ConfigError):
        make(valid=loader(), monitor="valid/acc", run_dir="run", seed=0).fit()
    assert checkpoints("run") == [5]
    make(valid=loader(), run_dir="run", seed=0).fit()
    make(valid=loader(), run_dir="whole", seed=0).fit()
    assert_identical(final_state("run"), final_state("whole"))


def test_unwritable_folder_is_named():
    Path("file").touch()
    with pytest.raises(CheckpointError, match=r"file/run.*writable"):
        make(run_dir="file/run").fit()


def test_user_exception_arrives_unchanged_with_logs_flushed_and_workers_stopped():
    error = KeyError("mine")

    class Failing(Regression):
        broken = True

        def train_step(self, batch):
            if self.state.step == 3 and self.broken:
                raise error
            return super().train_step(batch)

    train = DataLoader(Augmented(), 4, num_workers=2, persistent_workers=True)
    trainer = make(Failing, train=train, log_every="1 step", save_every="2 steps")
    with pytest.raises(KeyError) as caught:
        trainer.fit()
    assert caught.value is error and error.args == ("mine",)
    assert len(traceback.extract_tb(error.__traceback__)) <= 1 + 7  # This test's, then from fit on.
    assert not multiprocessing.active_children()
    assert len(rows("runs/version_0")) == 3
    trainer.broken = False
    assert trainer.fit().run_dir.name == "version_0"
    assert [row["step"] for row in rows("runs/version_0")] == list(range(1, 11))


def test_fit_works_off_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(make().fit()))
    thread.start()
    thread.join()
    assert results[0].steps == 10


def test_loader_may_be_replaced_at_an_epochs_start():
    def grow(trainer):
        trainer.train_loader = loader(20, 10 if trainer.state.epoch else 4)

    assert make(callbacks=[hook(on_epoch_start=grow)]).fit().steps == 5 + 2


def test_lone_parameter_is_saved_and_restored():
    class Tempered(Regression):
        def train_step(self, batch):
            return super().train_step(batch) * self.scale

        def build_optimizer(self):
            return torch.optim.SGD([*self.model.parameters(), self.scale], 0.01)

    trainers = [make(Tempered, run_dir="run") for _ in range(2)]
    for trainer in trainers:
        trainer.scale = nn.Parameter(torch.ones(()))
        trainer.fit()
    assert trainers[0].scale == trainers[1].scale != 1


def test_calling_backward_gets_the_right_advice():
    def train_step(self, batch):
        (loss := Regression.train_step(self, batch)).backward()
        return loss

    with pytest.raises(RuntimeError, match="without calling backward"):
        make(type("Eager", (Trainer,), {"train_step": train_step})).fit()


def test_predict_passes_a_dict_batchs_inputs_alone():
    assert make().predict([{"input": x, "y": y} for x, y in loader()]).shape == (20, 1)
