"""Makes whatever a hook sets up take effect: new modules, modes, thawed layers and rates."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from treadle.config.length import RunLength
from treadle.engine import checks
from treadle.engine.hooks import Hooks, modules_of
from treadle.engine.step import PhaseUpdate
from treadle.errors import ConfigError
from treadle.model import copies, precision
from treadle.model.modules import Modules, is_training, set_modes
from treadle.model.strategy import Strategy
from treadle.optim.groups import assign
from treadle.optim.optimizer import BEFORE_EPOCHS, OptimizerAdapter, factors_between
from treadle.optim.schedules import Schedules
from treadle.task import Task
from treadle.weights.ema import Ema

_FIXED = ("model", "valid_loader", "optimizer", "scheduler")
_STARTING = ("on_fit_start", "on_epoch_start")
_WITHIN_A_STEP = ("on_step_start", "before_update")


class Modes:
    """`networks` are trained as wholes: the model, its networks if it has phases, and the like.

    `from_pretrained` leaves a part in eval mode without its user having asked for that. Such a
    part is in training mode just while it is trained, unless a hook gives it a mode of its own.
    """

    def __init__(
        self,
        modules: Modules,
        networks: Sequence[nn.Module],
        optimised: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._modules, self._optimised = modules, optimised
        self._networks = [
            module for module in networks if list(module.children()) or not _is_norm(module)
        ]
        self._pretrained = [part for module in networks for part in _pretrained_in_eval(module)]
        for module in self._trained([*self._networks, *self._pretrained]):
            if not is_training(module):
                module.train()

    def _trained(self, modules: Sequence[nn.Module]) -> list[nn.Module]:
        trained = (
            {id(param) for param in self._optimised() if param.requires_grad} if modules else {0}
        )
        return [
            module for module in modules if not trained.isdisjoint(map(id, module.parameters()))
        ]

    def before_starting_hook(self) -> Callable[[], None]:
        """Returns what is to follow it. It may freeze or thaw a pretrained part."""
        trained = self._trained(self._pretrained)
        usual = [
            (module, module.training)
            for module in self._pretrained
            if module.training == (module in trained)
        ]

        def follow() -> None:
            trained = self._trained(self._pretrained)
            for part, before in usual:
                if part.training == before != (part in trained):
                    part.train(not before)

        return follow

    def before_other_hook(self) -> Callable[[], None]:
        """Return what is to follow any other hook.

        Such a hook may switch a whole network to eval mode for a look at it, and leave it so.
        """
        modes = [(module, is_training(module)) for module in self._modules.submodules.values()]
        awake = [module for module in self._networks if is_training(module)]

        def follow() -> None:
            for network in self._trained([module for module in awake if not module.training]):
                inner = set(network.modules())
                set_modes([(module, mode) for module, mode in modes if module in inner])

        return follow


def _is_norm(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")


def _pretrained_in_eval(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost such parts."""
    for child in module.children() if is_training(module) else ():
        if not is_training(child) and hasattr(type(child), "from_pretrained"):
            yield child
        yield from _pretrained_in_eval(child)


class HookEffects:
    def __init__(
        self,
        task: Task,
        strategy: Strategy,
        hooks: Hooks,
        phases: Sequence[PhaseUpdate],
        schedules: Schedules,
        length: RunLength,
        ema: Ema | None,
    ) -> None:
        self._task, self._strategy, self._hooks = task, strategy, hooks
        self._phases, self._schedules, self._ema = phases, schedules, ema
        self._optimizers = list(dict.fromkeys(phase.context.optimizer for phase in phases))
        self._began_with = {name: getattr(task, name) for name in _FIXED}
        self._known = self._module_ids()
        #: The steps of an epoch as the run began, if its length is counted in those.
        self.usual_steps = length.epoch_steps if length.ends_with_epochs() else None
        #: The rates to go back to after this step, if a hook within it has edited them.
        self.edited_for_step: dict[OptimizerAdapter, list[Any]] = {}
        self._idle = checks.IdleParameters(task, strategy.modules, self._optimizers)
        self._modes = Modes(strategy.modules, self._networks(), self._optimised)
        has_schedule = "lr" in map(str.lower, task.config.schedules)
        self._scheduled = [o for o in self._optimizers if has_schedule or o.schedulers[0].raw]
        hooks.before_each = self._before_hook
        self.follow_parameters()
        for phase in phases:
            phase.optimizers, phase.follow_groups = self._optimizers, self.follow_groups
            phase.on_start += [ema.follow_thawed] if ema else []

    def _optimised(self) -> list[Any]:
        return [
            p
            for optimizer in self._optimizers
            for g in optimizer.raw.param_groups
            for p in g["params"]
        ]

    def _networks(self) -> list[nn.Module]:
        model = self._task.model
        has_networks = len(self._phases) > 1 and isinstance(model, nn.ModuleDict | nn.ModuleList)
        inner = set(model.modules())
        others = [root for root in modules_of(self._task).values() if root not in inner]
        return [model, *(model.children() if has_networks else ()), *others]

    # Around each hook

    def _before_hook(self, name: str) -> list[Callable[[], None]]:
        """Returns what is to follow it."""
        follow = []
        if name in _STARTING:
            follow.append(self._modes.before_starting_hook())
        elif name not in ("on_valid_start", "on_valid_end", "on_fit_end"):
            follow.append(self._modes.before_other_hook())
        for optimizer in self._scheduled:
            before = optimizer.rates.read(), optimizer.rates.marks(), optimizer.rates.positions()
            follow.append(functools.partial(self._follow_rates, name, optimizer, *before))
        return follow

    def _follow_rates(
        self, hook: str, optimizer: OptimizerAdapter, rates: list[Any], marks: Any, positions: Any
    ) -> None:
        live = optimizer.rates
        if live.marks()[: len(marks)] == marks or live.positions() != positions:
            return
        if hook in _WITHIN_A_STEP:  # An edit that lasted beyond its step would compound.
            self.edited_for_step.setdefault(optimizer, rates)
            return
        factors = factors_between(rates, live.read()[: len(rates)])
        live.rescale(factors)
        self._schedules.rescale(optimizer, factors)
        self._schedules.apply(self._task.state)

    def end_step(self) -> None:
        while self.edited_for_step:
            optimizer, rates = self.edited_for_step.popitem()
            for group, rate in zip(optimizer.raw.param_groups, rates, strict=False):
                assign(group, "lr", rate)

    # Between steps

    def _module_ids(self) -> list[int]:
        return [id(module) for root in modules_of(self._task).values() for module in root.modules()]

    def follow_modules(self, *hooks: str) -> None:
        """Take in those that these hooks have made. All ranks must call it."""
        if not any(name in self._hooks for name in hooks):
            return
        known, self._known = self._known, self._module_ids()
        if "on_fit_start" in hooks or self._task.world.max([known != self._known])[0]:
            self._strategy.adopt(modules_of(self._task))
        self.follow_groups(BEFORE_EPOCHS if "on_fit_start" in hooks else None)
        self.follow_parameters()

    def follow_groups(self, epoch: int | None = None) -> None:
        """Train what the optimisers' groups hold now. User code may have edited them."""
        if changed := [optimizer for optimizer in self._optimizers if optimizer.has_changed()]:
            for optimizer in changed:
                optimizer.follow(self._task.state.epoch if epoch is None else epoch)
            self._schedules.apply(self._task.state)
            self.follow_parameters()
            if self._ema:
                self._ema.follow_model()

    def follow_parameters(self) -> None:
        """Take in parameters that have been thawed, replaced, or given to an optimiser."""
        config, modules = self._task.config, self._strategy.modules
        thawed = [p for p in self._optimised() if p.requires_grad and precision.is_narrow(p)]
        if thawed and config.precision != "bf16-true":
            if config.precision == "fp32":
                raise ConfigError(
                    "16-bit parameters were thawed, and their updates would round to nothing. Set "
                    "precision to bf16 or fp16, so that they can become fp32 under autocast."
                )
            precision.widen(modules.submodules.values(), thawed)
        self.copies = copies.among(modules.submodules.values())
        for copy in self.copies:
            copy.stop_sharing()
        refuses_idle = self._task._treadle.earlier.defaults.refuses_idle
        unclaimed = self._idle.suspects() if refuses_idle else {}
        for phase in self._phases:
            phase.refresh(unclaimed)

    def on_weights_loaded(self) -> None:
        """The model has those that a run begins with. A checkpoint may follow."""
        for copy in self.copies:
            copy.on_weights_loaded(begins_run=True)

    def check_not_replaced(self) -> None:
        """The loop would go on with what it began with, and say nothing."""
        for name, value in self._began_with.items():
            if getattr(self._task, name) is not value:
                raise ConfigError(
                    f"self.{name} was replaced during the run, which goes on with the one that it "
                    "began with. Set it before fit. For a second stage, make another trainer."
                )
