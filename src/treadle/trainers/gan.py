"""A GAN as two phases of the ordinary loop."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.compute.calling import inherits
from treadle.config.loading import ConfigSource
from treadle.data import batches, opening
from treadle.errors import ConfigError, listing
from treadle.loop.checks import check_model
from treadle.loop.monitor import main_mode
from treadle.optim import factory
from treadle.optim.phase import Phase
from treadle.plugins import Plugin
from treadle.trainer import Loader, Trainer, ValidLoaders
from treadle.trainers import adversarial
from treadle.trainers.options import GANConfig

Evaluate = Callable[[nn.Module, Iterable[Any]], Mapping[str, Any]]
_DEFAULT_OPTIMIZER = {"class": "Adam", "lr": 2e-4, "betas": [0.5, 0.999]}


class GANTrainer(Trainer):
    """The discriminator goes first in each step, and the generator sees it updated.

    `self.model` is a ModuleDict of the two. `evaluate(generator, loader)` returns more metrics
    for each validation set.
    """

    config_class = GANConfig
    config: GANConfig

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        train_loader: Loader | None = None,
        valid_loader: ValidLoaders | None = None,
        config: ConfigSource = None,
        *,
        evaluate: Evaluate | None = None,
        callbacks: Iterable[Any] = (),
    ) -> None:
        _check_networks(generator, discriminator)
        both = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
        super().__init__(both, train_loader, valid_loader, config, callbacks=callbacks)
        self.generator, self.discriminator = generator, discriminator
        if evaluate is not None and valid_loader is None:
            raise ConfigError("evaluate is called with each validation set. Pass a valid_loader.")
        if inherits(self.generate, GANTrainer) and inherits(self.latents, GANTrainer):
            self.__latent_dim()
        self.__plugin = _GeneratorPlugin(evaluate)
        if self.config.path_length:
            self.path_length = adversarial.PathLength(self.config.path_length_decay)
        self.__latents: Tensor | None = None
        self.__truncation = 1.0

    # Small overrides, for conditional and image-to-image GANs

    def real(self, batch: Any) -> Tensor:
        """The part of the batch that the generator imitates."""
        real = batch[0] if isinstance(batch, list | tuple) else batch
        if not isinstance(real, Tensor):
            raise ConfigError(
                f"cannot tell which part of {batches.describe(batch)} is real. "
                "Define real(self, batch)."
            )
        return real

    def latents(self, batch: Any) -> Tensor:
        """Normal latents for a batch. Path length and truncation act on what this returns."""
        real = self.real(batch)
        dtype = next(self.generator.parameters()).dtype
        drawn = torch.randn(len(real), self.__latent_dim(), device=real.device, dtype=dtype)
        return self.__watched(drawn)

    def generate(self, batch: Any) -> Tensor:
        self.__latents = None
        latents = self.latents(batch)  # An override may draw its own, without super().
        fake: Tensor = self.generator(
            self.__watched(latents) if self.__latents is None else latents
        )
        return fake

    def discriminate(self, samples: Tensor, batch: Any) -> Tensor:
        scores: Tensor = self.discriminator(samples)
        return scores

    def discriminator_loss(self, real_scores: Tensor, fake_scores: Tensor) -> Tensor:
        objective = adversarial.OBJECTIVES[self.config.loss]
        return objective.real(real_scores).mean() + objective.fake(fake_scores).mean()

    def generator_loss(self, fake_scores: Tensor, fake: Tensor, batch: Any) -> Tensor:
        return adversarial.OBJECTIVES[self.config.loss].generator(fake_scores).mean()

    # The two phases

    def phases(self) -> list[Phase]:
        config = self.config
        r1_every = config.r1_every if config.r1_gamma else None
        path_every = config.path_length_every if config.path_length else None
        penalised = bool(r1_every or (config.loss == "wasserstein" and config.gp_weight))
        return [
            self.__phase("discriminator", 1, r1_every, penalised),
            self.__phase("generator", config.d_steps, path_every, bool(path_every)),
        ]

    def __phase(self, name: str, every: int, lazy_every: int | None, penalised: bool) -> Phase:
        config, side, network = self.config, name[0], getattr(self, name)
        if not network.training:
            network.train()
        section = _DEFAULT_OPTIMIZER
        for layer in (config.optimizer, getattr(config, f"{side}_optimizer")):
            section = layer if "class" in layer else section | layer
        optimizer = factory.build_optimizer(section, network, f"{side}_optimizer")
        if config.lazy_adam and lazy_every:
            _correct_for_laziness(optimizer, lazy_every)
        clip = getattr(config, f"{side}_grad_clip")
        phase = Phase(name, optimizer, every, clip, double_backward=penalised)
        if section := getattr(config, f"{side}_scheduler"):
            phase.scheduler = self.__scheduler(section, optimizer, f"{side}_scheduler")
            phase.frequency = section.get("frequency")
        return phase

    def __scheduler(self, section: Any, optimizer: torch.optim.Optimizer, option: str) -> Any:
        reader = opening.make_reader(self.train_loader, self.world, 0, "train_loader")
        length = opening.measure_run(self.config, reader, self.world)
        mode = main_mode(self.config, list(opening.named_sets(self.valid_loader)))
        return factory.build_scheduler(section, optimizer, length, mode, option)

    def train_step(self, batch: Any) -> Any:
        _refuse_replaced_networks(self)
        if self.state.phase == "discriminator":
            return self.__discriminator_step(batch)
        self.__latents = None
        fake = self.generate(batch)
        values = {"loss": self.generator_loss(self.__scores(fake, batch), fake, batch)}
        if self.__path_length_due():
            if self.__latents is None:
                raise ConfigError("path_length needs generate to draw with GANTrainer's latents.")
            penalty = values["path_length"] = self.path_length.penalty(fake, self.__latents)
            weight = self.config.path_length * self.config.path_length_every
            values["loss"] = values["loss"] + weight * penalty
        return values

    def __discriminator_step(self, batch: Any) -> dict[str, Tensor]:
        config, real = self.config, self.real(batch)
        with torch.no_grad():
            fake = _checked(self.generate(batch), real)
        if r1_due := bool(config.r1_gamma) and self.state.step % config.r1_every == 0:
            real = real.detach().requires_grad_()
        real_scores, fake_scores = self.__scores(real, batch), self.__scores(fake, batch)
        loss = self.discriminator_loss(real_scores, fake_scores)
        values = {
            "real_score": real_scores.detach().mean(),
            "fake_score": fake_scores.detach().mean(),
        }
        if r1_due:
            values["r1"] = adversarial.input_gradient(real_scores, real).square().sum(1).mean()
            loss = loss + config.r1_gamma * config.r1_every / 2 * values["r1"]
        if config.loss == "wasserstein" and config.gp_weight:
            penalty = adversarial.gradient_penalty(lambda x: self.__scores(x, batch), real, fake)
            loss, values["gradient_penalty"] = loss + config.gp_weight * penalty, penalty
        if config.drift:
            values["drift"] = real_scores.square().mean()
            loss = loss + config.drift * values["drift"]
        return values | {"loss": loss}

    def valid_step(self, batch: Any) -> Any:
        real = self.real(batch)
        fake = _checked(self.generate(batch), real)
        real_scores, fake_scores = self.__scores(real, batch), self.__scores(fake, batch)
        return {
            "discriminator_loss": self.discriminator_loss(real_scores, fake_scores),
            "generator_loss": self.generator_loss(fake_scores, fake, batch),
        }

    def predict_step(self, batch: Any) -> Any:
        return self.generate(batch)

    def batch_weight(self, batch: Any) -> Any:
        return len(self.real(batch))

    def log_pictures(self, batch: Any, name: str) -> None:
        """The latents are the same each time, since pictures are drawn under one seed."""
        real = self.real(batch)
        if real.ndim != 4 or real.shape[1] not in (1, 3):
            return
        span = (-1.0, 1.0) if real.is_floating_point() and real.min() < 0 else None
        rows = torch.arange(self.config.sample_count, device=real.device)

        def draw(chosen: Tensor) -> Tensor:
            def take(tensor: Tensor) -> Tensor:
                return tensor[chosen % len(real)] if tensor.shape[:1] == real.shape[:1] else tensor

            self.__truncation = self.config.truncation
            try:
                return self.generate(batches.map_tensors(take, batch)).float()
            finally:
                self.__truncation = 1.0

        self.log_images(f"{name}/samples", fake := draw(rows), value_range=span)
        shown = min(len(real), len(fake), 32)
        pairs = torch.stack([real[:shown].float(), fake[:shown]], 1).flatten(0, 1)
        self.log_images(f"{name}/real_and_generated", pairs, columns=8, value_range=span)
        if not inherits(self.generate, GANTrainer):  # Only then can there be a condition.
            self.log_images(f"{name}/draws", draw(rows // 8), columns=8, value_range=span)

    def __watched(self, drawn: Tensor) -> Tensor:
        self.__latents = drawn if self.__truncation == 1 else drawn * self.__truncation
        if self.__path_length_due() and not self.__latents.requires_grad:
            self.__latents = self.__latents.detach().requires_grad_()
        return self.__latents

    def __scores(self, samples: Tensor, batch: Any) -> Tensor:
        return adversarial.at_least_fp32(self.discriminate(samples, batch))

    def __latent_dim(self) -> int:
        if self.config.latent_dim is None:
            raise ConfigError("latent_dim is missing. Set it, or define generate(self, batch).")
        return self.config.latent_dim

    def __path_length_due(self) -> bool:
        if not self.config.path_length or self.state.phase != "generator":
            return False
        return self.state.step // self.config.d_steps % self.config.path_length_every == 0


class _GeneratorPlugin(Plugin):
    """The EMA and `evaluate` are of the generator alone."""

    def __init__(self, evaluate: Evaluate | None) -> None:
        self._evaluate = evaluate

    def ema_module(self, trainer: GANTrainer) -> nn.Module:
        return trainer.model.get_submodule("generator")

    def prepare(self, trainer: GANTrainer, batches: Iterable[Any]) -> None:
        _refuse_replaced_networks(trainer)

    def set_metrics(self, trainer: GANTrainer, batches: Iterable[Any]) -> Mapping[str, Any]:
        return self._evaluate(trainer.generator, batches) if self._evaluate else {}


def _refuse_replaced_networks(trainer: GANTrainer) -> None:
    for name, network in trainer.model.named_children():
        if getattr(trainer, name, network) is not network:
            raise ConfigError(
                f"self.{name} was replaced, but checkpoints and the EMA follow the one that was "
                "passed. Pass the new one to another trainer."
            )


def _checked(fake: Tensor, real: Tensor) -> Tensor:
    if fake.shape != real.shape:
        raise ConfigError(
            f"the generator made samples of shape {tuple(fake.shape)}, but the real ones have "
            f"shape {tuple(real.shape)}. Change the generator's output, or define real(batch)."
        )
    return fake


def _check_networks(generator: nn.Module, discriminator: nn.Module) -> None:
    check_model(generator)
    check_model(discriminator)
    theirs = set(map(id, discriminator.parameters()))
    if shared := [
        n for n, p in generator.named_parameters() if id(p) in theirs and p.requires_grad
    ]:
        raise ConfigError(
            f"the generator and the discriminator share {listing(shared)}, which both optimisers "
            "would move. Give each its own parameters, or freeze the shared ones."
        )


def _correct_for_laziness(optimizer: torch.optim.Optimizer, every: int) -> None:
    ratio = every / (every + 1)
    for settings in (optimizer.defaults, *optimizer.param_groups):
        if "betas" not in settings:
            raise ConfigError(
                f"lazy_adam needs an optimiser with betas, not {type(optimizer).__name__}."
            )
        settings["lr"] = settings["lr"] * ratio
        settings["betas"] = tuple(beta**ratio for beta in settings["betas"])
