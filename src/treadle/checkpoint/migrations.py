"""Checkpoints of earlier formats, brought up to the present one. No other file knows of them.

Users may have taken entries out of a checkpoint to make it smaller, so none is relied on.
"""

import contextlib
from typing import Any

from treadle.config import TrainConfig
from treadle.config.length import LIMITS, RunLength
from treadle.errors import ConfigError
from treadle.secrets import masked

Checkpoint = dict[str, Any]
#: The entry of format 3's identity that marks a run which 0.2.0 or 0.1.0 began.
_BEGUN_BEFORE_FORMAT_3 = "has_old_defaults"


def migrate(checkpoint: Checkpoint) -> Checkpoint:
    while checkpoint["format"] in _STEPS:
        number = checkpoint["format"]
        checkpoint = _STEPS[number](checkpoint) | {"format": number + 1}
    return checkpoint


# Format 1 to 2


def _from_format_1(old: Checkpoint) -> Checkpoint:
    if "ledger" in old:  # Format 1 did not judge checkpoints, so all count as healthy.
        newest = old["ledger"]["newest"]
        old["ledger"] |= {"healthy": list(newest), "steady": next(iter(newest), None)}
    if "reporter" in old:  # Format 1 holds the whole history.
        old["reporter"]["earlier"] = {"bytes": 0, "crc32": 0}
    return old


# Format 2 to 3. Format 2 gained entries while it was current, so this fills those in first.

_MOVED = {
    "feed": "data",
    "averages": "means",
    "epoch_means": "epoch_means",
    "extra_on_device": "extra_on_device",
    "extra_set_up": "extra_set_up",
    "flags": "flags",
    "epoch_start": "epoch_start",
}
#: These options came later. Each has the value under which a run behaved before it existed.
_LATER_OPTIONS = {
    "max_tokens": None,
    "global_batch": None,
    "drop_last_step": False,
    "read_ahead": True,
    "keep_every": "never",
    "on_diverge": "raise",
    "max_rewinds": 3,
}
_TRIGGERS = {"cadence.epoch": "epoch_end", "copy_back": "copy_back"}
_COUNTERS = ("step", "epoch", "samples", "tokens", "seconds", "epoch_step", "skipped_steps")


def _from_format_2(old: Checkpoint) -> Checkpoint:
    if "samples" in old:
        old.setdefault("tokens", old["samples"])
    _fill_in_entries(old)
    _describe_run(old)
    loop = _with_loop_entries(old)["loop"]
    loop["counters"] = {name: old[name] for name in _COUNTERS if name in old}
    loop["triggers"] = {
        _TRIGGERS.get(key, key.removeprefix("cadence.")): old.pop(key)
        for key in list(old)
        if key in _TRIGGERS or key.startswith("cadence.")
    }
    if average := old.pop("ema_state", None):
        loop["ema_updates"] = average["updates"]
    if sizes := old.pop("micro_batch", None):
        loop["micro_batch"] = {"configured": sizes[0], "found": sizes[1]}
    rates = old.pop("rates", {})
    loop["phases"] = {
        name: {"rates": rates.get(f"train/{name}/", rates.get("train/", []))}
        for name in old.get("guards", ())
    }
    if "ranks" in old:
        old["ranks"] = list(map(_with_loop_entries, old["ranks"]))
    return old


def _with_loop_entries(entries: Checkpoint) -> Checkpoint:
    """Move the loop's entries under one key, in a whole checkpoint or in one rank's differences."""
    loop = entries["loop"] = {
        new: entries.pop(key) for key, new in _MOVED.items() if key in entries
    }
    for name in loop.keys() & {"means", "epoch_means"}:
        loop[name] = {key: _total_and_weight(mean) for key, mean in loop[name].items()}
    if loop.get("epoch_start"):
        loop["epoch_start"].setdefault("tokens", loop["epoch_start"]["samples"])
    if "data" in loop:
        loop["data"].setdefault("fingerprints", {})
    for name in ("grad_clip", "max_bad_steps"):  # A hook's edit to these had no effect.
        entries.get("config_edits", {}).pop(name, None)
    return entries


def _total_and_weight(mean: dict[str, Any]) -> tuple[float, float]:
    unadded = zip(mean["values"], mean["weights"], strict=True)
    return mean["total"] + sum(float(value) * weight for value, weight in unadded), mean["weight"]


def _fill_in_entries(old: Checkpoint) -> None:
    old.setdefault("rewinds", [])
    for sums in old.get("frozen", {}).values():
        sums.update({key: [total] for key, total in sums.items()})
    if "config" in old:
        config = old["config"] = _LATER_OPTIONS | masked(old["config"])
        config["distributed"] = {"replicate": 1, "tensor_parallel": 1} | config["distributed"]
        config["schedules"] = {n: {"cooldown": None} | s for n, s in config["schedules"].items()}
    if "ledger" in old:
        old["ledger"] = {"spare": None, "milestone": None, "revised": (-1, 1)} | old["ledger"]
    if monitor := old.get("monitor"):
        old["monitor"] = {"latest": None, "by_validation": monitor["best"] is not None} | monitor
    for guard in old.get("guards", {}).values():
        guard["loss_level"] = guard.get("loss_level", {}) | {"recent": []}
    for optimizer in old.get("optimizers", {}).values():
        optimizer.setdefault("added", [])
        optimizer.setdefault("wrapped", {})
        optimizer |= {"unowned": {}, "more_schedulers": [], "scheduler_cuts": []}
    if "reporter" in old:
        old["reporter"]["row"] = {}
    if "facts" in old and "config" in old:
        samples, each = old["facts"]["samples_per_pass"], old["facts"]["global_batch"]
        steps = -(-samples // each) if samples and each else None
        old["data"] = {"steps_per_pass": old.get("data", {}).get("steps_per_pass", steps)}
        if "schedules" not in old:
            old["schedules"] = {"offset": 0.0, "curves": _curves(old)}
        old["schedules"] |= {"pace": 1.0, "edits": {}}


def _describe_run(old: Checkpoint) -> None:
    """Give an old run an identity.

    Its digests of the data are of another kind, so the first job to continue it is believed.
    """
    config = old.get("config", {})
    source = {"source": config["init_from"], "digest": None} if config.get("init_from") else None
    old["identity"] = {"stages": [], "init_from": source, _BEGUN_BEFORE_FORMAT_3: True}
    params = [
        n
        for optimizer in old.get("optimizers", {}).values()
        for names in optimizer["names"]
        for n in names
    ]
    held = [key.removeprefix("self.") for key in old if key.startswith("self.")]
    old["trained"] = [root for root in held if any(n.startswith(f"{root}.") for n in params)]

    def batches(metric: str | None) -> int | None:
        sets = config.get("validation", {}).items()
        return next((c["max_batches"] for n, c in sets if str(metric).startswith(f"{n}/")), None)

    if "monitor" in old:
        old["monitor"]["batches"] = batches(old["monitor"]["main"])
    for metric, top in old.get("ledger", {}).get("best", {}).items():
        for entry in top if batches(metric) else ():
            entry["batches"] = batches(metric)


def _curves(old: Checkpoint) -> dict[str, list[Any]]:
    """The lengths that each schedule's parts had in that run."""
    from treadle.optim.schedules import Curve  # Slow to import.

    names, facts, curves = [*LIMITS, "steps_per_epoch", "schedules"], old["facts"], {}
    with contextlib.suppress(ConfigError):  # The present run's lengths hold, if these are unknown.
        config = TrainConfig(**{name: old["config"][name] for name in names})
        steps = old["data"]["steps_per_pass"]
        length = RunLength(config, steps, facts["samples_per_pass"], facts["global_batch"])
        for name, schedule in config.schedules.items():
            curves[name] = [*Curve(name, schedule, length).parts, None]
    return curves


# Format 3 to 4

_EARLY_DEFAULTS = {
    "ema_warms_up": False,
    "init_from_ema": False,
    "read_ahead": True,
    "deals_batches": False,
    "refuses_idle": False,
}


def _from_format_3(old: Checkpoint) -> Checkpoint:
    for name in ("optimizers", "guards", "loop", "ranks", "identity"):
        if old.get(name) is None:
            old.pop(name, None)
    for optimizer in old.get("optimizers", {}).values():
        optimizer["is_edited"] = False
    for guard in old.get("guards", {}).values():
        guard.setdefault("bad", (0, 0.0))
    for entries in (old, *old.get("ranks", ())):
        entries.get("loop", {}).get("variables", {})["in_place"] = []
    if "identity" in old:
        identity = masked(old["identity"])  # More spellings count as secrets now.
        defaults = _EARLY_DEFAULTS.copy() if identity.pop(_BEGUN_BEFORE_FORMAT_3, False) else {}
        old["identity"] = identity | {"has_edits": False, "losses": {}, "defaults": defaults}
    return old


_STEPS = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}
