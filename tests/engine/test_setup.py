"""What the user sets up takes effect, or is refused before any work."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchmetrics
from torch import nn, optim
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from tests.support import Regression, distance, hook, loader, make, mlp, points, weights
from treadle import ConfigError, SupervisedTrainer, TreadleError, load_weights
from treadle.testing import check_trainer


def subclass(**methods):
    return type("Mine", (Regression,), methods)


def refused(trainer, words):
    before = weights(trainer.model)
    with pytest.raises(ConfigError, match=words):
        trainer.fit()
    assert distance(trainer.model, before) == 0


def rising(key, **options):
    scored = subclass(valid_step=lambda self, batch: {key: self.state.step})
    return make(scored, valid=loader(), **{"monitor": f"valid/{key}"} | options)


@pytest.mark.parametrize(
    ("key", "best"),
    [
        *((key, 10) for key in ("accuracy", "top1", "mIoU", "f1_macro", "mAP/50", "reward")),
        *((key, 5) for key in ("dice_loss", "top1_error", "RMSE", "cross_entropy", "loss/ssim")),
    ],
)
def test_well_known_name_implies_its_mode(key, best):
    assert rising(key).fit().best_metric == best
    assert (
        rising(key, monitor=None, validation={"valid": {"monitor": key}}).fit().best_metric == best
    )
    assert rising(key, mode="min" if best == 10 else "max").fit().best_metric == 15 - best


@pytest.mark.parametrize("key", ["reward_mse", "depth_map_rmse", "hr_mae", "error_f1"])
def test_name_that_fits_both_directions_needs_a_mode_which_a_resume_keeps(key):
    refused(rising(key), "Set mode to max or min")
    rising(key, mode="min", run_dir="run").fit()
    assert rising(key, max_epochs=3, run_dir="run").fit().best_metric == 5


def test_other_name_needs_a_mode_unless_its_object_or_its_role_tells():
    refused(rising("quality"), "Set mode to max or min")
    given = {"loss": {"dice": nn.MSELoss(), "l1": nn.L1Loss()}}
    given["metrics"] = {"fit": torchmetrics.ExplainedVariance()}
    for key, choose in (("dice", min), ("fit", max)):
        result = make(SupervisedTrainer, valid=loader(), given=given, monitor=f"valid/{key}").fit()
        assert result.best_metric == choose(row[f"valid/{key}"] for row in result.history)


def test_optuna_must_agree_with_the_mode():
    import optuna

    from treadle.callbacks import OptunaPruning

    def trial(direction):
        return rising(
            "acc", callbacks=[OptunaPruning(optuna.create_study(direction=direction).ask())]
        )

    refused(trial("minimize"), 'direction="maximize"')
    assert trial("maximize").fit().steps == 10


class Endless:
    def __iter__(self):
        while True:
            yield from loader()


def test_patience_on_a_stream_without_epochs_needs_an_interval():
    options = {"train": Endless(), "patience": 2, "max_steps": 99, "mode": "min"}
    refused(rising("score", **options), "validate_every in steps")
    assert rising("score", validate_every="3 steps", **options).fit().steps == 9


@pytest.mark.parametrize(
    "name", ["configure_optimizers", "validation_step", "test_step", "on_save_checkpoint"]
)
def test_method_with_another_librarys_name_is_refused(name):
    refused(make(subclass(**{name: lambda self, *_: None})), f"Mine.{name} would never be called")


def test_such_a_method_may_be_called_or_aliased_by_the_trainer():
    def validation_step(self, batch):
        return 3.0

    for own in (validation_step, lambda self, batch: self.validation_step(batch)):
        ported = subclass(validation_step=validation_step, valid_step=own)
        assert make(ported, valid=loader()).fit().best_metric == 3


def test_step_that_never_gives_a_loss_is_refused():
    def forgetful(self, batch):
        Regression.train_step(self, batch)

    refused(make(subclass(train_step=forgetful)), "none of the")
    late = subclass(train_step=lambda t, b: Regression.train_step(t, b) if t.state.epoch else None)
    assert make(late).fit().skipped_steps == 5


def sgd(trainer, rate=0.1):
    return optim.SGD(trainer.model.parameters(), rate)


def test_written_option_must_be_read_or_agreed_with():
    own = subclass(build_optimizer=sgd, build_scheduler=lambda self, optimizer: None)
    refused(make(own, optimizer={"weight_decay": 0.5}), "'optimizer.weight_decay' is set")
    refused(make(own, scheduler="CosineAnnealingLR"), "'scheduler.class' is set")
    assert make(own, optimizer={"class": "SGD", "lr": 0.1}).fit().steps == 10
    reading = subclass(build_optimizer=lambda t: sgd(t, 2 * t.config.optimizer["lr"]))
    assert make(reading, optimizer={"lr": 0.1}).fit().metrics["train/lr"] == 0.2


def test_optimiser_or_scheduler_that_nothing_steps_is_refused():
    trainer = make(subclass(build_optimizer=sgd))
    trainer.optimizer = sgd(trainer)
    refused(trainer, "an optimiser was passed")
    trainer = make()
    trainer.opt = sgd(trainer)
    refused(trainer, "nothing steps self.opt")
    trainer.optimizer, trainer.decay = trainer.opt, StepLR(trainer.opt, 1)
    refused(trainer, "nothing steps self.decay")
    trainer.callbacks.append(hook(on_epoch_end=lambda t: t.decay.step()))
    assert trainer.fit().metrics["train/lr"] == pytest.approx(0.01)


def headed(name, training=True):
    trainer = make(
        subclass(train_step=lambda t, b: getattr(t, name)(t.model(b[0])).square().mean())
    )
    setattr(trainer, name, nn.Linear(1, 1, dtype=torch.float64).train(training))
    return trainer


def test_module_that_gets_gradients_needs_an_optimiser_unless_it_only_judges():
    refused(headed("head"), r"self\.head\.\w+ gets a gradient")
    assert headed("_judge").fit().steps == headed("judge", training=False).fit().steps == 10


@pytest.mark.parametrize("before_the_trainer", [True, False])
def test_layer_that_was_replaced_after_the_optimiser_was_made_is_refused(before_the_trainer):
    optimizer, head = optim.SGD((model := mlp()).parameters(), 0.1), mlp(1)[2]
    model[2] = head if before_the_trainer else model[2]
    trainer = make(model=model, given={"optimizer": optimizer})
    model[2] = head
    refused(trainer, r"self\.model\.2\.\w+ gets a gradient")


@pytest.mark.parametrize("name", ["on_epoch_start", "on_step_end"])
def test_thawed_layer_needs_an_optimiser_though_a_probes_backbone_does_not(name):
    def probing(frozen):
        (model := mlp())[0].requires_grad_(not frozen)
        thaw = hook(**{name: lambda t: t.state.epoch and model[0].requires_grad_(True)})
        given = {"optimizer": optim.SGD(model[2].parameters(), 0.1)}
        return make(model=model, callbacks=[thaw], given=given)

    assert probing(frozen=False).fit().steps == 10
    with pytest.raises(ConfigError, match=r"self\.model\.0\.\w+ gets a gradient"):
        probing(frozen=True).fit()


def test_optimisers_own_zero_grad_is_called_before_each_update():
    calls = []

    class Clearing(optim.SGD):
        def zero_grad(self, set_to_none=True):
            calls.append(all(p.grad is None for p in self.param_groups[0]["params"]))

    make(given={"optimizer": lambda params: Clearing(params, 0.1)}, accumulate=2).fit()
    assert calls == [True] * 6


def test_logger_that_fails_to_start_gets_every_row_once_it_does():
    class Late:
        def __init__(self):
            self.starts, self.steps = 0, []

        def start(self, run_dir, config, step):
            self.starts += 1
            assert self.starts > 3

        def log_scalars(self, step, values):
            self.steps.append(step)

    make(loggers=[late := Late()], log_every="1 step").fit()
    assert late.steps == list(range(1, 11))


def test_compiled_model_trains_with_its_own_options_and_plain_keys():
    graphs = []
    compiled = torch.compile(model := mlp(), backend=lambda graph, _: graphs.append(graph) or graph)
    result = make(model=compiled, optimizer={"groups": [{"match": "0.*", "lr": 0.1}]}).fit()
    load_weights(plain := mlp(1), result.run_dir)
    assert graphs and distance(plain, model) == 0 < distance(model, mlp())


def test_sparse_buffer_trains_and_resumes_like_a_dense_one():
    def run(layout):
        for steps in (4, 8):
            (model := mlp()).register_buffer("mix", layout(torch.eye(4).roll(1, 0).double()))
            model.register_forward_hook(lambda model, _, output: model.mix @ output)
            options = {"run_dir": layout.__name__, "max_steps": steps, "ema": True}
            make(model=model, valid=loader(), **options).fit()
        return model[0]

    assert distance(run(torch.Tensor.to_sparse), run(torch.clone)) < 1e-12


def test_only_training_needs_a_limit():
    trainer = Regression(mlp(), loader(), loader())
    assert trainer.validate()["valid/loss"] > 0
    refused(trainer, "no limit")


def test_second_thread_is_refused_while_a_run_goes_on():
    def meddle(trainer):
        with ThreadPoolExecutor(1) as pool, pytest.raises(TreadleError, match="another thread"):
            pool.submit(other.fit).result()

    other = make(run_dir="other")
    make(callbacks=[hook(on_epoch_end=meddle)]).fit()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(other.fit).result().steps == 10


def test_evaluations_in_two_threads_take_turns():
    barrier, trainers = threading.Barrier(2), [make(model=mlp(n)) for n in range(2)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda t: (barrier.wait(), t.validate(loader(400)))[1], trainers))
    assert found == [trainer.validate(loader(400)) for trainer in trainers]


def test_opening_lines_say_what_was_decided(caplog):
    caplog.set_level(logging.INFO)
    scheduler = {"class": "StepLR", "step_size": 1, "frequency": "epoch"}
    rising("acc", scheduler=scheduler, accumulate=2, precision="bf16", progress="lines").fit()
    for words in (
        "49 of 49 parameters",
        "8 samples in a step, as 2 batches of 4",
        "bf16",
        "6 steps, by max_epochs 2",
        "StepLR per epoch, 2 times",
        "the highest valid/acc",
    ):
        assert words in caplog.text


def test_packed_batch_is_collated_again_by_the_check():
    x, y = points(24).tensors
    sets = TensorDataset(x.view(8, 3, 4), y.view(8, 3, 1))
    packed = DataLoader(sets, 4, collate_fn=lambda sets: [*map(torch.cat, zip(*sets, strict=True))])
    by_sets = subclass(batch_weight=lambda self, batch: len(batch[0]) / 3)
    assert check_trainer(lambda: make(by_sets, train=packed)).split_exact


def test_compiled_submodule_and_teacher_train_resume_and_load_into_a_plain_model():
    def run(wrap, folder):
        for steps in (3, 6):
            model = mlp()
            model[0] = wrap(model[0])
            options = {"max_steps": steps, "run_dir": folder, "ema": True, "accumulate": 2}
            trainer = make(Distilling, model, valid=loader(), **options)
            trainer.teacher = wrap(nn.Linear(4, 1).double().requires_grad_(False))
            trainer.fit()
        load_weights(plain := mlp(1), folder, "last")
        return plain

    class Distilling(Regression):
        def train_step(self, batch):
            return 2 * super().train_step((batch[0], self.teacher(batch[0])))

    compiled = run(lambda module: torch.compile(module, backend="eager"), "compiled")
    assert distance(compiled, run(lambda module: module, "plain")) == 0 < distance(compiled, mlp())
