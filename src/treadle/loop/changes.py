"""What a run's changed settings do to the loop's saved state, before that is loaded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.checkpoint.storage import Location
from treadle.config import edits
from treadle.config.length import LIMITS, RunLength
from treadle.config.traits import traits_of
from treadle.errors import ConfigError
from treadle.loop.identity import TRAIN
from treadle.loop.run import Run
from treadle.optim import resuming

Saved = dict[str, Any]


class Rewind(NamedTuple):
    """A healthy checkpoint to go back to, and what the run keeps from where it diverged."""

    checkpoint: Location
    #: This rank's position in the data, the run's time, and the steps that it has rewound to.
    data: dict[str, Any]
    seconds: float
    earlier: list[int]
    #: How far the schedules had come, in steps.
    scheduled_step: int


def reconcile(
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
        ]  # They stay.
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
    states, optimizers = saved["optimizers"], {one.name: one for one in run.optimizers}
    if list(states) != list(optimizers):
        raise ConfigError(
            f"the phases cannot change from {list(states)} to {list(optimizers)} in a run. "
            "Use a new run_dir with init_from."
        )
    before, now = (set(map(str.lower, one["schedules"])) for one in (saved["config"], config))
    unscheduled = ["betas" if name == "beta1" else name for name in before - now]
    counters = saved["loop.counters"]
    position = {"step": round(counters["step"] + saved["schedules"]["offset"])}
    position["epoch"] = counters["epoch"]
    changed = []
    for name, optimizer in optimizers.items():
        resuming.align(states[name], optimizer)
        if run.strategy.sharded or saved.get("shards"):
            from treadle.distributed import shards  # Slow to import.

            states[name] = shards.laid_out(states[name], optimizer.params)
        own = resuming.reconcile(
            states[name], optimizer, position, unscheduled, length_changed, moved
        )
        changed += [f"{name} optimiser's {change}" for change in own]
    return changed
