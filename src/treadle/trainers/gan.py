"""A GAN as two phases of the ordinary loop, with its losses and penalties."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.config.loading import ConfigSource
from treadle.config.monitored import Monitored
from treadle.data import batches, loaders
from treadle.engine.checks import check_model
from treadle.errors import ConfigError, listing
from treadle.model.modules import Modules
from treadle.model.signatures import inherits, loss_and_terms
from treadle.optim import factory, reuse
from treadle.optim.groups import as_one
from treadle.optim.phase import Phase, stepped
from treadle.plugins import Plugin
from treadle.state import State
from treadle.system import trees
from treadle.system.torch_private import without_compiled_wrapper
from treadle.task import Loader, Task, ValidLoaders
from treadle.trainer import Trainer
from treadle.trainers.configs import GANConfig

Evaluate = Callable[[nn.Module, Iterable[Any]], Mapping[str, Any]]
_DEFAULT_OPTIMIZER = {"class": "Adam", "lr": 2e-4, "betas": [0.5, 0.999]}
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "ToCopy", "Mean")


class GANTrainer(Trainer):
    """Trains a generator against a discriminator, with the options of `GANConfig`.

    In each step the discriminator goes first, so the generator sees it updated. `self.model` is a
    `ModuleDict` of the two.

    Args:
        generator: A module that turns latents into samples.
        discriminator: A module that gives each sample a score.
        train_loader: The batches of real samples.
        valid_loader: A loader, or a dict that names several.
        config: The options, as for `Trainer`.
        evaluate: A function of the generator and a validation loader, which returns a dict of more
            metrics.
        callbacks: Objects with hooks, as for `Trainer`.
        g_optimizer: The generator's optimiser, in place of the one that the config names.
        d_optimizer: The discriminator's optimiser, likewise.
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
        g_optimizer: Any = None,
        d_optimizer: Any = None,
    ) -> None:
        generator, discriminator = map(without_compiled_wrapper, (generator, discriminator))
        _check_networks(generator, discriminator)
        both = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
        super().__init__(both, train_loader, valid_loader, config, callbacks=callbacks)
        self.generator, self.discriminator = generator, discriminator
        if evaluate is not None and valid_loader is None:
            raise ConfigError("evaluate is called with each validation set. Pass a valid_loader.")
        if inherits(self.generate, GANTrainer) and inherits(self.latents, GANTrainer):
            self.__latent_dim()
        self.__given = {"g": g_optimizer, "d": d_optimizer}
        self.__plugin = _GeneratorPlugin(evaluate)
        losses = self.train_step, self.discriminator_loss, self.generator_loss
        self.__plugin.makes_means = all(inherits(method, GANTrainer) for method in losses)
        if self.config.path_length:
            self.path_length = PathLength(self.config.path_length_decay)
        self.__latents: Tensor | None = None
        self.__truncation = 1.0
        self.__turns = _Turns(self.state)

    # Small overrides, for conditional and image-to-image GANs

    def real(self, batch: Any) -> Any:
        """Return the part of `batch` that the generator imitates. It may be a list of scales."""
        real = batch[0] if isinstance(batch, list | tuple) else batch
        if not isinstance(real, Tensor):
            raise ConfigError(
                f"cannot tell which part of {batches.describe(batch)} is real. "
                "Define real(self, batch)."
            )
        return real

    def latents(self, batch: Any) -> Tensor:
        """Draw normal latents for `batch`. Path length and truncation act on what this returns."""
        real = _tensors(self.real(batch))[0]
        dtype = next(self.generator.parameters()).dtype
        drawn = torch.randn(len(real), self.__latent_dim(), device=real.device, dtype=dtype)
        return self.__watched(drawn)

    def generate(self, batch: Any) -> Any:
        """Return fake samples for `batch`; or a list, a tuple or a dict with scales or extras."""
        self.__latents = None
        latents = self.latents(batch)  # An override may draw its own, without super().
        return self.generator(self.__watched(latents) if self.__latents is None else latents)

    def discriminate(self, samples: Any, batch: Any) -> Any:
        """Score real or fake samples.

        Args:
            samples: What `real` or `generate` has returned.
            batch: The loader's batch, for a discriminator that needs a condition.

        Returns:
            Scores, a list of them, or a dict that has those under "scores" beside any features.
        """
        if not isinstance(samples, Tensor) and isinstance(real := self.real(batch), Tensor):
            samples = _like(samples, real)
        return self.discriminator(samples)

    def discriminator_loss(self, real_scores: Any, fake_scores: Any) -> Any:
        """Compute the objective that the option `loss` names, without the penalties.

        Args:
            real_scores: What `discriminate` has returned for the real samples.
            fake_scores: What it has returned for the generated ones.

        Returns:
            The mean loss, or a dict with "loss" and terms to log.
        """
        objective = OBJECTIVES[self.config.loss]
        real = mean_over(objective.real, real_scores)
        return real + mean_over(objective.fake, fake_scores)

    def generator_loss(self, fake_scores: Any, fake: Any, batch: Any) -> Any:
        """Compute the adversarial term. Override it to add another, such as a reconstruction loss.

        Args:
            fake_scores: What `discriminate` has returned for the generated samples.
            fake: What `generate` has returned.
            batch: The loader's batch.
        """
        loss = mean_over(OBJECTIVES[self.config.loss].generator, fake_scores)
        return torch.zeros_like(loss) if self.__turns.is_alone() else loss

    # The two phases

    def phases(self) -> list[Phase]:
        config = self.config
        r1_every = config.r1_every if config.r1_gamma else None
        path_every = config.path_length_every if config.path_length else None
        penalised = bool(r1_every or (config.loss == "wasserstein" and config.gp_weight))
        first = self.__phase("discriminator", 1, r1_every, penalised)
        second = self.__phase("generator", config.d_steps, path_every, bool(path_every))
        self.__turns.d_start = start = config.d_start
        if start:
            if inherits(self.generator_loss, GANTrainer):
                raise ConfigError(
                    "d_start leaves the generator without its adversarial term. Override "
                    "generator_loss to add another, such as a reconstruction loss."
                )
            first.when = lambda step: step >= start
            second.when = lambda step: step < start or step % second.every == 0
        return [first, second]

    def __refuse_probabilities(self, scores: Any) -> None:
        last = self.discriminator  # A compiled one's graph does not tell.
        while isinstance(last, nn.Sequential) and len(last):
            last = last[-1]
        has_them = isinstance(last, nn.Sigmoid) and inherits(self.discriminate, GANTrainer)
        has_them |= are_probabilities(scores)
        usual = [
            inherits(loss, GANTrainer) for loss in (self.discriminator_loss, self.generator_loss)
        ]
        takes_logits = any(usual) and self.config.loss != "least_squares"
        if has_them and takes_logits:
            raise ConfigError(
                f"the discriminator ends in a sigmoid, but the {self.config.loss} loss takes "
                "logits. Remove it: non_saturating is then the usual binary cross-entropy."
            )

    def __phase(self, name: str, every: int, lazy_every: int | None, penalised: bool) -> Phase:
        config, side, network = self.config, name[0], getattr(self, name)
        if not network.training:
            network.train()
        section = _DEFAULT_OPTIMIZER
        for layer in (config.optimizer, getattr(config, f"{side}_optimizer")):
            filled = {key: x for key, x in layer.items() if x is not None or key not in section}
            section = layer if "class" in layer else section | filled
        optimizer = self.__given[side]
        if optimizer is not None and getattr(config, f"{side}_optimizer"):
            raise ConfigError(f"there is a {side}_optimizer in the config and another given.")
        if reuse.is_factory(optimizer):
            optimizer = optimizer(list(factory.parameters_to_train(network).values()))
        elif optimizer is not None and config.lazy_adam:
            raise ConfigError("lazy_adam does not edit an optimiser of yours. Pass a factory.")
        optimizer = as_one(optimizer) or factory.build_optimizer(
            section, network, f"{side}_optimizer"
        )
        if config.lazy_adam and lazy_every:
            _correct_for_laziness(optimizer, lazy_every)
        clip = getattr(config, f"{side}_grad_clip")
        phase = Phase(name, optimizer, every, clip, double_backward=penalised)
        if section := getattr(config, f"{side}_scheduler"):
            reuse.rewind(optimizer)
            built = self.__scheduler(section, optimizer, f"{side}_scheduler")
            phase.scheduler = stepped(built, factory.with_frequencies(section))
        return phase

    def __scheduler(self, section: Any, optimizer: torch.optim.Optimizer, option: str) -> Any:
        reader = loaders.open_training(self.train_loader, self.world.data, 0)
        length = loaders.measure_run(self.config, reader, self.world.data)
        monitored = Monitored(self.config, list(loaders.named_sets(self.valid_loader)), {}, {})
        return factory.build_scheduler(section, optimizer, length, monitored, option)

    def train_step(self, batch: Any) -> Any:
        _refuse_replaced_networks(self)
        if self.state.phase == "discriminator":
            return self.__discriminator_step(batch)
        fake = self.generate(batch)
        latents, self.__latents = self.__latents, None
        with (
            _as_onlooker(self.discriminator)
            if self.__turns.is_alone()
            else contextlib.nullcontext()
        ):
            scores = self.__scores(fake, batch)
        loss, values = loss_and_terms(self.generator_loss(scores, fake, batch), "generator_loss")
        values["loss"] = loss
        if self.__turns.path_length_due(self.config):
            if latents is None:
                raise ConfigError("path_length needs generate to draw with GANTrainer's latents.")
            penalty = values["path_length"] = self.path_length.penalty(
                _like(fake, self.real(batch)), latents
            )
            weight = self.config.path_length * self.config.path_length_every
            values["loss"] = values["loss"] + weight * penalty
        return values

    def __discriminator_step(self, batch: Any) -> dict[str, Tensor]:
        config, real = self.config, self.real(batch)
        with torch.no_grad():
            fake = _checked(self.generate(batch), real)
        if r1_due := self.__turns.r1_due(config):
            real = trees.map_tensors(lambda x: x.detach().requires_grad_(), real)
        real_scores, fake_scores = self.__scores(real, batch), self.__scores(fake, batch)
        if not torch.compiler.is_compiling() and self.__turns.is_first(config):
            self.__refuse_probabilities(real_scores)
        output = self.discriminator_loss(real_scores, fake_scores)
        loss, values = loss_and_terms(output, "discriminator_loss")
        if score_list(real_scores):
            values["real_score"] = mean_over(Tensor.detach, real_scores)
            values["fake_score"] = mean_over(Tensor.detach, fake_scores)
        if r1_due:
            slopes = input_gradient(total_score(real_scores), *_tensors(real))
            values["r1"] = slopes.square().sum(1).mean()
            loss = loss + config.r1_gamma * config.r1_every / 2 * values["r1"]
        if config.loss == "wasserstein" and config.gp_weight:
            if not isinstance(real, Tensor):
                raise ConfigError("the gradient penalty needs real(batch) to be one tensor.")
            penalty = gradient_penalty(
                lambda x: total_score(self.__scores(x, batch)), real, _like(fake, real)
            )
            loss, values["gradient_penalty"] = loss + config.gp_weight * penalty, penalty
        if config.drift:
            values["drift"] = mean_over(torch.square, real_scores)
            loss = loss + config.drift * values["drift"]
        return values | {"loss": loss}

    def valid_step(self, batch: Any) -> Any:
        real = self.real(batch)
        fake = _checked(self.generate(batch), real)
        real_scores, fake_scores = self.__scores(real, batch), self.__scores(fake, batch)
        values = {}
        for side, output in (
            ("discriminator", self.discriminator_loss(real_scores, fake_scores)),
            ("generator", self.generator_loss(fake_scores, fake, batch)),
        ):
            values[f"{side}_loss"], terms = loss_and_terms(output, f"{side}_loss")
            values |= {f"{side}/{name}": term for name, term in terms.items()}
        return values

    def predict_step(self, batch: Any) -> Any:
        return self.generate(batch)

    def batch_weight(self, batch: Any) -> Any:
        return len(_tensors(self.real(batch))[0])

    def log_pictures(self, batch: Any, name: str) -> None:
        """The latents are the same each time, since pictures are drawn under one seed."""
        real = _largest(self.real(batch))
        if real.ndim != 4 or real.shape[1] not in (1, 3):
            return
        span = (-1.0, 1.0) if real.is_floating_point() and real.min() < 0 else None
        rows = torch.arange(self.config.sample_count, device=real.device)

        def draw(chosen: Tensor) -> Tensor:
            def take(tensor: Tensor) -> Tensor:
                return tensor[chosen % len(real)] if tensor.shape[:1] == real.shape[:1] else tensor

            self.__truncation = self.config.truncation
            try:
                return _like(self.generate(trees.map_tensors(take, batch)), real).float()
            finally:
                self.__truncation = 1.0

        self.log_images(f"{name}/samples", fake := draw(rows), value_range=span)
        shown = min(len(real), len(fake), 32)
        pairs = torch.stack([real[:shown].float(), fake[:shown]], 1).flatten(0, 1)
        self.log_images(f"{name}/real_and_generated", pairs, columns=8, value_range=span)
        if not inherits(self.generate, GANTrainer):  # Only an override can have a condition.
            self.log_images(f"{name}/draws", draw(rows // 8), columns=8, value_range=span)

    def __watched(self, drawn: Tensor) -> Tensor:
        drawn = drawn if self.__truncation == 1 else drawn * self.__truncation
        if self.__turns.path_length_due(self.config):
            self.__latents = drawn = (
                drawn if drawn.requires_grad else drawn.detach().requires_grad_()
            )
        return drawn

    def __scores(self, samples: Any, batch: Any) -> Any:
        return trees.map_tensors(at_least_fp32, self.discriminate(samples, batch))

    def __latent_dim(self) -> int:
        if self.config.latent_dim is None:
            raise ConfigError("latent_dim is missing. Set it, or define generate(self, batch).")
        return self.config.latent_dim


class _Turns(Plugin[GANTrainer]):
    """What depends on the step's number."""

    def __init__(self, state: State) -> None:
        self.state, self.d_start = state, 0

    def is_alone(self) -> bool:
        return self.state.phase == "generator" and self.state.step < self.d_start

    def is_first(self, config: GANConfig) -> bool:
        return self.state.phase == "discriminator" and self.state.step == config.d_start

    def r1_due(self, config: GANConfig) -> bool:
        if not config.r1_gamma or self.state.phase != "discriminator":
            return False
        return self.state.step % config.r1_every == 0

    def path_length_due(self, config: GANConfig) -> bool:
        if not config.path_length or self.state.phase != "generator":
            return False
        return self.state.step // config.d_steps % config.path_length_every == 0

    def branches(self, trainer: GANTrainer) -> tuple[bool, ...]:
        due = self.is_first, self.r1_due, self.path_length_due
        return self.is_alone(), *[is_due(trainer.config) for is_due in due]


class _GeneratorPlugin(Plugin[GANTrainer]):
    """The EMA and `evaluate` are of the generator alone."""

    def __init__(self, evaluate: Evaluate | None) -> None:
        self._evaluate = evaluate

    def ema_module(self, trainer: GANTrainer) -> nn.Module:
        return trainer.model.get_submodule("generator")

    def prepare(self, trainer: GANTrainer, batches: Iterable[Any]) -> None:
        _refuse_replaced_networks(trainer)

    def score_set(self, trainer: GANTrainer, batches: Iterable[Any]) -> Mapping[str, Any]:
        return self._evaluate(trainer.generator, batches) if self._evaluate else {}


def _refuse_replaced_networks(trainer: GANTrainer) -> None:
    for name, network in trainer.model.named_children():
        if getattr(trainer, name, network) is not network:
            raise ConfigError(
                f"self.{name} was replaced, but checkpoints and the EMA follow the one that was "
                "passed. Pass the new one to another trainer."
            )


def _tensors(output: Any) -> list[Tensor]:
    return (
        [output]
        if type(output) is Tensor
        else [x for x in trees.leaves(output) if isinstance(x, Tensor)]
    )


def _largest(output: Any) -> Tensor:
    tensors = _tensors(output)
    sizes = [tensor.numel() for tensor in tensors]
    return tensors[sizes.index(max(sizes))]


def _like(fake: Any, real: Any) -> Tensor:
    """The samples among what `generate` gave: its first tensor of the real ones' shape."""
    shape = _largest(real).shape[1:]
    tensors = _tensors(fake)
    return next(
        (tensor for tensor in tensors if tensor.shape[1:] == shape and tensor.ndim), tensors[0]
    )


def _checked(fake: Any, real: Any) -> Any:
    made, wanted = _like(fake, real).shape, _largest(real).shape
    if made != wanted:
        raise ConfigError(
            f"the generator made samples of shape {tuple(made)}, but the real ones have "
            f"shape {tuple(wanted)}. Change the generator's output, or define real(batch)."
        )
    return fake


@contextlib.contextmanager
def _as_onlooker(network: nn.Module) -> Iterator[None]:
    """Within this block the network passes no gradient on, and its statistics stay as they are."""
    with Modules({"network": network}).eval(), torch.no_grad():
        yield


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


class Objective(NamedTuple):
    """A GAN's three losses, each as a function of the discriminator's scores."""

    real: Callable[[Tensor], Tensor]
    fake: Callable[[Tensor], Tensor]
    generator: Callable[[Tensor], Tensor]


OBJECTIVES = {
    "non_saturating": Objective(lambda s: F.softplus(-s), F.softplus, lambda s: F.softplus(-s)),
    "hinge": Objective(lambda s: F.relu(1 - s), lambda s: F.relu(1 + s), torch.neg),
    "least_squares": Objective(
        lambda s: (s - 1).square(), torch.square, lambda s: (s - 1).square()
    ),
    "wasserstein": Objective(torch.neg, torch.positive, torch.neg),
}


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def score_list(output: Any) -> list[Tensor] | None:
    """The scores in what `discriminate` gave: one for each scale. None if there is no telling."""
    if isinstance(output, Mapping):
        output = output["scores"] if "scores" in output else list(output.values())
    entries = [output] if isinstance(output, Tensor) else list(output)
    return entries if all(isinstance(scores, Tensor) for scores in entries) else None


def scores_of(output: Any) -> list[Tensor]:
    if not (scores := score_list(output)):
        raise ConfigError(
            "cannot tell which part of discriminate's output are scores. Return a tensor, a list "
            "of them, or a dict that has those under 'scores'."
        )
    return scores


def are_probabilities(output: Any) -> bool:
    """Whether a sigmoid has made any of the scores, which may have been reshaped since."""
    for scores in score_list(output) or ():
        node = scores.grad_fn
        while node is not None and node.name().startswith(_RESHAPES):
            node = node.next_functions[0][0]
        if node is not None and node.name().startswith("Sigmoid"):
            return True
    return False


def mean_over(function: Callable[[Tensor], Tensor], output: Any) -> Tensor:
    """Average a function of the scores. Each scale counts the same, whatever its size."""
    means = [function(scores).mean() for scores in scores_of(output)]
    return means[0] if len(means) == 1 else torch.stack(means).mean()


def total_score(output: Any) -> Tensor:
    first, *others = scores_of(output)
    return sum((scores.sum() for scores in others), first.sum()) if others else first


def input_gradient(outputs: Tensor, *inputs: Tensor) -> Tensor:
    """The gradient by the inputs, with one row for each sample.

    It is taken apart from the loss, so no loss scale touches it.
    """
    gradients = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    rows = [at_least_fp32(gradient).reshape(len(gradient), -1) for gradient in gradients]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def gradient_penalty(score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    share = torch.rand(len(real), *[1] * (real.ndim - 1), device=real.device, dtype=real.dtype)
    between = torch.lerp(fake.to(real.dtype), real, share).detach().requires_grad_()
    slopes: Tensor = input_gradient(score(between), between).norm(dim=1)
    return (slopes - 1).square().mean()


class PathLength(Plugin[Task]):
    """Pulls the generator's sensitivity to its latents towards a running mean."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self.mean = 0.0
        self._lengths: list[Tensor] = []

    def penalty(self, fake: Tensor, latents: Tensor) -> Tensor:
        direction = torch.randn_like(fake) / math.sqrt(math.prod(fake.shape[2:]))
        lengths: Tensor = input_gradient(fake * direction, latents).norm(dim=1)
        self._lengths.append(lengths.detach())
        return (lengths - self.mean).square().mean()

    def on_step_end(self, trainer: Task) -> None:
        """Move the running mean once a step and over all ranks, so that it does not depend on how
        the batch was split.
        """
        lengths, self._lengths = self._lengths, []
        local_sums = [sum(float(x.sum()) for x in lengths), sum(map(len, lengths))]
        total, count = trainer.world.data.sum(local_sums)
        if count and math.isfinite(total):
            self.mean += self._decay * (total / count - self.mean)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mean, self._lengths = state["mean"], []
