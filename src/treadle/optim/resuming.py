"""Continues an optimiser and its scheduler from a checkpoint, with this run's settings.

A setting counts as changed if its initial value has, which tells a new rate from a scheduled one.
"""

import itertools
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from treadle.data.batches import map_tensors
from treadle.errors import CheckpointError, listing
from treadle.optim import fusing
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.phase import needs_closure
from treadle.optim.settings import MECHANICS, assign, load_scheduler, same
from treadle.optim.several import kind_of

_AFRESH = "Use a new run_dir with init_from to keep only the weights."


def align(saved: dict[str, Any], optimizer: OptimizerAdapter) -> None:
    """Refuse a saved state that does not fit, and order it by name. Torch goes by position."""
    kind = kind_of(optimizer.raw)
    if saved["class"] != kind:
        raise CheckpointError(
            f"'optimizer.class' cannot change from {saved['class']} to {kind}. {_AFRESH}"
        )
    optimizer.add_saved_groups(saved)
    names = optimizer.names
    if saved["names"] == names:
        return
    pairs = itertools.zip_longest(saved["names"], names, fillvalue=())
    if moved := {name for before, now in pairs for name in set(before) ^ set(now)}:
        raise CheckpointError(
            "the optimiser's parameters and groups ('optimizer.groups') cannot change in a run, "
            f"but did for {listing(sorted(moved))}. {_AFRESH}"
        )
    if needs_closure(optimizer.raw) or saved.get("wrapped"):  # Its state goes by their order.
        raise CheckpointError(f"the order of {kind}'s parameters cannot change. {_AFRESH}")
    place = {name: index for index, name in enumerate(itertools.chain(*names))}
    before, state = list(itertools.chain(*saved["names"])), saved["optimizer"]["state"]
    saved["optimizer"]["state"] = {place[before[index]]: value for index, value in state.items()}


def load(
    saved: Mapping[str, Any],
    optimizer: OptimizerAdapter,
    position: Mapping[str, int],
    reset: Collection[str],
    length_changed: bool,
) -> list[str]:
    """Load an aligned state. Settings in `reset` go back to their initial values.

    `position` has the steps and the epochs that are done. Returns the changes, in words.
    """
    scheduler = optimizer.scheduler
    changes, groups, rate_changed = [], [], False
    for live, new, old, group in zip(
        optimizer.raw.param_groups,
        optimizer.initial,
        saved["initial"],
        saved["optimizer"]["param_groups"],
        strict=True,
    ):
        changed = {key: value for key, value in new.items() if not same(value, old.get(key))}
        changes += [f"{key}: {old[key]} -> {new[key]}" for key in changed if key in old]
        if "lr" in changed and scheduler.on_plateau and old["lr"]:
            changed["lr"] = new["lr"] * group["lr"] / old["lr"]  # Its cuts still hold.
        elif "lr" in changed and scheduler.raw is not None:
            rate_changed = True
        changed |= {key: new[key] for key in reset if key in new}
        groups.append(group | changed | {key: live[key] for key in MECHANICS if key in live})
    _load_optimizer(saved, groups, optimizer)

    scheduler.steps = saved["scheduler_steps"]
    before, now = saved["initial_scheduler"] or {}, scheduler.initial or {}
    # Versions of torch differ in which keys there are.
    edited = {k: v for k, v in now.items() if k in before and _text(v) != _text(before[k])}
    if optimizer.added and isinstance(saved["scheduler"], dict):  # Their lists have grown since.
        edited = {k: v for k, v in edited.items() if not isinstance(v, list)}
    same_kind = str(scheduler) == saved["scheduler_class"]
    # A function of the user's is in no state, and may go by `total_steps`.
    may_differ = length_changed and "lr_lambdas" in _text(now)
    unchanged = same_kind and not (edited or rate_changed)
    if may_differ or not (unchanged or (same_kind and scheduler.on_plateau)):
        _run_schedule_from_start(optimizer, position)
    elif scheduler.initial is not None:
        load_scheduler(scheduler.raw, saved["scheduler"] | edited if edited else saved["scheduler"])
    if not unchanged:
        changes.append(f"scheduler: now {scheduler}, at the saved position")
    return list(dict.fromkeys(changes))


def _text(value: Any) -> str:
    """For comparing. A tensor's own text names its device, and a checkpoint's are on the CPU."""
    return repr(map_tensors(Tensor.tolist, value))


def _load_optimizer(
    saved: Mapping[str, Any], groups: list[dict[str, Any]], optimizer: OptimizerAdapter
) -> None:
    raw = optimizer.raw
    before = [dict(group) for group in raw.param_groups]
    wrapped = optimizer.wrapped()
    sharing = [one for one in wrapped.values() if one.param_groups is raw.param_groups]
    for name, state in saved.get("wrapped", {}).items():
        if name in wrapped:
            wrapped[name].load_state_dict(wrapped[name].state_dict() | {"state": state})
    raw.load_state_dict({**saved["optimizer"], "param_groups": groups})
    for one in sharing:
        one.param_groups = raw.param_groups
    for group, old in zip(raw.param_groups, before, strict=True):
        for key in group.keys() & old.keys():  # Loading has replaced settings that are tensors.
            if not isinstance(group[key], float):  # Unless the run itself had.
                assign(old, key, group[key])
                group[key] = old[key]
    if saved["dtypes"] == optimizer.dtypes():  # If not, the model was converted on purpose.
        _undo_casts(saved["optimizer"]["state"], optimizer)
    fusing.lay_out_like_parameters(raw)  # A checkpoint's tensors are all contiguous.


def _undo_casts(saved: Mapping[Any, Any], optimizer: OptimizerAdapter) -> None:
    """Loading gives all state its parameter's dtype, which would round fp32 moments to bf16."""
    for index, param in enumerate(optimizer.params):
        live = optimizer.raw.state.get(param, {})
        for key, before in saved.get(index, {}).items():
            now = live.get(key)
            tensors = isinstance(before, Tensor) and isinstance(now, Tensor)
            if tensors and key != "step" and before.dtype != now.dtype:
                live[key] = before.to(now.device)


def _run_schedule_from_start(optimizer: OptimizerAdapter, position: Mapping[str, int]) -> None:
    """So that a new schedule stands where it would have stood."""
    scheduler = optimizer.scheduler
    for group, initial in zip(optimizer.raw.param_groups, optimizer.initial, strict=True):
        for key, value in initial.items():
            assign(group, key, value)
    count = position.get(scheduler.frequency, scheduler.steps)
    scheduler.steps = 0
    if scheduler.raw is not None and not scheduler.on_plateau:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(count):
                scheduler.step(replaying=True)
