from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import assert_identical, distance, final_state, make, weights
from treadle import ConfigError, OperatorTrainer, load_weights
from treadle.losses import H1Loss, LpLoss


class Spectral(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.lift = nn.Conv1d(1, 1, 1, dtype=dtype)
        self.modes = nn.Parameter(torch.randn(3, dtype=dtype.to_complex()))

    def forward(self, x):
        hidden = torch.fft.rfft(self.lift(x).to(x.dtype))[..., :3] * self.modes
        return torch.fft.irfft(hidden, x.shape[-1])


def fields(count=13, shape=(8,), batch_size=4, dtype=torch.float64, shuffle=False, **more):
    x = 3 + torch.randn(count, 1, *shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return DataLoader(StackDataset(x=x, y=5 * x.roll(1, -1), **more), batch_size, shuffle)


def operator(model=None, train=None, valid=None, config=None, **given):
    return make(
        OperatorTrainer, model or Spectral(), train or fields(), valid, given=given, **config or {}
    )


def test_every_set_gets_every_metric_and_pairs_work_too():
    sets = {8: fields(), 16: [(batch["x"], batch["y"]) for batch in fields(shape=(16,))]}
    trainer = operator(valid=sets, config={"mean_over_sets": ["l2"]})
    metrics = trainer.fit().metrics
    batch = next(iter(fields(shape=(16,), batch_size=13)))
    assert metrics["16/h1"] == pytest.approx(
        H1Loss(1)(trainer.model(batch["x"]), batch["y"]).item()
    )
    assert metrics["mean/l2"] == pytest.approx((metrics["8/l2"] + metrics["16/l2"]) / 2)


def test_losses_that_sum_give_per_sample_figures_and_accumulate():
    import neuralop

    def run(loss, **config):
        trainer = operator(
            train=fields(batch_size=config.pop("size")), valid=fields(), config=config, loss=loss
        )
        return trainer.fit().metrics["valid/loss"], trainer.model

    theirs, ours = run(neuralop.LpLoss(1), size=3, accumulate=2), run(LpLoss(1), size=6)
    assert theirs[0] == pytest.approx(ours[0], abs=1e-9) and distance(theirs[1], ours[1]) < 1e-9


def test_model_and_loss_get_the_keys_that_they_name():
    class Forced(Spectral):
        def forward(self, x, force, **others):
            assert not others
            return super().forward(x) + force

    def masked(prediction, target, mask):
        return ((prediction - target) * mask).square().mean()

    more = {"force": torch.ones(13, 1, 1), "mask": torch.zeros(13, 1, 1)}
    assert operator(Forced(), fields(**more), loss=masked).fit().metrics["train/loss"] == 0


def normalised(batch_size=4):
    trainer = operator(
        train=fields(batch_size=batch_size),
        valid=fields(),
        config={"normalize": ["x", "y"], "run_dir": None},
    )
    return trainer, trainer.fit()


@pytest.mark.parametrize("split", [{"accumulate": 4}, {"global_batch": 4}])
def test_statistics_are_of_the_first_epochs_steps(split):
    config = split | {"normalize": ["x"], "steps_per_epoch": 2}
    (trainer := operator(train=fields(batch_size=1), config=config)).fit()
    seen = next(iter(fields(batch_size=8)))["x"]
    assert trainer.normalizer.x_mean.item() == pytest.approx(seen.mean().item(), abs=1e-12)


def test_normalize_fits_statistics_and_reports_physical_units():
    trainer, result = normalised()
    x, y = next(iter(fields(batch_size=13))).values()
    expected = trainer.model((x - x.mean()) / x.std(correction=0)) * y.std(correction=0) + y.mean()
    torch.testing.assert_close(trainer.predict(DataLoader(StackDataset(x=x), 5)), expected.detach())
    assert result.metrics["valid/l2"] == pytest.approx(LpLoss(1)(expected, y).item())
    served = OperatorTrainer(
        Spectral(), config={"normalize": ["x", "y"], "init_from": result.last_checkpoint}
    )
    torch.testing.assert_close(served.predict([x]), expected.detach())


@pytest.mark.parametrize("keys", [[], ["x"], ["y", "x"]])
def test_init_from_brings_its_statistics(keys):
    trained, result = normalised()
    config = {"normalize": keys, "init_from": result.last_checkpoint}
    (tuned := operator(train=fields(count=5), config=config)).fit()
    assert len(tuned.normalizer.state_dict()) == 2 * (len(keys) or 2)
    for name, value in tuned.normalizer.state_dict().items():
        assert torch.equal(value, trained.normalizer.get_buffer(name))


def test_unfitted_processor_is_filled_from_a_checkpoint_and_a_missing_one_is_refused():
    from neuralop.data.transforms.data_processors import DefaultDataProcessor
    from neuralop.data.transforms.normalizers import UnitGaussianNormalizer

    def processor(*statistics):
        return DefaultDataProcessor(None, UnitGaussianNormalizer(*statistics))

    trained = operator(processor=processor(torch.full((1, 1, 1), 15.0), torch.full((1, 1, 1), 5.0)))
    config = {"init_from": trained.fit().last_checkpoint}
    load_weights(blank := processor(), config["init_from"], part="processor")
    served = operator(config=config, processor=blank).predict(fields())
    assert torch.equal(served, trained.predict(fields()))
    with pytest.raises(ConfigError, match="trained with a processor"):
        operator(config=config).predict(fields())
    assert not torch.equal(
        served, operator(config=config | {"init_strict": False}).predict(fields())
    )


def test_processor_sees_physical_units_in_training_too():
    class Residual:
        def preprocess(self, batch):
            return batch

        def postprocess(self, output, batch):
            return output + batch["x"], batch

    config = {"normalize": ["x", "y"], "optimizer": {"lr": 0}}
    trainer = operator(valid=fields(), config=config, processor=Residual(), loss=F.mse_loss)
    trainer.config.accumulate = 4
    metrics, variance = trainer.fit().metrics, trainer.normalizer.y_std.item() ** 2
    assert metrics["train/loss"] * variance == pytest.approx(metrics["valid/loss"])


def on_ranks(strategy, batch_size=4):
    config = {
        "normalize": ["x", "y"],
        "grad_clip": 0.1,
        "ema": True,
        "accumulate": 1 if strategy else 2,
    }
    config |= strategy_options(strategy, ["Conv1d"]) if strategy else {}
    trainer = operator(valid=fields(), config=config)
    return trainer.fit().metrics["valid/l2"], whole(trainer.model), weights(trainer.normalizer)


@pytest.mark.slow
def test_complex_model_and_statistics_on_two_ranks(tmp_path):
    found = run_cases(2, {name: (on_ranks, name) for name in STRATEGIES}, tmp_path)
    error, model, statistics = on_ranks(None)
    for _, (their_error, their_model, their_statistics) in found.values():
        assert abs(their_error - error) < 1e-9 and distance(their_model, model) < 1e-9
        assert_identical(their_statistics, statistics)


def test_complex_parameters_with_fp16_scaling_and_clipping():
    def run(precision):
        config = {"precision": precision, "grad_scaler": {"init_scale": 256}, "grad_clip": 0.05}
        config["optimizer"] = {"class": "SGD", "lr": 0.5}
        trainer = operator(Spectral(torch.float32), fields(dtype=torch.float32), config=config)
        assert trainer.fit().skipped_steps == 0
        return trainer.model

    assert (
        distance(run("fp16"), run("fp32")) < 1e-3 < distance(run("fp16"), Spectral(torch.float32))
    )


def test_neuraloperators_own_parts_resume_bit_exactly():
    import neuralop
    from neuralop.data.transforms.data_processors import DefaultDataProcessor
    from neuralop.data.transforms.normalizers import UnitGaussianNormalizer

    def run(run_dir, steps, mean=15.0):
        torch.manual_seed(0)
        model = neuralop.models.FNO(
            n_modes=(4, 4), in_channels=1, out_channels=1, hidden_channels=4
        )
        normalizer = UnitGaussianNormalizer(
            torch.full((1, 1, 1, 1), mean), torch.full((1, 1, 1, 1), 5.0)
        )
        data = fields(shape=(8, 8), dtype=torch.float32, shuffle=True)
        config = {"run_dir": run_dir, "max_steps": steps, "ema": True, "seed": 0, "top_k": 0}
        given = {"loss": neuralop.H1Loss(2), "metrics": {"l2": neuralop.LpLoss(2)}}
        result = operator(
            model, data, data, config, processor=DefaultDataProcessor(None, normalizer), **given
        ).fit()
        assert (
            result.metrics["valid/l2"] < 0.5 < result.metrics["train/loss"]
        )  # Physical, and normalised.
        return final_state(run_dir) | {"monitor": None}

    run("run", 3)
    assert_identical(run("run", 7, mean=0.0), run("whole", 7))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_equals_neuraloperators_trainer_on_the_same_batches():
    import neuralop
    from neuralop.data.transforms.data_processors import DefaultDataProcessor
    from neuralop.data.transforms.normalizers import UnitGaussianNormalizer

    data = fields(count=12, shape=(8, 8))
    y = data.dataset.datasets["y"]

    def parts(eps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1)).double()
        optimizer = neuralop.training.AdamW(model.parameters(), 1e-2, eps=eps, weight_decay=1e-4)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)

    def theirs():
        model, optimizer, scheduler = parts(1e-6)
        model.forward = lambda x, y: nn.Sequential.forward(model, x)
        normalizer = UnitGaussianNormalizer(y.mean(), y.std(correction=0), eps=0)
        processor = DefaultDataProcessor(None, normalizer)
        trainer = neuralop.Trainer(model=model, n_epochs=3, data_processor=processor)
        losses = {"training_loss": neuralop.H1Loss(2), "eval_losses": {"l2": neuralop.LpLoss(2)}}
        return model, trainer.train(data, {"valid": data}, optimizer, scheduler, **losses)

    def ours(frequency):
        model, optimizer, scheduler = parts(1e-6 / 4)  # Their gradient is a sum over 4 samples.
        config = {"max_epochs": 3, "normalize": ["y"], "scheduler": {"frequency": frequency}}
        given = {"optimizer": optimizer, "scheduler": scheduler, "loss": neuralop.H1Loss(2)}
        return model, operator(model, data, data, config, **given).fit().metrics

    (their_model, their_figures), (model, figures) = theirs(), ours("epoch")
    assert distance(model, their_model) < 1e-9 < 1e-3 < distance(ours("step")[0], their_model)
    assert figures["valid/l2"] == pytest.approx(float(their_figures["valid_l2"]), abs=1e-9)


def test_regulariser_is_reset_added_and_logged_apart():
    model = Spectral()

    class Activity:
        def reset(self):
            self.loss = 0

    model.register_forward_hook(
        lambda *_: setattr(activity, "loss", activity.loss + model.lift.bias.square().sum())
    )
    metrics = (
        operator(model, config={"optimizer": {"lr": 0}}, regularizer=(activity := Activity()))
        .fit()
        .metrics
    )
    assert metrics["train/regularizer"] == pytest.approx(model.lift.bias.item() ** 2)
    assert metrics["train/loss"] == pytest.approx(
        metrics["train/data_loss"] + metrics["train/regularizer"]
    )


def test_physics_loss_takes_input_gradients_in_validation_too():
    def residual(u, target, x):
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return (slope - 2).square().mean()

    model = nn.Conv1d(1, 1, 1).double()
    config = {"input_gradients": True, "optimizer": "LBFGS", "accumulate": 2}
    assert (
        operator(model, valid=fields(), config=config, loss=residual).fit().metrics["valid/loss"]
        < 1e-12
    )
    assert model.weight.item() == pytest.approx(2)


class Recurrence(nn.Module):
    """From a window of two frames, the next of a Fibonacci-like series."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain).double())

    def forward(self, x):
        return x[:, :1] + self.gain * x[:, 1:]


def series():
    frames = torch.tensor([1.0, 1, 2, 3, 5, 8]).double().view(1, 6, 1).expand(3, 6, 4)
    return [{"x": frames[:, :2], "y": frames[:, 2:]}]


def rolled(model, rollout=None, **given):
    return operator(
        model,
        series(),
        {"roll": series()},
        {"rollout": {"roll": rollout}},
        metrics={"l1": F.l1_loss},
        **given,
    ).validate()


def test_rollout_feeds_a_window_back_and_reports_each_step():
    found = rolled(Recurrence(2.0))
    assert [found[f"roll/l1/step{n}"] for n in (1, 2, 3, 4)] == [3 - 2, 7 - 3, 17 - 5, 41 - 8]
    assert found["roll/l1"] == 12.5
    assert rolled(Recurrence(2.0), {"horizon": 2})["roll/l1"] == 2.5


def test_predict_rolls_a_named_set_out_with_or_without_its_truth():
    trainer = operator(Recurrence(), config={"rollout": {"roll": None, "forecast": {"horizon": 5}}})
    (batch,) = series()
    found = trainer.predict({"roll": [batch], "forecast": [{"x": batch["x"]}], "once": [batch]})
    assert torch.equal(found["roll"], batch["y"]) and torch.equal(found["once"], batch["y"][:, :1])
    assert found["forecast"][0, :, 0, 0].tolist() == [2, 3, 5, 8, 13]


class Stepping:
    def __init__(self, ends=True):
        self.ends = ends

    def preprocess(self, batch, step=None):
        if step == 3 and self.ends:
            return None
        batch.setdefault("all", batch["y"])
        return batch | {"y": batch["all"][:, step % 4][:, None]}

    def postprocess(self, output, batch, step=None):
        return output, batch | {"x": torch.cat([batch["x"][:, 1:], output], 1)}


def test_rollout_by_a_processor_always_ends():
    assert rolled(Recurrence(2.0), processor=Stepping())["roll/l1"] == pytest.approx(17 / 3)
    with pytest.raises(ConfigError, match="has not ended"):
        rolled(Recurrence(0.0), processor=Stepping(ends=False))


@pytest.mark.parametrize("processor", [None, Stepping()])
@pytest.mark.parametrize(("through", "gradient"), [(True, (1 + 5) / 2), (False, (1 + 3) / 2)])
def test_unrolled_training_with_and_without_gradients(through, gradient, processor):
    config = {
        "unroll": 2,
        "unroll_gradients": through,
        "optimizer": {"class": "SGD", "lr": 0.1},
        "max_steps": 1,
    }
    operator(
        model := Recurrence(2.0), series(), config=config, loss=F.l1_loss, processor=processor
    ).fit()
    assert model.gain.item() == pytest.approx(2 - 0.1 * gradient)


def test_pictures_of_fields_and_of_the_rollout():
    config = {
        "rollout": {"roll": None},
        "unroll": 2,
        "max_steps": 1,
        "run_dir": "run",
        "normalize": ["y"],
    }
    operator(Recurrence(), series(), {"roll": series()}, config).fit()
    operator(
        nn.Conv2d(1, 1, 1).double(),
        fields(shape=(4, 4)),
        {"a/../b": fields(shape=(6, 6))},
        {"max_steps": 1, "run_dir": "flat"},
    ).fit()
    assert sorted(p.name for p in Path("run/images").iterdir()) == [
        "roll-batch0-fields-00000001.png",
        "roll-rollout_error-00000001.png",
    ]
    assert len(list(Path("flat/images").glob("*.png"))) == 1


class Rewrapping(OperatorTrainer):
    def valid_step(self, batch):
        return dict(super().valid_step(batch))


class Redrawing(OperatorTrainer):
    def log_pictures(self, batch, name):
        super().log_pictures({"x": batch["x"], "y": batch["y"]}, name)


def drawn(run_dir, cls=OperatorTrainer):
    """The picture of the second batch, and how often the model ran. Its weights stay put."""
    model, calls = Spectral(), []
    model.register_forward_hook(lambda *_: calls.append(model.training))
    config = {"max_steps": 1, "pictures": {"batches": [1]}, "optimizer": {"class": "SGD", "lr": 0}}
    make(cls, model, fields(), fields(), run_dir=run_dir, **config).fit()
    return Path(run_dir, "images/valid-batch1-fields-00000001.png").read_bytes(), calls.count(False)


@pytest.mark.slow
def test_pictures_take_no_pass_of_their_own_and_survive_overrides_and_ranks(tmp_path):
    picture, passes = drawn("plain")
    assert passes == len(fields())
    assert drawn("rewrapped", Rewrapping) == drawn("redrawn", Redrawing) == (picture, passes + 1)
    assert run_cases(2, {"two": (drawn, "ranks")}, tmp_path)["two"][0][0] == picture


ONE = torch.ones(2, 5, 1)


class Passing(Spectral):
    def forward(self, x):
        return x


class Needy:
    def preprocess(self, batch):
        return batch | {"y": batch["y"].float()}

    def postprocess(self, output, batch):
        return output, batch


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: operator(config={"target_key": "u"}).fit(), "no key 'u'.*x, y"),
        (lambda: operator(config={"normalize": ["z"]}).fit(), "no key 'z'.*x, y"),
        (
            lambda: operator(nn.Conv1d(1, 2, 1).double(), loss=F.mse_loss).fit(),
            r"\(4, 2, 8\).*\(4, 1, 8\)",
        ),
        (lambda: rolled(Recurrence(), {"horizon": 5}), r"horizon of 5.*\(3, 4, 4\)"),
        (
            lambda: rolled(Recurrence(), {"horizon": 5}, processor=Stepping()),
            "horizon of 5.*after 3",
        ),
        (
            lambda: operator(valid=fields(), config={"rollout": {"vali": {}}}),
            "Did you mean 'valid'",
        ),
        (lambda: operator(processor=object()), "preprocess"),
        (lambda: operator(loss=LpLoss), "an instance, not"),
        (lambda: operator(nn.Bilinear(1, 1, 1), [dict.fromkeys("abc", ONE)]).fit(), "a, b, c"),
        (lambda: operator(nn.Linear(1, 1), [(ONE, ONE)]).fit(), r"default loss.*\(2, 5, 1\)"),
        (lambda: operator(Passing(), [({"a": ONE}, {"a": ONE})]).fit(), "default loss.*a dict"),
        (lambda: operator(processor=Needy()).predict([{"x": ONE}]), "found no key 'y'.*has: x"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ConfigError, match=message):
        attempt()
