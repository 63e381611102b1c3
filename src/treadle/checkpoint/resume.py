"""Fits a checkpoint's state to the settings of the job that resumes it.

A setting counts as changed if its initial value has, which tells a new rate from a scheduled one.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from treadle.checkpoint.identity import TRAIN
from treadle.checkpoint.storage import Location
from treadle.config import edits
from treadle.config.length import LIMITS, RunLength
from treadle.config.options import traits_of
from treadle.engine.run import Run
from treadle.errors import CheckpointError, ConfigError, listing
from treadle.optim.groups import MECHANICS, as_text, kind_of, plain, same
from treadle.optim.optimizer import OptimizerAdapter
from treadle.optim.phase import needs_closure
from treadle.optim.scheduler import SchedulerAdapter

Saved = dict[str, Any]
_AFRESH = "Use a new run_dir with init_from to keep only the weights."


class Rewind(NamedTuple):
    """A healthy checkpoint to go back to, and what the run keeps from where it diverged."""

    checkpoint: Location
    #: This rank's position in the data, the run's time, and the steps that it has rewound to.
    data: dict[str, Any]
    seconds: float
    earlier: list[int]
    #: How far the schedules had come, in steps.
    scheduled_step: int


def fit_to_settings(
    saved: Saved, now: Mapping[str, Any], run: Run, other_data: list[str], rewind: Rewind | None
) -> list[str]:
    """Edit `saved` to fit the run that `now` describes. Returns the changes, in words.

    `other_data` names the loaders whose data have changed.
    """
    before, config, counters = saved["config"], now["config"], saved["loop.counters"]
    if before["keep_every"] != config["keep_every"]:  # Milestones are counted from here on.
        saved["loop.triggers"]["keep"] = {"counters": dict(counters), "last_step": counters["step"]}
    length_changed = _rescale_schedules(saved, config, run)
    if rewind is None:
        _take_other_data(saved, other_data, run)
    moved = rewind is not None and _pass_over_data(saved, rewind, run.length)

    traits = traits_of(run.task.config)
    defining = {name: value for name, value in config.items() if traits[name].defines_run}
    changed = edits.describe_changes(before, defining)
    changed += edits.describe_changes(saved["facts"], now["facts"])
    changed += [f"the data of {name}" for name in other_data if rewind is None]
    return changed + _reconcile_optimizers(saved, config, run, length_changed, moved)


def _rescale_schedules(saved: Saved, config: Mapping[str, Any], run: Run) -> bool:
    """Returns whether the run's length in steps has changed."""
    length, facts, before = run.length, saved["facts"], saved["config"]
    steps = saved["data"]["steps_per_pass"] or length.pass_steps
    earlier = RunLength(length.config, steps, facts["samples_per_pass"], facts["global_batch"])
    counted = [name for name, unit in LIMITS.items() if unit != "seconds"]
    same_limits = all(before[name] == config[name] for name in [*counted, "steps_per_epoch"])
    same = {n for n, old in before["schedules"].items() if config["schedules"].get(n) == old}
    saved["schedules"] = run.schedules.rescaled(
        saved["schedules"], earlier, saved["loop.counters"]["step"], same if same_limits else set()
    )
    return not same_limits or earlier.total("steps") != length.total("steps")


def _take_other_data(saved: Saved, names: list[str], run: Run) -> None:
    """A position in other training data means nothing, nor does a score on another set."""
    if TRAIN in names:
        saved.pop("loop.source", None)
        saved["loop.data"] |= {"position": 0, "finished": False, "loader": None, "fingerprints": {}}
        if not run.length.config.steps_per_epoch:
            saved["loop.counters"]["epoch_step"] = 0
            _schedule_from(saved, run.length, 0)
    ledger, monitor, sets = saved["ledger"], run.control.monitor, set(names) - {TRAIN}
    for metric in [m for m in ledger["best"] if sets and monitor.owner(m) in (*sets, None)]:
        earlier = {entry["name"] for entry in ledger["best"].pop(metric)}
        ledger["written"] = [
            name for name in ledger["written"] if name not in earlier
        ]  # The earlier best checkpoints stay on the disk.
    if sets and monitor.owner(monitor.main or "") in (*sets, None):
        saved["monitor"] |= {"best": None, "to_beat": None, "waited": 0}


def _pass_over_data(saved: Saved, rewind: Rewind, length: RunLength) -> bool:
    """Returns whether that has moved the schedules."""
    counters = saved["loop.counters"]
    saved.pop("loop.source", None)
    saved["loop.data"] = rewind.data | {"fingerprints": {}}
    saved["rewinds"], counters["seconds"] = [*rewind.earlier, counters["step"]], rewind.seconds
    return _schedule_from(saved, length, rewind.scheduled_step % (length.pass_steps or 1))


def _schedule_from(saved: Saved, length: RunLength, steps_into_pass: int) -> bool:
    """A run that ends with a pass over the data must end its schedules there too."""
    counters, config, steps = saved["loop.counters"], length.config, length.pass_steps
    if config.steps_per_epoch or not steps or not length.ends_with_epochs():
        return False
    saved["schedules"]["offset"] = counters["epoch"] * steps + steps_into_pass - counters["step"]
    return True


def _reconcile_optimizers(
    saved: Saved, config: Mapping[str, Any], run: Run, length_changed: bool, moved: bool
) -> list[str]:
    states, optimizers = (
        saved["optimizers"],
        {optimizer.name: optimizer for optimizer in run.optimizers},
    )
    if list(states) != list(optimizers):
        raise ConfigError(
            f"the phases cannot change from {list(states)} to {list(optimizers)} in a run. "
            "Use a new run_dir with init_from."
        )
    before, now = (
        set(map(str.lower, settings["schedules"])) for settings in (saved["config"], config)
    )
    unscheduled = ["betas" if name == "beta1" else name for name in before - now]
    counters = saved["loop.counters"]
    position = {"step": round(counters["step"] + saved["schedules"]["offset"])}
    position["epoch"] = counters["epoch"]
    changed = []
    for name, optimizer in optimizers.items():
        _align_optimizer(states[name], optimizer)
        if run.strategy.sharded or saved.get("shards"):
            from treadle.distributed import shards  # Slow to import.

            states[name] = shards.laid_out(states[name], optimizer.params)
        changes = _fit_optimizer(
            states[name], optimizer, position, unscheduled, length_changed, moved
        )
        changed += [f"{name} optimiser's {change}" for change in changes]
    return changed


def _align_optimizer(saved: dict[str, Any], optimizer: OptimizerAdapter) -> None:
    """Refuse a saved state that does not fit, and order it by name. Torch goes by position."""
    kind = kind_of(optimizer.raw)
    if saved["class"] != kind:
        raise CheckpointError(
            f"'optimizer.class' cannot change from {saved['class']} to {kind}. {_AFRESH}"
        )
    optimizer.regroup(saved)
    names = optimizer.names
    if saved["names"] == names:
        return
    pairs = itertools.zip_longest(saved["names"], names, fillvalue=())
    if moved := {name for before, now in pairs for name in set(before) ^ set(now)}:
        raise CheckpointError(
            "the optimiser's parameters and groups ('optimizer.groups') cannot change in a run, "
            f"but did for {listing(sorted(moved))}. {_AFRESH}"
        )
    # Such an optimiser's state goes by the order of its parameters.
    if needs_closure(optimizer.raw) or saved["wrapped"]:
        raise CheckpointError(f"the order of {kind}'s parameters cannot change. {_AFRESH}")
    place = {name: index for index, name in enumerate(itertools.chain(*names))}
    before, state = list(itertools.chain(*saved["names"])), saved["optimizer"]["state"]
    saved["optimizer"]["state"] = {place[before[index]]: value for index, value in state.items()}
    saved["names"] = names


def _fit_optimizer(
    saved: dict[str, Any],
    optimizer: OptimizerAdapter,
    position: Mapping[str, int],
    reset: Collection[str],
    length_changed: bool,
    moved: bool,
) -> list[str]:
    """Edit an aligned state. Settings in `reset` go back to their initial values.

    `position` has the steps and the epochs that are done. With `moved`, the schedule has jumped to
    that step. Returns the changes, in words.
    """
    schedulers = optimizer.schedulers
    only_plateau = all(scheduler.on_plateau for scheduler in schedulers)
    changes, rate_changed = [], False
    for live, new, old, group in zip(
        optimizer.raw.param_groups,
        optimizer.initial,
        saved["initial"],
        saved["optimizer"]["param_groups"],
        strict=True,
    ):
        changed = {key: value for key, value in new.items() if not same(value, old.get(key))}
        changes += [f"{key}: {old[key]} -> {new[key]}" for key in changed if key in old]
        if "lr" in changed and only_plateau and old["lr"]:
            changed["lr"] = new["lr"] * group["lr"] / old["lr"]  # The plateau's cuts still hold.
        elif "lr" in changed and schedulers[0].raw is not None:
            rate_changed = True
        changed |= {key: new[key] for key in reset if key in new}
        group.update(changed | {key: live[key] for key in MECHANICS if key in live})

    earlier = [saved, *saved["more_schedulers"]]
    same_kinds = list(map(str, schedulers)) == [
        old_state["scheduler_class"] for old_state in earlier
    ]
    edits = [_edits(*pair, optimizer) for pair in zip(earlier, schedulers, strict=False)]
    # A function of the user's is in no state, and may go by `total_steps`.
    may_differ = length_changed and "lr_lambdas" in as_text(
        [scheduler.initial for scheduler in schedulers]
    )
    may_differ |= moved and any(scheduler.frequency == "step" for scheduler in schedulers)
    unchanged = same_kinds and not (any(edits) or rate_changed)
    for own, edited in zip(earlier, edits, strict=False):
        own["scheduler"] = own["scheduler"] | edited if edited and same_kinds else own["scheduler"]
    if may_differ or not (unchanged or (same_kinds and only_plateau)):
        # The new schedule runs from its start, so that it stands where it would have stood.
        for group, new in zip(saved["optimizer"]["param_groups"], optimizer.initial, strict=True):
            group.update(plain(new))
        anew: dict[str, Any] = {"scheduler": None, "scheduler_steps": 0, "scheduler_cuts": []}
        states, counts = [], []
        for one, own in zip(
            schedulers, itertools.chain(earlier, itertools.repeat(anew)), strict=False
        ):
            states.append(dict(own) if one.on_plateau and same_kinds else anew)
            replays = one.raw is not None and not one.on_plateau
            counts.append(position.get(one.frequency, own["scheduler_steps"]) if replays else 0)
        saved |= states[0] | {"more_schedulers": states[1:], "steps_to_replay": counts}
    if not unchanged:
        changes.append(f"scheduler: now {listing(schedulers)}, at the saved position")
    return list(dict.fromkeys(changes))


def _edits(
    saved: Mapping[str, Any], scheduler: SchedulerAdapter, optimizer: OptimizerAdapter
) -> dict[str, Any]:
    """The settings with which it is now built otherwise."""
    before, now = saved["initial_scheduler"] or {}, scheduler.initial or {}
    # Versions of torch differ in which keys there are.
    edited = {k: v for k, v in now.items() if k in before and as_text(v) != as_text(before[k])}
    # The scheduler's lists have grown with the added groups.
    if optimizer.added and isinstance(saved["scheduler"], dict):
        edited = {k: v for k, v in edited.items() if not isinstance(v, list)}
    return edited
