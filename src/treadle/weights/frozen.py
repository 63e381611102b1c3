"""`save_frozen: false`: a checkpoint has only the checksums of parameters that never trained."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from treadle.distributed.collectives import checksum
from treadle.distributed.stand_ins import Omitted
from treadle.distributed.world import World
from treadle.model import copies
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import local
from treadle.weights.state_dicts import checksums_of, unwrapped_key

#: A frozen tensor with fewer numbers is saved, since it may be a new layer with random values.
FEWEST_LEFT_OUT = 2**16


class FrozenParameters:
    """`roots` are the modules by their keys in a checkpoint, as they are before it is restored."""

    def __init__(self, roots: Mapping[str, nn.Module], world: World) -> None:
        self._world = world
        #: Each parameter with the checksum that this rank's share began with, by root and name.
        self._began = {
            (root, unwrapped_key(name)): (param, int(checksum(local(param))))
            for root, module in roots.items()
            for name, param in module.named_parameters(remove_duplicate=False)
            # Beside a head that it trains, peft keeps the one that was drawn at random.
            if param.numel() >= FEWEST_LEFT_OUT and ".original_module." not in name
        }
        #: A second model's parameter can be left out only while the model still has its value.
        self._originals = {
            id(copied): id(live)
            for copy in copies.among(roots.values())
            for _, copied, live in copy.named_pairs()
        }
        self._whole: dict[int, list[int]] = {}
        #: What `unchanged` gave before a hook, while the state from before it is being saved.
        self.as_before: set[int] | None = None
        #: The parameters that a rewind may need as they began, and those of them that are still
        #: frozen.
        self._uncopied = {param for param, _ in self._began.values()}
        self._cold = {param for param in self._uncopied if not param.requires_grad}
        self._thawed = Snapshot(on_host=True)

    def copy_thawed(self) -> None:
        """Copy thawed parameters before they train, since the checkpoints so far lack them."""
        if thawed := [param for param in self._cold if param.requires_grad]:
            self._thawed.values(thawed)
            self._uncopied.difference_update(thawed)
        self._cold = {param for param in self._uncopied if not param.requires_grad}

    def put_back_thawed(self) -> None:
        self._thawed.restore()

    def resume(self, saved: Mapping[str, Any]) -> None:
        """What the checkpoint holds has trained, even if this process has it already."""
        left_out = saved.get("frozen", {})
        names = {(root, unwrapped_key(key)) for root in left_out for key in left_out[root]}
        self._began = {name: entry for name, entry in self._began.items() if name in names}

    def unchanged(self, alone: bool = False) -> set[int]:
        """The ids of the parameters that a checkpoint would leave out now."""
        changed = [
            param.requires_grad or int(checksum(local(param))) != began
            for param, began in self._began.values()
        ]
        anywhere = changed if alone else self._world.max(changed)
        params = [param for param, _ in self._began.values()]
        same = {id(param) for param, moved in zip(params, anywhere, strict=True) if not moved}
        same = {identity for identity in same if self._originals.get(identity, identity) in same}
        for param in params:
            if id(param) in same and id(param) not in self._whole:
                self._whole[id(param)] = checksums_of(param)
        return same

    def leave_out(self, checkpoint: dict[str, Any], alone: bool) -> None:
        same = self.unchanged(alone) if self.as_before is None else self.as_before
        frozen: dict[str, dict[str, list[int]]] = {}
        keys = {
            (r, unwrapped_key(k)): k
            for r in {r for r, _ in self._began}
            for k in checkpoint.get(r, ())
        }
        for name, (param, _) in self._began.items():
            if name in keys and id(param) in same:
                frozen.setdefault(name[0], {})[keys[name]] = self._whole[id(param)]
        for state, key, _ in _places(checkpoint, frozen):
            state.pop(key, None)
        checkpoint["frozen"] = frozen


def mark_omitted(checkpoint: dict[str, Any]) -> None:
    for state, key, total in _places(checkpoint, checkpoint.get("frozen", {})):
        state[key] = Omitted(total)


def _places(
    checkpoint: Mapping[str, Any], frozen: Mapping[str, Mapping[str, list[int]]]
) -> list[tuple[dict[str, Any], str, list[int]]]:
    return [
        (checkpoint[copy], key, total)
        for root, sums in frozen.items()
        for copy in (("model", "model_in_training", "ema") if root == "model" else (root,))
        if checkpoint.get(copy) is not None
        for key, total in sums.items()
    ]
