"""Which entries of a tuple are the model's inputs, where its signature leaves that open."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from treadle.compute.calling import Signature
from treadle.errors import ConfigError
from treadle.system import trees
from treadle.system.snapshot import Snapshot


class _CalledError(Exception):
    """Leaves a step as soon as it has shown how it calls the model."""


class TrainingCall:
    """How `train_step` calls the model on a training batch. It is looked at once, if need be."""

    def __init__(self) -> None:
        self._loader: Any = None
        #: The batch's length, and the place in it of each argument. None for one that is computed.
        self._found: tuple[int, list[int | None]] | None = None

    def inputs(
        self, parts: Sequence[Any], model: nn.Module, loader: Any, step: Callable[[Any], Any]
    ) -> Sequence[Any]:
        """For a batch with more entries than the model needs, though it could take more."""
        if loader is not self._loader:
            self._loader, self._found = loader, _trace(model, loader, step, parts)
        signature = Signature(model)
        needed, (length, places) = len(signature.required) or 1, self._found or (0, [])
        if len(parts) == length and len(places) <= needed:
            return parts[:needed]
        if (
            len(parts) <= length
            and places
            and all(n is not None and n < len(parts) for n in places)
        ):
            return [parts[n or 0] for n in places]
        raise ConfigError(
            f"predict cannot tell whether entry {len(parts) - 1} of a batch is a target, or the "
            f"model's '{(signature.positional or [])[needed]}'. Use dict batches, or define "
            "predict_step."
        )


def _first_batch(loader: Any) -> Any:
    if isinstance(loader, DataLoader):  # Its own workers may be in use.
        options: dict[str, Any] = {"batch_size": 2 if loader.batch_sampler else None}
        if not (loader.batch_sampler or isinstance(loader.dataset, IterableDataset)):
            options["sampler"] = loader.sampler
        loader = DataLoader(loader.dataset, collate_fn=loader.collate_fn, **options)
    return None if loader is None or isinstance(loader, Iterator) else next(iter(loader), None)


def _trace(
    model: nn.Module, loader: Any, step: Callable[[Any], Any], like: Sequence[Any]
) -> tuple[int, list[int | None]] | None:
    device = next((x.device for x in like if isinstance(x, Tensor)), torch.device("cpu"))
    names, given = Signature(model).positional or [], []

    def stop(_: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given.extend([*arguments, *(options.get(name) for name in names[len(arguments) :])])
        raise _CalledError

    with (
        Snapshot().generators(device),
        model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True),
    ):
        batch = trees.map_tensors(lambda x: x.to(device), _first_batch(loader))
        if not isinstance(batch, list | tuple):
            return None
        with contextlib.suppress(Exception):  # It may need what only a fit sets up.
            step(batch)
    while given and not any(isinstance(x, Tensor) for x in trees.leaves(given[-1])):
        given.pop()
    places = [next((n for n, part in enumerate(batch) if part is x), None) for x in given]
    return (len(batch), places) if given else None
