"""Changes to a config: those that hooks make during a run, and the user's between two runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from treadle.config.loading import leaves_of
from treadle.config.options import TrainConfig
from treadle.config.schema import convert, hints_of, to_plain

#: Options that are read once, when a call starts. Changing one later has no effect on that call.
READ_AT_START = (
    *("max_epochs", "max_steps", "max_samples", "max_time"),
    *("log_every", "validate_every", "save_every", "monitor", "mode", "top_k", "keep_last"),
    *("run_dir", "seed", "device", "strategy", "precision", "grad_scaler", "micro_batch"),
    *("grad_clip", "optimizer", "scheduler", "loggers", "progress"),
    *("compile", "channels_last", "matmul_precision", "deterministic"),
    *("local_dir", "upload_timeout", "keep_every", "max_tokens", "read_ahead"),
    *("global_batch", "drop_last_step", "save_frozen"),
)


def edited_options(config: TrainConfig, started_as: Mapping[str, Any]) -> dict[str, Any]:
    """The options that now differ from a plain copy of the config, as plain values."""
    return {name: now for name, now in to_plain(config).items() if now != started_as[name]}


def undo_edits(config: TrainConfig, earlier: Mapping[str, Any]) -> None:
    """Bring a config back to a plain copy of it."""
    apply_edits(config, to_plain(config), earlier)


def apply_edits(live: Any, before: Any, after: Any) -> Any:
    """Change `live` as `before` was changed into `after`, which are plain values.

    Where `live` differs from `before`, the user has chosen anew, and that choice stays. Sections
    are edited in place, since the loop and the user may hold them.
    """
    is_options = dataclasses.is_dataclass(live)
    is_section = is_options or isinstance(live, dict)
    if before == after:
        return live
    if not (is_section and isinstance(before, dict) and isinstance(after, dict)):
        return after if to_plain(live) == before else live
    entries = vars(live) if is_options else live
    for key in before.keys() - after.keys():
        if not is_options and to_plain(entries.get(key)) == before[key]:
            entries.pop(key, None)
    for key, value in after.items():
        if is_options and key not in entries:
            continue  # The trainer no longer has this option.
        edited = apply_edits(entries.get(key), before.get(key), value)
        if edited is not entries.get(key):
            entries[key] = convert(hints_of(type(live))[key], edited, key) if is_options else edited
    return live


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # An option that a later version added was no change of the user's.
    old = {".".join(path): leaf for path, leaf in leaves_of(before)}
    new = {".".join(path): leaf for path, leaf in leaves_of(now) if path[0] in before}
    return [
        f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and key not in ("run_dir", "resume", "local_dir")
    ]
