"""Calling the user's functions: which of a batch's entries they get, and advice if they fail."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from treadle.errors import ConfigError, listing
from treadle.system import devices

_BACKWARD_ADVICE = "Treadle: return the loss without calling backward, and detach what you keep."
_TWICE_ADVICE = "Treadle: declare Phase(..., double_backward=True), and that phase runs eagerly."
_CUBLAS_ADVICE = (
    "Treadle: it sets that variable, but this torch reads it at the process's first matrix "
    "product. Set it in the shell."
)
_DETERMINISM_ADVICE = (
    'Treadle: for a loss, pass reduction="none" and take the mean yourself. Otherwise set '
    "deterministic: warn, which lets such an operation run."
)
_OOM_ADVICE = (
    "set micro_batch to run each batch in slices, on_oom: split to find that size "
    "automatically, or on_oom: skip to drop such steps."
)


class Signature:
    """The parameters of a function, or of a module's forward."""

    def __init__(self, function: Callable[..., Any]) -> None:
        target = function.forward if isinstance(function, nn.Module) else function
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except ValueError:  # Some built-ins do not tell.
            parameters = []
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        #: The names that can be given by position. This is None if there is no telling, or no
        #: limit.
        self.positional: list[str] | None = [p.name for p in named if p.kind != p.KEYWORD_ONLY]
        if not parameters or any(p.kind is p.VAR_POSITIONAL for p in parameters):
            self.positional = None
        self._defaults = [p.default for p in named]
        self.open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def refuse_optional(self, place: int) -> None:
        """A batch's entry is no certain target, if the model could take it, as it could a mask."""
        if place < len(self.positional or ()) and self._defaults[place] is None:
            raise ConfigError(
                f"predict cannot tell whether entry {place} of a batch is a target, or the model's "
                f"'{self.names[place]}'. Use dict batches, or define predict_step(self, batch)."
            )

    def call(self, function: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        """Call the function with the inputs by name where the names fit, and otherwise in order."""
        fits = self.open_ended or set(inputs) <= set(self.names)
        if fits and set(self.required) <= set(inputs):
            return function(**inputs)
        if self.names and not len(self.required) <= len(inputs) <= len(self.names):
            raise ConfigError(
                f"the model takes {listing(self.names)}, but the batch offers {listing(inputs)}. "
                "Rename the batch's keys, or set input_keys."
            )
        return function(*inputs.values())

    def select(self, keys: Iterable[str]) -> list[str]:
        """The keys that it names, if those are enough for a call. Otherwise none."""
        named = [key for key in keys if key in self.names]
        return named if set(self.required) <= set(named) else []

    def call_with_its_keys(self, function: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        """Leave out the entries that it has no use for, if the rest are enough."""
        keys = [] if self.open_ended else self.select(inputs)
        return self.call(function, {key: inputs[key] for key in keys or inputs})


class Signatures:
    """Remembers them, since reading one takes as long as a small model's forward pass."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Any, Signature]] = {}

    def of(self, role: str, function: Callable[..., Any]) -> Signature:
        """The signature of the function that plays this role now."""
        if torch.compiler.is_compiling():  # Filling the cache would force a second graph.
            return Signature(function)
        if role not in self._known or self._known[role][0] != function:
            self._known[role] = function, Signature(function)
        return self._known[role][1]


def inherits(method: Any, base: type) -> bool:
    """Whether a bound method is that of `base`, and no override."""
    function = getattr(method, "__func__", None)
    return function is not None and function is getattr(base, function.__name__, None)


def pick(batch: Mapping[str, Any], keys: Iterable[str], option: str) -> dict[str, Any]:
    if missing := [key for key in keys if key not in batch]:
        raise ConfigError(
            f"the batch has no key '{missing[0]}'. It has: {listing(batch, 20)}. Set {option}."
        )
    return {key: batch[key] for key in keys}


def check_loss(function: Any, given: Any) -> None:
    """`given` is what the user passed, which may pair the function with a weight."""
    if isinstance(function, type) or not callable(function):
        raise ConfigError(f"a loss must be a function or an instance, not {given!r}.")


def loss_and_terms(value: Any, source: str) -> tuple[Any, dict[str, Any]]:
    """A loss may come in a dict, with terms to log."""
    if not isinstance(value, Mapping):
        return value, {}
    if "loss" not in value:
        raise ConfigError(f"{source} returned a dict without 'loss'. It has: {listing(value)}.")
    return value["loss"], {str(name): term for name, term in value.items() if name != "loss"}


def named_functions(given: Any, what: str) -> dict[str, Any]:
    """Name the functions in a dict or a list, or a single function."""
    if given is None:
        return {}
    if isinstance(given, Mapping | nn.ModuleDict) and not hasattr(given, "compute"):
        named = {str(name): function for name, function in given.items()}
    elif hasattr(given, "compute") and hasattr(given, "keys"):
        named = {"": given}  # A collection names its own results.
    else:
        functions = given if isinstance(given, list | tuple) else [given]
        named = {getattr(f, "__name__", type(f).__name__).lower(): f for f in functions}
        if len(named) < len(functions):
            raise ConfigError(f"two of the {what} have the same name. Pass them as a dict.")
    for name, function in named.items():
        if isinstance(function, type | str) or name == "loss":
            raise ConfigError(
                f"{what} must be functions or instances with names other than 'loss', but "
                f"'{name}' is {function!r}."
            )
    return named


def advise(error: BaseException, compiled: bool, for_memory: str = _OOM_ADVICE) -> None:
    """Add any known remedy to a step's exception, which keeps its identity, type and traceback."""
    if devices.is_out_of_memory(error):
        advice = f"Treadle: {for_memory}"
    elif "CUBLAS_WORKSPACE_CONFIG" in str(error):
        advice = _CUBLAS_ADVICE
    elif "does not have a deterministic implementation" in str(error):
        advice = _DETERMINISM_ADVICE
    elif compiled and "double backward" in str(error):
        advice = _TWICE_ADVICE
    elif "backward through the graph a second time" in str(error):
        advice = _BACKWARD_ADVICE
    else:
        return
    if advice not in str(error):
        error.args = (f"{error}\n{advice}".strip(),)
