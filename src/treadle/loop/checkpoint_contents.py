"""What a checkpoint holds, and how it is restored. docs/reference/format.md has the keys."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from treadle.checkpoint import attributes, files, frozen, staging, torchmetrics
from treadle.checkpoint.history import HistoryFile, earlier_rows
from treadle.checkpoint.state_dicts import load_into, module_state
from treadle.checkpoint.urls import Location
from treadle.config import edits, to_plain
from treadle.config.length import LIMITS, RunLength
from treadle.config.traits import traits_of
from treadle.data.fingerprints import signature
from treadle.errors import ConfigError
from treadle.loop.run import Run
from treadle.optim import resuming
from treadle.optim.optimizers import evaluation_weights
from treadle.reporting import jsonl

if TYPE_CHECKING:
    from treadle.trainer import Trainer

log = logging.getLogger(__name__)


class Restored(NamedTuple):
    """What a resume needs once more, for the attributes that `on_fit_start` creates."""

    #: The checkpoint's state for each attribute, and the objects that have been given theirs.
    states: dict[str, Any]
    objects: dict[str, Any]
    flags: dict[str, bool]
    #: If not, the checkpoint cannot say what these hooks did to the config, and they do it again.
    has_config_edits: bool
    #: What torchmetrics' objects had counted, which a repeated hook may reset.
    metrics: dict[str, Any]


class Contents:
    """Maps the parts of a run to the stored format, whose keys stay when parts are renamed."""

    def __init__(self, trainer: "Trainer", run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._state, self._world, self._modules = trainer.state, trainer.world, run.strategy.modules
        control, length = run.control, trainer._treadle.length
        assert length is not None
        self._triggers = {
            "cadence.log": control.log,
            "cadence.save": control.save,
            "cadence.keep": control.keep,
            "cadence.epoch": control.epoch_end,
            "cadence.pictures": control.pictures,
            **{f"cadence.set.{name}": trigger for name, trigger in control.validation.items()},
            "copy_back": control.copy_back,
        }
        self._initial_flags = self._modules.flags()
        self.edits = edits.ConfigEdits(trainer.config)
        #: The config that the run was started with.
        self.config: dict[str, Any] = self.edits.initial | {"seed": trainer._treadle.seed}
        self.facts = {
            "device": trainer.device.type,
            "world_size": trainer.world.size,
            "strategy": run.updaters[0].context.reducer.name,
            "batch_size": run.data.reader.batch_size,
            "global_batch": length.step_samples,
            "samples_per_pass": length.pass_samples,
        }
        self._length = length
        self._signature = trainer.world.broadcast(signature(run.data.reader))
        #: The keys that `state.extra` had before the first step, or that `on_fit_start` added.
        self.set_up_keys: list[Any] = []
        self.history = HistoryFile()
        #: The step that each of the run's rewinds went back to.
        self.rewinds: list[int] = []
        self._frozen = None
        if not trainer.config.save_frozen:
            self._frozen = frozen.Frozen(self.saved_modules(), self._world)

    def collect(self, alone: bool = False) -> dict[str, Any]:
        """The checkpoint. The store adds `ledger`, and `shards` for a sharded model.

        With `alone`, the other ranks are not asked, and this rank's state stands for all.
        """
        run, control, flags = self._run, self._run.control, self._modules.flags()
        checkpoint = {
            "format": files.FORMAT,
            **self.users_state(),  # The model, the optimisers, state.extra and attributes.
            "ema": run.ema and run.ema.weights(),
            "ema_state": run.ema and {"updates": run.ema.updates},
            **self._state.counters(),
            "stop_reason": None if control.signal else control.stop_reason(),
            "config": self.config,
            "facts": self.facts,
            "guards": {
                updater.phase.name: updater.context.guard.state_dict() for updater in run.updaters
            },
            "rates": {u._prefix: to_plain(u._rates) for u in run.updaters if u._rates},
            "micro_batch": [self.config["micro_batch"], run.feeder.micro_batch],
            "epoch_start": control.epoch_start,
            **{key: trigger.state_dict() for key, trigger in self._triggers.items()},
            "monitor": control.monitor.state_dict(),
            "reporter": {"latest": run.metrics.latest, **self.history.entry(run.metrics.rows)},
            "flags": {  # The requires_grad and training flags that hooks have switched.
                name: on for name, on in flags.items() if on != self._initial_flags.get(name)
            },
            "feed": run.data.state_dict(),  # The position in the data.
            "averages": run.metrics.means.state_dict(),  # Of metrics, since the last log.
            "extra_on_device": attributes.extra_on_device(self._state.extra),
            "extra_set_up": self.set_up_keys,
            "rewinds": self.rewinds,
            "data": {"signature": self._signature, "steps_per_pass": self._length.pass_steps},
            "epoch_means": run.metrics.epoch_means.state_dict(),
            "schedules": run.schedules.state_dict(),
            "torchmetrics": torchmetrics.collect(self._modules, self._valid_metrics()),
        }
        if any(optimizer.with_modes for optimizer in run.optimizers):
            checkpoint["model_in_training"] = checkpoint["model"]
            with evaluation_weights(run.optimizers):
                checkpoint["model"] = _copied(module_state(self._trainer.model))
        if self._frozen:
            self._frozen.leave_out(checkpoint, alone)
        if order := run.updaters[0].context.reducer.state_dict():
            checkpoint["gradient_order"] = order
        edited = self.edits.state_dict()
        if edited or "on_fit_start" in run.hooks or "on_epoch_start" in run.hooks:
            checkpoint["config_edits"] = edited
        if alone:  # The other ranks' loaders cannot take this one's state, and replay instead.
            checkpoint["feed"] |= {"loader": None, "finished": False}
            return checkpoint | {"ranks": [{}]}
        # These may differ between ranks. The checkpoint has rank 0's, and how the others differ.
        own = ["extra", "extra_on_device", "extra_set_up", "feed", "averages", "config_edits"]
        own += ["torchmetrics", "epoch_means"]
        for name, value in self.stateful_attributes().items():
            if not isinstance(value, nn.Module):
                own.append(files.ATTRIBUTE + name)
        return checkpoint | {"ranks": staging.rank_differences(checkpoint, own, self._world)}

    def _valid_metrics(self) -> Iterable[Any]:
        """Asked for only if there is a use, since it is the user's method."""
        if self._run.valid_sets and torchmetrics.collect(self._modules, ()):
            yield from self._trainer.valid_metrics().values()

    def users_state(self) -> dict[str, Any]:
        """The part that comes from the user's objects, which may hold what cannot be saved."""
        stateful = self.stateful_attributes().items()
        return {
            "model": module_state(self._trainer.model),
            "optimizers": {one.name: one.state_dict() for one in self._run.optimizers},
            "extra": self._state.extra,
            **{files.ATTRIBUTE + name: attributes.state_of(value) for name, value in stateful},
        }

    def saved_modules(self) -> dict[str, nn.Module]:
        """By their keys in the checkpoint."""
        held = {files.ATTRIBUTE + name: x for name, x in self.stateful_attributes().items()}
        return {"model": self._trainer.model} | {
            key: value for key, value in held.items() if isinstance(value, nn.Module)
        }

    def stateful_attributes(self) -> dict[str, Any]:
        trainer = self._trainer
        elsewhere = [x for one in self._run.optimizers for x in (one.raw, *one.members)]
        elsewhere += [one.scheduler.raw for one in self._run.optimizers]
        elsewhere += trainer.model.modules()
        return attributes.find_stateful(vars(trainer), trainer.callbacks, elsewhere)

    def restore(self, path: Location, saved: dict[str, Any], in_place: bool) -> Restored:
        """`in_place` says that the checkpoint is in the folder that the run goes on in."""
        run, state, device = self._run, self._state, self._trainer.device
        if saved.get("shards"):
            from treadle.distributed import shards  # Slow to import.

            shards.defer(saved, path, saved)
            read_later = {"model_in_training", "ema", "optimizers", *self.saved_modules()}
            rest = [value for key, value in saved.items() if key not in read_later]
            shards.read_beside(rest, self._modules.parameters.values())
        frozen.mark_omitted(saved)
        if self._frozen:
            self._frozen.resume(saved)
        world, group = self._world, saved["config"]["distributed"].get("tensor_parallel", 1)
        same_ranks = len(saved["ranks"]) == world.data.size * group
        if same_ranks:  # Otherwise every rank takes rank 0's state.
            saved = saved | saved["ranks"][world.data.rank * group + world.rank % group]

        state.set_counters(saved)
        run.control.epoch_start = saved["epoch_start"]
        run.control.monitor.load_state_dict(saved["monitor"], saved["ledger"])
        for key, trigger in self._triggers.items():
            if key in saved:  # A validation set may be new.
                trigger.load_state_dict(saved[key])
        if saved["config"].get("keep_every") != self.config["keep_every"]:
            run.control.keep.done()  # Milestones are counted from here on.
        self._world.jointly(lambda: self._restore_history(path, saved, in_place))
        self.rewinds = saved.get("rewinds", [])
        if same_ranks or self._world.is_main:
            run.metrics.means.load_state_dict(saved["averages"])
            run.metrics.epoch_means.load_state_dict(saved.get("epoch_means", {}))
        else:
            saved = saved | {"torchmetrics": {}}  # Or rank 0's would count once for each rank.
        run.data.load_state_dict(saved["feed"])
        if not same_ranks and not run.data.reader.shared:
            run.data.fingerprints.load_state_dict({})
        length_changed = self._restore_position(saved, in_place)
        configured, found = saved["micro_batch"]
        if configured == self.config["micro_batch"] and self.config["on_oom"] == "split":
            run.feeder.micro_batch = found

        # Before the weights, as it may write to a view of one.
        extra = attributes.placed_extra(saved["extra"], saved["extra_on_device"], device)
        attributes.refill_extra(state.extra, extra)
        self.set_up_keys = saved["extra_set_up"]
        load_into(self._trainer.model, saved.get("model_in_training", saved["model"]), str(path))
        traits = traits_of(self._trainer.config)
        defining = {name: value for name, value in self.config.items() if traits[name].defines_run}
        changes = edits.describe_changes(saved["config"], defining)
        changes += edits.describe_changes(saved["facts"], self.facts)
        changes += self._restore_updaters(saved, length_changed)
        restored = self._restore_attributes(saved, str(path))
        edited = self.edits.carried_over(saved["config"], saved.get("config_edits", {}))
        self.edits.load_state_dict(edited)
        run.schedules.apply(state)
        if self._world.is_main:
            log.info("Continuing from %s, at step %d.", path, state.step)
            if changes:
                log.warning("Changed since the checkpoint: %s.", "; ".join(changes))
        return restored

    def _restore_history(self, path: Location, saved: Mapping[str, Any], in_place: bool) -> None:
        """Only rank 0 needs the earlier rows."""
        logged = saved["reporter"]
        own = logged["history"].splitlines()
        earlier = earlier_rows(path, logged) if self._world.is_main else []
        if earlier is None:
            first = json.loads(own[0])["step"]
            rows = jsonl.read_rows(path.parent.parent)
            earlier, in_place = [json.dumps(row) for row in rows if row["step"] < first], False
            if not earlier:
                log.warning("%s has lost its %s, so history begins there.", path, files.HISTORY)
        self.history.restore(earlier, logged, in_place)
        self._run.metrics.restore(logged["latest"], earlier + own)

    def undo_hooks(self) -> None:
        """Set back the config and the flags, of which a checkpoint has only the changes."""
        self.edits.load_state_dict({})
        self._modules.set_flags(self._initial_flags)

    def _restore_position(self, saved: Mapping[str, Any], in_place: bool) -> bool:
        """In the data and the schedules. Returns whether the run's length in steps has changed."""
        run, state, length = self._run, self._state, self._length
        facts, data, config = saved["facts"], saved.get("data", {}), saved["config"]
        samples, step_samples = facts["samples_per_pass"], facts["global_batch"]
        # Format 1 does not say how many steps a pass had.
        steps = -(-samples // step_samples) if samples and step_samples else length.pass_steps
        before = RunLength(length.config, data.get("steps_per_pass", steps), samples, step_samples)
        counted = [*(name for name in LIMITS if name != "max_time"), "steps_per_epoch"]
        same_limits = all(config.get(name) == self.config[name] for name in counted)
        now = self.config["schedules"]
        kept = {
            n for n, old in config["schedules"].items() if now.get(n) == {"cooldown": None} | old
        }
        run.schedules.resume(
            saved.get("schedules", {}), before, state.step, kept if same_limits else set()
        )

        has_other_data = data.get("signature", self._signature) != self._signature
        if has_other_data and in_place:
            run.data.fingerprints.warn()
        elif has_other_data:
            run.data.fingerprints.warn("This branch takes the new ones from their start")
            run.data.start_pass_again()
            total = length.total("steps")
            if not length.config.steps_per_epoch:
                state.epoch_step = 0
                if (
                    length.pass_steps
                    and total == (length.config.max_epochs or 0) * length.pass_steps
                ):
                    run.schedules.offset = state.epoch * length.pass_steps - state.step
        return not same_limits or before.total("steps") != length.total("steps")

    def _restore_updaters(self, saved: dict[str, Any], length_changed: bool) -> list[str]:
        """Returns the optimisers' changed settings, in words."""
        run, states = self._run, saved["optimizers"]
        optimizers = {optimizer.name: optimizer for optimizer in run.optimizers}
        if list(states) != list(optimizers):
            raise ConfigError(
                f"the phases cannot change from {list(states)} to {list(optimizers)} in a run. "
                "Use a new run_dir with init_from."
            )
        for name, optimizer in optimizers.items():
            resuming.align(states[name], optimizer)
            if run.strategy.sharded or saved.get("shards"):
                from treadle.distributed import shards

                shards.fit_to_optimizer(states[name], optimizer.params)

        before, now = (set(map(str.lower, c["schedules"])) for c in (saved["config"], self.config))
        unscheduled = ["betas" if name == "beta1" else name for name in before - now]
        step = round(self._state.step + run.schedules.offset)
        position = {"step": step, "epoch": self._state.epoch}
        changes = [
            f"{name} optimiser's {change}"
            for name, optimizer in optimizers.items()
            for change in resuming.load(
                states[name], optimizer, position, unscheduled, length_changed
            )
        ]
        run.updaters[0].context.reducer.load_state_dict(saved.get("gradient_order", {}))
        for updater in run.updaters:
            updater.refresh()
            updater._rates = saved["rates"].get(updater._prefix, [])
            if updater.phase.name in saved["guards"]:
                updater.context.guard.load_state_dict(saved["guards"][updater.phase.name])
        if run.ema and saved["ema"]:
            run.ema.load(saved["ema"], saved["ema_state"]["updates"])
        elif run.ema:
            run.ema.restart()
        return changes

    def _restore_attributes(self, saved: Mapping[str, Any], origin: str) -> Restored:
        self._modules.set_flags(saved["flags"])
        for name, flag in saved["flags"].items():
            if self._initial_flags.get(name) == flag:  # An earlier fit of this trainer switched it.
                del self._initial_flags[name]
        keys = [key for key in saved if key.startswith(files.ATTRIBUTE)]
        states = {key.removeprefix(files.ATTRIBUTE): saved[key] for key in keys}
        objects = self.stateful_attributes()
        attributes.restore(objects, states, origin)
        for module, name in self._modules.filled_buffers():  # Some were None, and are on the CPU.
            setattr(module, name, getattr(module, name).to(self._trainer.device))
        metrics = saved.get("torchmetrics", {})
        torchmetrics.restore(self._modules, metrics, self._trainer.device)
        return Restored(states, objects, saved["flags"], "config_edits" in saved, metrics)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """In place, so that it keeps its modules' versions."""
    state.update({key: value.clone() for key, value in state.items() if isinstance(value, Tensor)})
    return state
