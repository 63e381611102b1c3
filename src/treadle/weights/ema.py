"""An exponential moving average of a module's weights."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from treadle.config.options import EmaConfig
from treadle.distributed.stand_ins import Omitted, realised
from treadle.model.copies import move_towards
from treadle.model.modules import checksums, is_frozen, unfolded
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import is_sharded, local

Place = tuple[nn.Module, str]
_ITERATIONS = 30


class _Entry(NamedTuple):
    average: Tensor
    #: Where the live tensor is. A forward may put a new one in a buffer's place.
    module: nn.Module
    key: str
    #: A tensor that is not averaged is copied.
    averaged: bool
    #: The live tensor, if it is a parameter. Pruning moves that to another key.
    param: Tensor | None


class Ema:
    """Averages `part`, which is `model` or one of its submodules. Keys are the model's.

    A parameter that has never trained is its own average, and is not copied.
    """

    def __init__(
        self, config: EmaConfig, model: nn.Module, part: nn.Module, warms_up: bool
    ) -> None:
        """`warms_up` holds unless the config says."""
        self._config, self._part, self._warms_up = config, part, warms_up
        self._prefix = next(name for name, module in model.named_modules() if module is part)
        self.updates = 0
        self._restart()

    def on_weights_loaded(self) -> None:
        self._restart()

    def follow_model(self) -> None:
        """Take in the model's new parameters, and keep the averages of the others."""
        self._restart(keeping=list(self._entries.values()))

    def follow_thawed(self) -> None:
        """Begin to average parameters that have been thawed, before they first train."""
        if any([param.requires_grad for _, _, param in self._frozen]):
            self.follow_model()

    def _restart(
        self,
        only: Collection[str] | None = None,
        keeping: Iterable[_Entry] = (),
        trained: Container[int] = (),
    ) -> None:
        """Begin from the live weights. A buffer that is still to be filled is left to itself.

        `trained` has the ids of frozen parameters that need an average all the same.
        """
        kept = {
            id(old.param) if old.param is not None else (old.module, old.key): old
            for old in keeping
        }
        self._entries: dict[int, _Entry] = {}
        self._weights: dict[str, Tensor] = {}
        self._frozen: list[tuple[nn.Module, str, Tensor]] = []
        for path, module in self._part.named_modules(prefix=self._prefix, remove_duplicate=False):
            params = dict(module.named_parameters(recurse=False, remove_duplicate=False))
            for key in [*params, *torch_private.buffer_names(module)]:
                name, tensor = f"{path}.{key}" if path else key, getattr(module, key)
                if tensor is None or not tensor.numel() or (only and name not in only):
                    continue
                old = kept.get(id(tensor)) or kept.get((module, key))
                if is_frozen(module, tensor) and not (old or id(tensor) in trained):
                    self._frozen.append((module, key, tensor))
                    self._weights[name] = tensor
                    continue
                if id(tensor) not in self._entries:
                    entry = self._entry(module, key, key not in params)
                    if old and old.average.shape == tensor.shape:
                        entry = entry._replace(average=old.average)
                    self._entries[id(tensor)] = entry
                self._weights[name] = self._entries[id(tensor)].average

    def _entry(self, module: nn.Module, key: str, is_buffer: bool) -> _Entry:
        live = getattr(module, key)
        averaged = (live.is_floating_point() or live.is_complex()) and (
            not is_buffer or (self._config.buffers == "average" and _is_statistic(module, key))
        )
        # In 16 bits, a small step towards the weights would round to nothing.
        dtype = torch.promote_types(live.dtype, torch.float32) if averaged else live.dtype
        average = live.detach().to(dtype, copy=True)
        return _Entry(average, module, key, averaged, None if is_buffer else live)

    def _pairs(self) -> list[tuple[Tensor, Tensor, bool]]:
        """Pruning renames tensors and a quantisation observer resizes them, and this follows."""
        pairs = []
        for average, module, key, averaged, param in self._entries.values():
            live = getattr(module, key, None)
            if (
                live is None
                or live.shape != average.shape
                or (param is not None and live is not param)
            ):
                self.follow_model()
                return self._pairs()
            pairs.append((local(average), local(live), averaged))
        return pairs

    def weights(self) -> dict[str, Tensor]:
        """The averages, by their keys in the model's state dict. Tied weights share one."""
        if any(getattr(module, key, None) is not param for module, key, param in self._frozen):
            self.follow_model()
        self._pairs()
        fit_spectral_norms({(e.module, e.key): e.average for e in self._entries.values()})
        return self._weights

    def follows(self, params: Iterable[Tensor]) -> bool:
        self.follow_thawed()  # The step itself may have thawed some.
        return not self._entries.keys().isdisjoint(map(id, params))

    @torch.no_grad()
    def after_update(self, step: int, batch: int, samples: int) -> None:
        """Follow an update on `batch` samples, which `step` and `samples` already include."""
        config, pull = self._config, 1.0
        if step > config.start:
            is_due = (self.updates + 1) % config.every == 0
            pull = 1 - self._decay(batch, samples) ** config.every if is_due else 0.0
            self.updates += 1
        if pull:
            move_towards(self._pairs(), pull)

    def _decay(self, batch: int, samples: int) -> float:
        config = self._config
        if config.half_life is None:
            decay = 0.999 if config.decay is None else config.decay
        else:
            ramp = config.rampup * samples if config.rampup else config.half_life
            decay = 0.5 ** (batch / max(min(config.half_life, ramp), 1e-8))
        usual = (self._warms_up and not config.rampup) or config.start > 0
        if usual if config.warmup is None else config.warmup:
            decay = min(decay, (2 + self.updates) / (11 + self.updates))
        return decay

    def copy_back(self) -> None:
        self.weights()
        self._copy_back()

    @torch.no_grad()
    def _copy_back(self) -> None:
        for average, live, _ in self._pairs():
            live.copy_(average)

    def apply(self) -> Snapshot:
        """Put the average into the module itself. The snapshot has the live weights.

        What a hook writes to a buffer meanwhile stays, and becomes the average's value too.
        """
        modes = unfolded(self._part)
        self.weights()
        entries = list(self._entries.values())
        live = Snapshot().tensors([(entry.module, entry.key) for entry in entries])
        self._copy_back()
        return (
            Snapshot().on_restore(modes.restore).on_restore(_restore_keeping_writes, live, entries)
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self.weights().items()}

    def snapshot(self) -> Snapshot:
        """This snapshot goes by key, since a hook may put a new layer under an old name."""
        weights, averages = self.weights(), [entry.average for entry in self._entries.values()]
        frozen = self._frozen_ids()
        state = {name: Omitted([]) if id(x) in frozen else x for name, x in weights.items()}
        return Snapshot(on_host=True).on_restore(self.load_state_dict, state).values(averages)

    def _frozen_ids(self) -> set[int]:
        return {id(param) for _, _, param in self._frozen}

    @torch.no_grad()
    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        self._restart(only=weights)  # Restoring the model may have filled a buffer.
        saved = [name for name in self._weights if not isinstance(weights[name], Omitted)]

        def value_of(name: str) -> Tensor:
            return local(realised(weights[name], self._weights[name]))

        ids = self._frozen_ids()
        frozen = {name: self._weights[name] for name in saved if id(self._weights[name]) in ids}
        # A parameter that was frozen in the course of the run has an average of its own.
        trained = {id(x) for n, x in frozen.items() if not local(x).equal(value_of(n).to(local(x)))}
        if trained:
            self._restart(only=weights, trained=trained)
        for name in saved:
            if name not in frozen or id(frozen[name]) in trained:
                local(self._weights[name]).copy_(value_of(name))


@torch.no_grad()
def _restore_keeping_writes(live: Snapshot, entries: list[_Entry]) -> None:
    buffers = [(e, getattr(e.module, e.key)) for e in entries if e.param is None]
    buffers = [(e, now) for e, now in buffers if now is not None and now.shape == e.average.shape]
    sums = checksums(x for e, now in buffers for x in (now, e.average.to(now.dtype)))
    pairs = zip(buffers, sums[::2], sums[1::2], strict=False)
    written = [
        (entry, now.clone()) for (entry, now), current, applied in pairs if current != applied
    ]
    live.restore()
    for entry, values in written:
        entry.average.copy_(values)
        getattr(entry.module, entry.key).copy_(values)


def _is_statistic(module: nn.Module, key: str) -> bool:
    """A pruning mask is none, and an observer's ranges begin at infinity."""
    return not key.endswith("_mask") and ".quantization." not in type(module).__module__


def _normalised(places: Mapping[Place, Tensor]) -> Iterator[tuple[Place, Place, Place, int]]:
    """Find each weight under spectral norm, with its two vectors and its output's axis.

    Torch has an old way and a new way of keeping them.
    """
    for module, key in places:
        name = key.removesuffix("_orig")
        if name != key and (module, f"{name}_u") in places:
            transposed = getattr(module, "transposed", False)
            yield (module, key), (module, f"{name}_u"), (module, f"{name}_v"), int(transposed)
        elif isinstance(module, parametrize.ParametrizationList):
            first: Any = module[0]
            if (first, "_u") in places:
                yield (module, key), (first, "_u"), (first, "_v"), first.dim


@torch.no_grad()
def fit_spectral_norms(averages: Mapping[Place, Tensor]) -> None:
    """Fit the vectors to the averaged weights.

    The power iteration starts from the live vectors, so doing it again changes nothing.
    """
    for weight, left, right, axis in _normalised(averages):
        if is_sharded(averages[weight]) or right not in averages:
            continue
        matrix = averages[weight].movedim(axis, 0).flatten(1)
        u = getattr(*left).to(matrix.dtype)
        for _ in range(_ITERATIONS):
            v = F.normalize(matrix.mH @ u, dim=0)
            u = F.normalize(matrix @ v, dim=0)
        averages[left].copy_(u)
        averages[right].copy_(v)
