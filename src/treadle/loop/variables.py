"""The plain attributes that a run changes, on the trainer, its callbacks and its modules."""

import contextlib
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from treadle.checkpoint import attributes
from treadle.checkpoint.plain_values import SCALARS, NotPlainError, decode, encode, signature
from treadle.compute.modules import Modules
from treadle.secrets import is_secret
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot
from treadle.task import Task

#: An owner's name, and its attribute's.
Place = tuple[str, Any]
_NEVER = {*Task.__annotations__, *vars(nn.Module())}
_TREADLES = re.compile(r"_treadle|_\w*Trainer__")
_ABSENT = object()


class Variables:
    """A part that holds those values which steps or ending hooks have changed.

    What only `__init__` or a starting hook writes, such as a deadline, is theirs to write again.
    Nor is a value saved if it has only ever changed along with a *handle*: something of its owner's
    that cannot be saved, such as a file or a cache, which the value may say is there.
    """

    differs_by_rank = True

    def __init__(self, task: Task, modules: Modules) -> None:
        self._task, self._modules = task, modules
        self._saved: set[Place] = set()
        #: All that training steps have been seen to change, the keys of `state.extra` included.
        self.by_steps: set[Place] = set()
        #: What changed in each of this job's first two steps. That is scratch, and no handle.
        self._first_step: set[Place] = set()
        self._each_step: set[Place] = set()
        self._seen: dict[Place, object] = {}
        self._holding: tuple[set[Place], dict[str, dict[Any, Any]]] = set(), {}
        self.forget_changes()

    def _owners(self) -> dict[str, dict[Any, Any]]:
        task = self._task
        callbacks = attributes.named_callbacks(task.callbacks)
        owners: dict[str, Any] = {"self": task}
        owners |= {name: one for name, one in callbacks if not attributes.is_stateful(one)}
        for path, module in self._modules.submodules.items():
            if path[0] != "_" and not hasattr(type(module), "update_count"):  # Torchmetrics'.
                owners[f"self.{path}"] = module
        found = {name: getattr(owner, "__dict__", {}) for name, owner in owners.items()}
        return {name: own for name, own in found.items() if type(own) is dict} | {
            "extra": task.state.extra
        }

    def _values(self) -> dict[Place, Any]:
        found = {}
        for owner, own in self._owners().items():
            for name in own if owner == "extra" else own.keys() - _NEVER:
                if owner == "extra" or name[0] != "_" or _may_be_handle(name, own[name]):
                    found[owner, name] = own[name]
            if "_buffers" in own:
                found |= {(owner, f"_{n}"): x for n, x in torch_private.transient_buffers(own)}
        return found

    def forget_changes(self) -> None:
        """Follows a starting hook."""
        self._seen = {place: signature(value) for place, value in self._values().items()}

    def note_changes(self, steps_taken: int = 0) -> None:
        """Since the last call. `steps_taken` is the job's count, if steps have made them."""
        values, before = self._values(), self._seen
        self._seen = {place: signature(value) for place, value in values.items()}
        changed = {place for place, now in self._seen.items() if before.get(place, _ABSENT) != now}
        if steps_taken:
            self.by_steps |= changed
        if steps_taken == 1:
            self._first_step = changed
        elif steps_taken == 2:
            self._each_step = changed & self._first_step
        plain = {place for place in changed if _is_saved(place, values[place])}
        with_handles = {owner for owner, _ in changed - plain - self._each_step}
        self._saved |= {place for place in plain if place[0] not in with_handles}

    def state_dict(self) -> dict[str, Any]:
        self.note_changes()
        return {"values": self._encoded(self._saved), "by_steps": sorted(self.by_steps, key=str)}

    def _encoded(self, places: Collection[Place]) -> dict[Place, Any]:
        values, found = self._values(), {}
        for place in sorted(values.keys() & places, key=str):
            with contextlib.suppress(NotPlainError):
                found[place] = encode(values[place])
        return found

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved, self.by_steps = set(state["values"]), set(state["by_steps"])
        self._assign(state["values"])
        self.forget_changes()

    def _assign(self, encoded: Mapping[Place, Any]) -> None:
        owners = self._owners()
        for (owner, name), saved in encoded.items():
            if owner in owners and saved is _ABSENT:
                owners[owner].pop(name, None)
            elif owner in owners:
                owners[owner][name] = decode(saved, owners[owner].get(name), self._task.device)

    def snapshot(self) -> Snapshot:
        """Of every plain attribute, and not only of those that have changed so far."""
        before = self._values()
        encoded = self._encoded([place for place in before if _is_public(place)])
        signatures = {place: signature(before[place]) for place in encoded}
        known, saved, by_steps = set(before), set(self._saved), set(self.by_steps)
        changed_already = {place for place in encoded if self._seen.get(place) != signatures[place]}

        def restore() -> None:
            now = self._values()
            new = {p: _ABSENT for p in now.keys() - known if _is_saved(p, now[p])}
            other = [p for p in encoded if p not in now or signature(now[p]) != signatures[p]]
            self._assign(new | {place: encoded[place] for place in other})
            self._saved, self.by_steps = saved | changed_already, set(by_steps)
            self.forget_changes()

        return Snapshot().on_restore(restore)

    # Writes that are taken back, unless something else has since written there too

    @contextlib.contextmanager
    def noting_writes(self, places: Collection[Place] | None, undo: Snapshot) -> Iterator[None]:
        """Have `undo` take back what the block writes to these places, or to any."""
        if places is not None and not places:
            yield
            return
        values = self._values()
        chosen = values.keys() if places is None else values.keys() & places
        held = {p: _Held(values[p]) for p in chosen if p[0] == "extra" or _is_public(p)}
        try:
            yield
        finally:
            now = self._values()
            new = (now.keys() if places is None else now.keys() & places) - values.keys()
            written = {p: signature(now[p]) for p in now if p in held or p in new}
            undo.on_restore(self._take_back, held, written)

    def _take_back(self, held: Mapping[Place, "_Held"], written: Mapping[Place, Hashable]) -> None:
        now, owners = self._values(), self._owners()
        for place, left in written.items():
            owner, name = place
            if place not in now or signature(now[place]) != left:
                continue
            if place in held and held[place].signature != left:
                owners[owner][name] = held[place].restored(self._task.device)
            elif place not in held and (owner == "extra" or _is_saved(place, now[place])):
                del owners[owner][name]

    def hold_written_by_steps(self, undo: Snapshot) -> Snapshot:
        """Have `undo` put back what steps are known to write. It is quick enough for each step."""
        if self._holding[0] != self.by_steps:
            self._holding = set(self.by_steps), self._owners()
        places, owners = self._holding
        for owner, name in places:
            if name in owners.get(owner, ()) and (owner == "extra" or _is_public((owner, name))):
                undo.on_restore(self._put_back, owners[owner], name, _Held(owners[owner][name]))
        return undo

    def _put_back(self, owner: dict[Any, Any], name: Any, held: "_Held") -> None:
        owner[name] = held.restored(self._task.device)

    def lend(self, values: Mapping[Place, Any], extra: Mapping[Any, Any], undo: Snapshot) -> None:
        """Take a checkpoint's values, apart from its callbacks', until `undo` is restored."""
        values = {place: x for place, x in values.items() if not place[0].startswith("callbacks.")}
        with self.noting_writes({*values, *(("extra", key) for key in extra)}, undo):
            self._assign(values)
            self._task.state.extra.update(extra)


class _Held:
    """A value, with its contents where those are plain or a tensor's."""

    def __init__(self, value: Any) -> None:
        self._value, self.signature = value, signature(value)
        self._tensors = Snapshot(on_host=True)
        try:
            self._encoded = encode(value)
        except NotPlainError:
            self._encoded = _ABSENT
            self._tensors.values([value] if type(value) is Tensor and value.is_contiguous() else [])

    def restored(self, device: Any) -> Any:
        if signature(self._value) == self.signature:  # Another object has only taken its place.
            return self._value
        self._tensors.restore()
        return (
            self._value if self._encoded is _ABSENT else decode(self._encoded, self._value, device)
        )


def _may_be_handle(private_name: str, value: Any) -> bool:
    return type(value) not in SCALARS[1:] and not _TREADLES.match(private_name)


def _is_public(place: Place) -> bool:
    owner, name = place
    return owner != "extra" and name[0] != "_" and not is_secret(name, name)


def _is_saved(place: Place, value: Any) -> bool:
    with contextlib.suppress(NotPlainError):
        return _is_public(place) and encode(value) is not _ABSENT
    return False
