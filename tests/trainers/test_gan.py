from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.distributed.ranks import FSDP, run_cases, strategy_options, whole
from tests.support import (
    QUIET,
    assert_identical,
    distance,
    events,
    final_state,
    newest,
    points,
    stop_at,
    weights,
)
from treadle import ConfigError, GANTrainer, load_weights
from treadle.metrics import FrechetDistance


def networks(dtype=torch.float64, middle=nn.Identity):
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))
    discriminator = nn.Sequential(nn.Linear(4, 8), middle(8), nn.Tanh(), nn.Linear(8, 1))
    return generator.to(dtype), discriminator.to(dtype)


def pairs(batch_size, dtype=torch.float64, **options):
    real, latents = points(22, dtype=dtype).tensors[0], points(22, 2, dtype).tensors[0][:, :3]
    return DataLoader(TensorDataset(real, latents), batch_size, **options)


class GivenLatents(GANTrainer):
    def generate(self, batch):
        return self.generator(batch[1])


def gan(cls=GANTrainer, nets=None, train=None, valid=None, callbacks=(), evaluate=None, **config):
    config = QUIET | {"latent_dim": 3, "max_epochs": 2, "seed": 0} | config
    return cls(
        *nets or networks(),
        train or pairs(8),
        valid,
        config,
        evaluate=evaluate,
        callbacks=callbacks,
    )


LOSSES = {
    "non_saturating": (lambda r, f: F.softplus(-r) + F.softplus(f), lambda f: F.softplus(-f)),
    "hinge": (lambda r, f: F.relu(1 - r) + F.relu(1 + f), lambda f: -f),
    "least_squares": (lambda r, f: (r - 1) ** 2 + f**2, lambda f: (f - 1) ** 2),
}
RECIPE = {
    "r1_gamma": 3,
    "r1_every": 2,
    "d_grad_clip": 0.3,
    "grad_clip": 0.1,
    "optimizer": {"lr": 0.01},
}


def by_hand(loss="non_saturating", gamma=3, d_steps=1, drift=0, lazy=1):
    generator, discriminator = networks()
    g_optimizer = torch.optim.Adam(generator.parameters(), 0.01, (0.5, 0.999))
    d_optimizer = torch.optim.Adam(
        discriminator.parameters(), 0.01 * lazy, (0.5**lazy, 0.999**lazy)
    )

    def update(optimizer, network, value, clip):
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(network.parameters(), clip)
        optimizer.step()

    for step, (real, latents) in enumerate([*pairs(8)] * 2):
        scores = discriminator(real := real.clone().requires_grad_())
        value = (
            LOSSES[loss][0](scores, discriminator(generator(latents).detach())) + drift * scores**2
        ).mean()
        if step % 2 == 0:
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            value = value + gamma * 2 / 2 * slope.square().sum(1).mean()
        update(d_optimizer, discriminator, value, 0.3)
        if step % d_steps == 0:
            update(
                g_optimizer,
                generator,
                LOSSES[loss][1](discriminator(generator(latents))).mean(),
                0.1,
            )
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})


def trained(batch_size=8, **config):
    trainer = gan(GivenLatents, train=pairs(batch_size), **RECIPE | config)
    trainer.fit()
    return whole(trainer.model)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"batch_size": 4, "accumulate": 2, "micro_batch": 3}, {}),
        ({"loss": "hinge", "d_steps": 2}, {"loss": "hinge", "d_steps": 2}),
        ({"loss": "least_squares", "drift": 0.1}, {"loss": "least_squares", "drift": 0.1}),
        ({"lazy_adam": True}, {"lazy": 2 / 3}),
    ],
)
def test_equals_a_hand_written_loop(ours, theirs):
    found = trained(**ours)
    assert distance(found, by_hand(**theirs)) < 1e-9
    assert distance(found, by_hand(**theirs, gamma=0)) > 1e-4


def frechet(generator, batches):
    metric = FrechetDistance()
    for real, latents in batches:
        metric.update(real, real=True)
        metric.update(generator(latents), real=False)
    return {"frechet": metric.compute()}


def evaluated(**config):
    trainer = gan(
        GivenLatents,
        valid=pairs(5),
        evaluate=frechet,
        monitor="valid/frechet",
        ema={"decay": 0.5},
        **config,
    )
    return trainer, trainer.fit()


def frechet_on_ranks():
    return evaluated(train=pairs(4))[1].metrics["valid/frechet"]


def with_norm(kind):
    middle = {
        "batch": nn.BatchNorm1d,
        "spectral": lambda n: nn.utils.parametrizations.spectral_norm(nn.Linear(n, n)),
    }
    trainer = gan(nets=networks(middle=middle[kind]), train=pairs(4), r1_gamma=1, path_length=1)
    trainer.fit()
    return weights(trainer.model), trainer.path_length.mean


def on_ranks(strategy, gamma):
    return trained(2, accumulate=2, r1_gamma=gamma, **strategy_options(strategy))


@pytest.mark.slow
def test_two_ranks(tmp_path):
    recipes = [("auto", 3), ("ddp", 3), *[(name, 0) for name in FSDP]]
    cases = {recipe: (on_ranks, *recipe) for recipe in [*recipes, ("fsdp", 3)]}
    cases |= {kind: (with_norm, kind) for kind in ("batch", "spectral")}
    found = run_cases(2, cases | {"frechet": (frechet_on_ranks,)}, tmp_path)
    for recipe in recipes:
        assert distance(found[recipe][1], by_hand(gamma=recipe[1])) < 1e-9
    assert ("cannot do the double backward" if FSDP else "needs torch") in found["fsdp", 3][0][1]
    for kind in ("batch", "spectral"):
        assert_identical(*found[kind])
    assert found["frechet"] == pytest.approx(
        [evaluated()[1].metrics["valid/frechet"]] * 2, abs=1e-9
    )


def test_evaluate_sees_the_averaged_generator_and_drives_top_k():
    _, result = evaluated()
    load_weights(generator := networks()[0], result.run_dir, ema=True)
    assert result.best_metric == pytest.approx(frechet(generator, pairs(22))["frechet"])
    assert all(key.startswith("generator.") for key in newest(result.run_dir)["ema"])


def test_fp16_overflow_in_one_network_skips_only_that_one():
    class Steep(GANTrainer):
        def generator_loss(self, *arguments):
            return super().generator_loss(*arguments) * 1e9

    single = torch.float32
    trainer = gan(
        Steep,
        networks(single),
        pairs(8, single),
        precision="fp16",
        grad_scaler={"init_scale": 64},
        max_steps=1,
    )
    metrics = trainer.fit().metrics
    assert (
        distance(trainer.generator, networks(single)[0])
        == 0
        < distance(trainer.discriminator, networks(single)[1])
    )
    assert (metrics["train/generator/loss_scale"], metrics["train/discriminator/loss_scale"]) == (
        32,
        64,
    )


def test_r1_does_not_depend_on_the_loss_scale():
    def r1(scale):
        options = {
            "precision": "fp16",
            "grad_scaler": {"init_scale": scale},
            "max_steps": 1,
            "r1_gamma": 1,
        }
        return (
            gan(nets=networks(torch.float32), train=pairs(8, torch.float32), **options)
            .fit()
            .metrics["train/discriminator/r1"]
        )

    assert r1(1) == r1(1024) > 0


def test_under_bf16_every_generator_parameter_gets_a_gradient():
    class Peeking(GANTrainer):
        def generate(self, batch):
            with torch.no_grad():
                super().generate(batch)
            return super().generate(batch)

        def before_update(self):
            if self.state.phase == "generator":
                self.state.extra["all"] = all(p.grad.any() for p in self.generator.parameters())

    trainer = gan(Peeking, networks(torch.float32), pairs(8, torch.float32), precision="bf16")
    trainer.fit()
    assert trainer.state.extra["all"]


def test_frozen_parameters_stay_frozen():
    generator, discriminator = networks()
    discriminator[0].requires_grad_(False)
    gan(nets=(generator, discriminator)).fit()
    assert [p.requires_grad for p in discriminator.parameters()] == [False, False, True, True]
    assert distance(discriminator[0], networks()[1][0]) == 0


def test_gradient_penalty_and_path_length_have_their_values():
    generator, discriminator = nn.Linear(3, 4).double(), nn.Linear(4, 1).double()
    slope = discriminator.weight.norm().item()
    options = {"loss": "wasserstein", "path_length": 2, "path_length_decay": 0.5, "max_steps": 1}
    trainer = gan(nets=(generator, discriminator), **options)
    metrics = {k.removeprefix("train/"): v for k, v in trainer.fit().metrics.items()}
    penalty = metrics["discriminator/gradient_penalty"]
    assert penalty == pytest.approx((slope - 1) ** 2)
    gap = metrics["discriminator/fake_score"] - metrics["discriminator/real_score"]
    assert metrics["discriminator/loss"] == pytest.approx(gap + 10 * penalty)
    assert 0 < (2 * trainer.path_length.mean) ** 2 <= metrics["generator/path_length"]


@pytest.mark.parametrize("step", [1, 3, 4])
def test_resume_is_bit_exact(step):
    def run(run_dir, *callbacks):
        options = {
            "loss": "wasserstein",
            "d_steps": 2,
            "path_length": 1,
            "path_length_every": 1,
            "max_epochs": None,
        }
        options |= {
            "ema": {"half_life": 20, "rampup": 0.5},
            "g_scheduler": "CosineAnnealingLR",
            "max_samples": 60,
        }
        train = pairs(8, shuffle=True)
        gan(
            nets=networks(middle=nn.BatchNorm1d),
            train=train,
            callbacks=callbacks,
            run_dir=run_dir,
            **RECIPE | options,
        ).fit()
        return final_state(run_dir)

    run("run", stop_at(step))
    assert_identical(run("run"), run("whole"))


def test_grids_come_from_fixed_latents():
    class Conditional(GANTrainer):
        def generate(self, batch):
            return self.generator(self.latents(batch)) + batch[1].view(-1, 1, 1, 1)

    generator = nn.Sequential(nn.Linear(3, 16), nn.Unflatten(1, (1, 4, 4)))
    discriminator = nn.Sequential(nn.Flatten(), nn.Linear(16, 1))
    images = DataLoader(TensorDataset(torch.rand(8, 1, 4, 4), torch.rand(8)), 8)

    def grids(run_dir, **options):
        still = {"optimizer": {"lr": 0}, "loggers": ["tensorboard"], "run_dir": run_dir}
        gan(Conditional, (generator, discriminator), images, **still | options).fit()
        return [
            path.read_bytes() for path in sorted(Path(run_dir, "images").glob("train-samples-*"))
        ]

    first, second = grids("run")
    assert first == second != grids("truncated", truncation=0.5)[0]
    assert set(events("run").Tags()["images"]) == {
        "train/samples",
        "train/real_and_generated",
        "train/draws",
    }


def shared():
    generator, discriminator = networks()
    discriminator[0].bias = generator[0].bias
    return generator, discriminator


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latent_dim": None}, "latent_dim is missing"),
        ({"nets": (nn.Linear(3, 5).double(), networks()[1])}, r"shape \(8, 5\).*shape \(8, 4\)"),
        ({"nets": shared()}, "share 0.bias"),
        ({"evaluate": frechet}, "valid_loader"),
        ({"train": [{"image": torch.ones(2, 4)}]}, r"real\(self, batch\)"),
        ({"d_optimizer": {"betaz": 1}}, "d_optimizer.betaz"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ConfigError, match=message):
        gan(**options).fit()


def test_path_length_follows_latents_of_ones_own():
    class Own(GANTrainer):
        def latents(self, batch):
            return torch.randn(len(batch[0]), 3, dtype=torch.float64)

    trainers = [
        gan(cls, path_length=weight) for cls, weight in [(Own, 1), (GANTrainer, 1), (Own, 0)]
    ]
    for trainer in trainers:
        trainer.fit()
    own, base, unpenalised = (trainer.model for trainer in trainers)
    assert distance(own, base) == 0 < distance(own, unpenalised)
