"""Everything that one step needs, from taking its window to advancing the schedules."""

import contextlib
import copy
import functools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from treadle.compute.runtime import Runtime
from treadle.config.length import RunLength, limits
from treadle.data import batches
from treadle.data.feed import Feed, Window
from treadle.data.sources import Source
from treadle.errors import ConfigError
from treadle.loop.agenda import Cadence
from treadle.loop.decisions import Decisions
from treadle.loop.hooks import Hooks
from treadle.loop.oversights import StepWatch
from treadle.loop.recipe import Recipe
from treadle.optim.ema import Ema
from treadle.optim.fusing import has_sparse_gradients
from treadle.optim.gradients import Gradients, Seeds
from treadle.optim.optimizers import Scheduled
from treadle.optim.phase import Phase
from treadle.optim.schedules import Schedules
from treadle.optim.update import Outcome, Updater
from treadle.reporting.averages import Averages, Notes
from treadle.reporting.speed import Speed
from treadle.system import seeding

log = logging.getLogger(__name__)


def measure_run(runtime: Runtime, source: Source) -> RunLength:
    config, world = runtime.config, runtime.world
    count = source.batch_count()
    unknown, most = world.max([count is None, count or 0])
    pass_steps = None if unknown or not most else -(-int(most) // config.accumulate)
    step_samples = source.batch_size and source.batch_size * config.accumulate * world.size
    return RunLength(config, pass_steps, source.sample_count(), world.broadcast(step_samples))


class Training:
    """A step is `begin_step`, then an update for each phase that is due, then `end_step`."""

    def __init__(
        self,
        recipe: Recipe,
        phases: Sequence[Phase],
        runtime: Runtime,
        seed: int,
        source: Source,
        length: RunLength,
    ) -> None:
        config, state = self._config, self.state = recipe.config, recipe.state
        self.runtime, self._world, self._recipe = runtime, runtime.world, recipe
        self.hooks = Hooks(recipe.hooks, runtime.world)
        self.seed, self.length = seed, length
        self._noise = seeding.derive(seed, "step")
        self._shared_noise = seeding.derive(seed, "update")
        self.feed = Feed(source, runtime.world)
        self.decisions = Decisions(runtime.world, state)
        self.averages = Averages()
        self.notes = Notes(self.averages)
        self.gradients = Gradients(
            runtime, recipe.train_step, recipe.batch_weight, self.notes, length.step_samples or 1
        )
        self.updaters: list[Updater] = []
        self.optimizers: dict[str, Scheduled] = {}
        for phase in phases:
            self._add_phase(phase, f"train/{phase.name}/" if len(phases) > 1 else "train/")
        several_passes = len(self.updaters) > 1 or self.updaters[0].needs_closure
        runtime.choose_strategy(several_passes or has_sparse_gradients(recipe.model))
        runtime.double_backward = any(phase.double_backward for phase in phases)
        self.schedules = Schedules(
            config.schedules, length, list(self.optimizers.values()), recipe.scheduled
        )
        part = recipe.model if recipe.averaged is None else recipe.averaged
        self.ema = Ema(config.ema, recipe.model, part) if config.ema else None
        self.copy_back = Cadence(config.ema.copy_back_every if config.ema else "never", state)
        averaged = set(map(id, part.parameters()))
        self._moves_average = [u for u in self.updaters if averaged & u.owned]
        #: The latest step's window, and each group's learning rate in it.
        self.window = Window([], None)
        self._rates: dict[str, list[Any]] = {}
        #: The counters when the latest epoch began, under which a resume repeats its hook.
        self.epoch_start: dict[str, float] = {}
        self._idle_steps = 0
        self._watch = StepWatch(recipe) if runtime.world.is_main else None
        self.start()

    def _add_phase(self, phase: Phase, prefix: str) -> None:
        for group in phase.optimizer.param_groups:  # It may have been made before sharding.
            group["params"][:] = map(self.runtime.strategy.current, group["params"])
        if self._world.size > 1 and isinstance(phase.optimizer, torch.optim.SparseAdam):
            raise ConfigError(
                "SparseAdam cannot train on several ranks, which make gradients dense."
            )
        hook = functools.partial(self.hooks.call, "before_update")
        if not any(known.optimizer is phase.optimizer for known in self.optimizers.values()):
            self.optimizers[phase.name] = Scheduled(phase, self.runtime.modules.parameters)
        self.updaters.append(
            Updater(
                phase,
                prefix,
                self.runtime,
                self.gradients,
                self.notes,
                self.averages,
                hook if "before_update" in self.hooks else None,
            )
        )

    def start(self) -> None:
        """Take up the counters, as they are or as they were restored."""
        self.schedules.apply(self.state)
        self.decisions.start_clock()
        self.speed = Speed(self.state, limits(self._config), self.length.total("steps"))

    def switch(self, source: Source, keep_position: bool) -> None:
        """Go on with another loader."""
        follows_length = self._config.schedules or any(
            o.scheduler for o in self.optimizers.values()
        )
        if self._watch and follows_length:
            self._watch.compare(self.feed.source, source)
        self.feed.switch(source, keep_position)

    def adopt_new_modules(self) -> None:
        self.runtime.adopt(self._recipe.modules())

    @contextlib.contextmanager
    def optimizers_kept(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for scheduled in self.optimizers.values():
                stack.enter_context(scheduled.kept())
            yield

    def reseed(self, occasion: str, count: int = 0) -> None:
        """For hooks outside a step. The same on every rank, as they may change weights."""
        stream = seeding.derive(self.seed, occasion)
        seeding.seed_all(seeding.nth(stream, count), self.runtime.device)

    def begin_epoch(self) -> None:
        self.epoch_start = {k: v for k, v in self.state.counters().items() if k != "seconds"}
        self.reseed("epoch start", self.state.epoch)

    def begin_step(self) -> list[Updater] | None:
        """Load the window and return the phases due. None if the epoch proves to be over."""
        self._began = time.perf_counter()
        self.runtime.mark("data")
        window = self.feed.take(self._config.accumulate)
        self._waited = time.perf_counter() - self._began
        if window is None:
            if not self._config.steps_per_epoch:
                self._end_epoch()
            return None
        self.window = window
        if self._watch:
            self._watch.look(window)
        samples = length = 0
        for loaded in window.loaded:
            length += loaded.length
            samples += loaded.samples or self._count_samples(loaded.batch)
        self._tally: list[float] = [samples, length, window.following is not None]
        self._sums: list[float] | None = None
        self._updated = self._rejected = self._average_due = False
        step = self.state.step
        return [updater for updater in self.updaters if step % updater.phase.every == 0]

    def _count_samples(self, batch: Any) -> int:
        count = batches.sample_count(batch)
        return round(float(self._recipe.batch_weight(batch))) if count is None else count

    def ballot(self) -> list[float]:
        """What this rank has to tell the others. It travels with an update's own totals."""
        return self._tally + self.decisions.ballot()

    def seeds_for(self, updater: Updater) -> Seeds:
        turn = self.state.step * len(self.updaters) + self.updaters.index(updater)
        own = seeding.nth(self._noise, turn * self._world.size + self._world.rank)
        return Seeds(own, seeding.nth(self._shared_noise, turn))

    def record(self, updater: Updater, outcome: Outcome) -> None:
        rates = [group["lr"] for group in updater.phase.optimizer.param_groups]
        # A scheduler writes into a rate that is a tensor.
        self._rates[updater.prefix] = [r if type(r) is float else copy.deepcopy(r) for r in rates]
        updated, rejected, self._sums = outcome
        self._rejected |= rejected
        if updated:
            self._updated = True
            self._average_due |= updater in self._moves_average

    def end_step(self) -> None:
        state = self.state
        self.runtime.mark("")
        samples, length, more, *votes = self._sums or self._world.sum(self.ballot())
        self.decisions.accept(votes)
        self.feed.advance(int(self._tally[1]), int(length), bool(more))
        state.step += 1
        state.epoch_step += 1
        state.samples += int(samples)
        state.skipped_steps += self._rejected or (self._sums is not None and not self._updated)
        self._idle_steps = 0 if self._updated or self._rejected else self._idle_steps + 1
        if self._idle_steps == self._config.max_bad_steps and self._world.is_main:
            log.warning(
                "%d steps in a row had no loss. Does train_step return one?", self._idle_steps
            )
        self.step_schedulers("step")
        per_epoch = self._config.steps_per_epoch
        if state.epoch_step >= per_epoch if per_epoch else not more:
            self._end_epoch()
        if self._config.schedules:
            self.schedules.apply(state)
        if self.ema:
            self._average(self.ema, int(samples))
        if self._recipe.after_step:
            self._recipe.after_step()
        self.speed.add(int(samples), time.perf_counter() - self._began, self._waited)

    def _average(self, ema: Ema, samples: int) -> None:
        if self._average_due:
            ema.update(self.state.step, samples, self.state.samples)
        if self.copy_back.due():
            ema.copy_back()
            self.copy_back.done()

    def _end_epoch(self) -> None:
        self.state.epoch += 1
        self.state.epoch_step = 0
        self.step_schedulers("epoch")

    def step_schedulers(self, frequency: str, metric: float | None = None) -> None:
        for scheduled in self.optimizers.values():
            if scheduled.frequency == frequency:
                scheduled.step(metric)

    def settings(self) -> Mapping[str, float]:
        """The learning rates of the latest updates, the loss scales and the scheduled scalars."""
        named = self.schedules.named_values()
        figures = {f"train/scheduled/{name}": value for name, value in named.items()}
        for updater in self.updaters:
            prefix, groups = updater.prefix, updater.phase.optimizer.param_groups
            rates = self._rates.get(prefix) or [group["lr"] for group in groups]
            for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
                suffix = f"/{group.get('name', index)}" if len(groups) > 1 else ""
                if rate is not None:
                    figures[f"{prefix}lr{suffix}"] = float(rate)
            if updater.guard.scale:
                figures[f"{prefix}loss_scale"] = updater.guard.scale.value
        return figures

    @property
    def troubled(self) -> bool:
        return any(updater.guard.bad_in_a_row for updater in self.updaters)

    def state_dict(self) -> dict[str, Any]:
        """What all ranks share, apart from the weights."""
        return {
            "optimizers": {name: one.state_dict() for name, one in self.optimizers.items()},
            "guards": {u.phase.name: u.guard.state_dict() for u in self.updaters},
            "ema_state": self.ema and self.ema.state_dict(),
            "copy_back": self.copy_back.state_dict(),
            "epoch_start": self.epoch_start,
            "micro_batch": [self._config.micro_batch, self.gradients.micro_batch],
            "rates": {k: [r if r is None else float(r) for r in v] for k, v in self._rates.items()},
        }

    def align(self, saved: Mapping[str, Any]) -> None:
        """Refuse optimisers that do not fit, and put their state in the parameters' order."""
        if list(saved["optimizers"]) != list(self.optimizers):
            raise ConfigError(
                f"the phases cannot change from {list(saved['optimizers'])} to "
                f"{list(self.optimizers)} in a run. Use a new run_dir with init_from."
            )
        for name, scheduled in self.optimizers.items():
            scheduled.align(saved["optimizers"][name])

    def load_state_dict(self, saved: Mapping[str, Any]) -> list[str]:
        """Call it after `align`. Returns the optimisers' changed settings, in words."""
        counts = {"step": self.state.step, "epoch": self.state.epoch}
        before, now = saved["config"]["schedules"], self._config.schedules
        dropped = set(map(str.lower, before)) - set(map(str.lower, now))
        unscheduled = ["betas" if name == "beta1" else name for name in dropped]
        changes = [
            f"{name} optimiser's {change}"
            for name, one in self.optimizers.items()
            for change in one.load_state_dict(saved["optimizers"][name], counts, unscheduled)
        ]
        for updater in self.updaters:
            if updater.phase.name in saved["guards"]:
                updater.guard.load_state_dict(saved["guards"][updater.phase.name])
        self.copy_back.load_state_dict(saved["copy_back"])
        configured, found = saved["micro_batch"]
        if configured == self._config.micro_batch and self._config.on_oom == "split":
            self.gradients.micro_batch = found
        self._rates, self.epoch_start = saved["rates"], saved["epoch_start"]
        if self.ema and saved["ema"]:
            self.ema.load(saved["ema"], saved["ema_state"])
        elif self.ema:
            self.ema.restart()
        return changes

    def close(self) -> None:
        self.feed.close()
        self.runtime.strategy.close()
        self.state.phase = None
        if self.ema:
            self.ema.seal()
        for scheduled in self.optimizers.values():
            scheduled.release()
