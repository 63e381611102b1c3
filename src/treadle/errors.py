"""Treadle's exceptions, and helpers that word them."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

from treadle.secrets import masked


class TreadleError(Exception):
    """The base of every error that Treadle raises itself."""

    def __str__(self) -> str:
        return str(masked(super().__str__()))


class ConfigError(TreadleError):
    """An option, a loader or a step's result is not what the run needs."""


class CheckpointError(TreadleError):
    """A checkpoint or a run folder cannot be written, read or used."""


class DivergedError(TreadleError):
    """Training has stopped making valid updates."""


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.65):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {listing(by_lower.values(), 50)}."


def listing(names: Iterable[object], most: int = 8) -> str:
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return (", ".join(words[:most]) or "nothing") + rest


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ConfigError(
            f"this needs {package}, which is in the extra treadle[{extra}]: pip install {package}"
        ) from error


def annotate(error: BaseException, place: str, state_is_whole: bool) -> None:
    """Say where in the run a user's exception arose. It stays the same object, with its text."""
    vars(error).setdefault("__notes__", []).append(f"Treadle: raised {place}.")
    vars(error)["_treadle_whole"] = state_is_whole


def ending_of(error: BaseException | None) -> str:
    """Whether a fit has finished, failed or been killed. A pruned trial has finished."""
    if error is None or any(c.__name__ in ("TrialPruned", "Restart") for c in type(error).__mro__):
        return "finished"
    return "failed" if isinstance(error, Exception) else "killed"


def left_state_whole(error: BaseException) -> bool | None:
    """Whether the run's state was whole when the error arose.

    Returns None if the error has not been annotated.
    """
    return vars(error).get("_treadle_whole")
