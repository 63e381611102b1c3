"""The keys of a state dict: the parts that they name, and the wrappers that they pass through."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from treadle.distributed.stored import Omitted, Stored

State = Mapping[str, Any]
# What DDP, compile, activation checkpointing and the first FSDP put into a module's path.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def holds_tensors(state: Any) -> bool:
    return isinstance(state, dict) and any(
        isinstance(value, Tensor | Stored | Omitted) for value in state.values()
    )


def head_of(key: str) -> str:
    """The path of the key's module, with its last dot."""
    return key[: key.rfind(".") + 1]


def unwrapped(key: str) -> str:
    *path, name = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), name])


def moved(state: State, new_head: Callable[[str], str | None]) -> dict[str, Any]:
    """A copy with each module, and its version, under another path. None leaves it out."""

    def renamed(entries: State) -> "OrderedDict[str, Any]":
        heads = {key: new_head(head_of(key)) for key in entries}
        return OrderedDict(
            (head + key.rpartition(".")[2], entries[key])
            for key, head in heads.items()
            if head is not None
        )

    copy: Any = renamed(state)
    if versions := getattr(state, "_metadata", None):
        by_head = renamed({f"{path}." * bool(path): own for path, own in versions.items()})
        copy._metadata = OrderedDict((head.rstrip("."), own) for head, own in by_head.items())
    return copy  # type: ignore[no-any-return]


def within(state: State, path: str) -> dict[str, Any]:
    """A submodule's own state dict."""
    start = f"{path}."
    if not any(key.startswith(start) for key in state):
        state = moved(state, unwrapped)
    return moved(state, lambda head: head.removeprefix(start) if head.startswith(start) else None)


def children(state: State) -> list[str]:
    return list(dict.fromkeys(key.partition(".")[0] for key in state if "." in key))


def wrapped_like(state: State, keys: Collection[str], paths: Collection[str]) -> dict[str, Any]:
    """With the wrappers that a model's `keys` show. `paths` are those of all its modules."""
    own = set(map(head_of, keys))
    by_plain = {unwrapped(head): head for head in sorted(own, key=len, reverse=True)}

    def new_head(head: str) -> str:
        plain = unwrapped(head)
        usual = head if head.rstrip(".") in paths else plain
        return head if head in own else by_plain.get(plain, usual)

    found = moved(state, new_head)
    return found if len(found) == len(state) else moved(state, lambda head: head)


def matching_part(saved: State, own: State, base: str = "") -> State:
    """The part of `saved` that fits `own` best, such as a GAN's generator, if just one does.

    `base` is the path in `own` under which all of `saved` may belong instead.
    """
    shapes = {unwrapped(key): getattr(value, "shape", None) for key, value in own.items()}
    if shapes.keys() & set(map(unwrapped, saved)):
        return saved

    def fit(part: State) -> tuple[int, int]:
        fitting = sum(
            (plain := unwrapped(key)) in shapes
            and (isinstance(value, Omitted) or getattr(value, "shape", None) == shapes[plain])
            for key, value in part.items()
        )
        return fitting, fitting == len(part)

    paths = {".".join(key.split(".")[:-1][:depth]) for key in saved for depth in (1, 2, 3)}
    # Of a part and the same part without its wrapper, the first will do.
    parts = {unwrapped(f"{path}."): path for path in sorted(paths - {""}, reverse=True)}
    found: list[State] = [within(saved, path) for path in parts.values()]
    found += [moved(saved, lambda head: f"{base}.{head}")] if base else []
    fits = list(map(fit, found))
    best = max(fits, default=(0, 0))
    return found[fits.index(best)] if best[0] and fits.count(best) == 1 else saved
