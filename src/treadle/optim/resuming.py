"""Fits an optimiser's and its scheduler's saved state to this run's settings.

A setting counts as changed if its initial value has, which tells a new rate from a scheduled one.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from treadle.errors import CheckpointError, listing
from treadle.optim.multi import kind_of
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.phase import needs_closure
from treadle.optim.schedulers import SchedulerAdapter
from treadle.optim.settings import MECHANICS, as_text, plain, same

_AFRESH = "Use a new run_dir with init_from to keep only the weights."


def align(saved: dict[str, Any], optimizer: OptimizerAdapter) -> None:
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
    if needs_closure(optimizer.raw) or saved["wrapped"]:  # Its state goes by their order.
        raise CheckpointError(f"the order of {kind}'s parameters cannot change. {_AFRESH}")
    place = {name: index for index, name in enumerate(itertools.chain(*names))}
    before, state = list(itertools.chain(*saved["names"])), saved["optimizer"]["state"]
    saved["optimizer"]["state"] = {place[before[index]]: value for index, value in state.items()}
    saved["names"] = names


def reconcile(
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
    only_plateau = all(one.on_plateau for one in schedulers)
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
            changed["lr"] = new["lr"] * group["lr"] / old["lr"]  # Its cuts still hold.
        elif "lr" in changed and schedulers[0].raw is not None:
            rate_changed = True
        changed |= {key: new[key] for key in reset if key in new}
        group.update(changed | {key: live[key] for key in MECHANICS if key in live})

    earlier = [saved, *saved["more_schedulers"]]
    same_kinds = list(map(str, schedulers)) == [one["scheduler_class"] for one in earlier]
    edits = [_edits(*pair, optimizer) for pair in zip(earlier, schedulers, strict=False)]
    # A function of the user's is in no state, and may go by `total_steps`.
    may_differ = length_changed and "lr_lambdas" in as_text([one.initial for one in schedulers])
    may_differ |= moved and any(one.frequency == "step" for one in schedulers)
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
    if optimizer.added and isinstance(saved["scheduler"], dict):  # Their lists have grown since.
        edited = {k: v for k, v in edited.items() if not isinstance(v, list)}
    return edited
