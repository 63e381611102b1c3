"""Keeps what is trained in training mode."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor, nn

from treadle.compute.modules import Modules, is_training, set_modes


class Modes:
    """`networks` are trained as wholes: the model, its networks if it has phases, and the like.

    `from_pretrained` leaves a part in eval mode without its user having asked for that. Such a
    part is in training mode just while it is trained, unless a hook gives it a mode of its own.
    """

    def __init__(
        self,
        modules: Modules,
        networks: Sequence[nn.Module],
        optimised: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._modules, self._optimised = modules, optimised
        self._networks = [one for one in networks if list(one.children()) or not _is_norm(one)]
        self._pretrained = [part for one in networks for part in _pretrained_in_eval(one)]
        for module in self._trained([*self._networks, *self._pretrained]):
            if not is_training(module):
                module.train()

    def _trained(self, modules: Sequence[nn.Module]) -> list[nn.Module]:
        own = {id(param) for param in self._optimised() if param.requires_grad} if modules else {0}
        return [one for one in modules if not own.isdisjoint(map(id, one.parameters()))]

    def before_starting_hook(self) -> Callable[[], None]:
        """Returns what is to follow it. It may freeze or thaw a pretrained part."""
        trained = self._trained(self._pretrained)
        usual = [
            (one, one.training) for one in self._pretrained if one.training == (one in trained)
        ]

        def follow() -> None:
            trained = self._trained(self._pretrained)
            for part, before in usual:
                if part.training == before != (part in trained):
                    part.train(not before)

        return follow

    def before_other_hook(self) -> Callable[[], None]:
        """It may switch a whole network to eval mode for a look at it, and leave it so."""
        modes = [(module, is_training(module)) for module in self._modules.submodules.values()]
        awake = [one for one in self._networks if is_training(one)]

        def follow() -> None:
            for network in self._trained([one for one in awake if not one.training]):
                inner = set(network.modules())
                set_modes([(module, mode) for module, mode in modes if module in inner])

        return follow


def _is_norm(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")


def _pretrained_in_eval(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost such parts."""
    for child in module.children() if is_training(module) else ():
        if not is_training(child) and hasattr(type(child), "from_pretrained"):
            yield child
        yield from _pretrained_in_eval(child)
