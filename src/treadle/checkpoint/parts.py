"""The one way in which a run's state is saved, restored and put back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.system.snapshot import Snapshot


class Part(Protocol):
    """It restores itself, and may keep the state that it is given.

    One whose state may differ between ranks sets `differs_by_rank`. One that can be put back in
    place, though its keys have changed, has a `snapshot` method.
    """

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class Parts:
    """Parts by name, which are loaded in their order. It is a part itself."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = dict(parts)

    def __or__(self, other: "Parts") -> "Parts":
        return Parts(self._parts | other._parts)

    def names(self) -> set[str]:
        return set(self._parts)

    def only(self, names: Collection[str]) -> "Parts":
        return Parts({name: part for name, part in self._parts.items() if name in names})

    def differing_by_rank(self) -> list[str]:
        return [name for name, part in self._parts.items() if getattr(part, "differs_by_rank", 0)]

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A part that `state` does not name stays as it is."""
        for name, part in self._parts.items():
            if name in state:
                part.load_state_dict(state[name])

    def snapshot(self) -> Snapshot:
        """As in `with parts.snapshot(): trial()`. Tensors wait in host memory."""
        snapshot = Snapshot(on_host=True)
        for part in reversed(self._parts.values()):
            if hasattr(part, "snapshot"):
                snapshot.on_restore(part.snapshot().restore)
            else:
                snapshot.state(part)
        return snapshot


@dataclass(frozen=True)
class Field:
    """One attribute of an object, as a part."""

    owner: Any
    name: str
    differs_by_rank: bool = False

    def state_dict(self) -> Any:
        return getattr(self.owner, self.name)

    def load_state_dict(self, state: Any) -> None:
        setattr(self.owner, self.name, state)
