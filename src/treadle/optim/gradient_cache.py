"""The update for a loss that compares all samples of a step, in the memory of one micro-batch."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from treadle.data import batches
from treadle.data.stream import Window
from treadle.distributed.collectives import gather_rows
from treadle.distributed.reducers import Losses, Totals
from treadle.errors import ConfigError
from treadle.optim.updater import MicroBatch, Updater
from treadle.system import seeding
from treadle.system.snapshot import Snapshot

#: What `embed` has made of one micro-batch. It is empty for a pass that only keeps pace.
Embeddings = tuple[Tensor, ...]


class CachingUpdater(Updater):
    """Gradient caching: embed, differentiate the joint loss by the embeddings, and embed again.

    Every rank computes the same joint loss, and takes the gradient of its own rows onward.
    """

    def update(self, window: Window) -> Totals:
        params = self.optimizer.trainable()
        self.zero_grad(params)
        losses = self._accumulate(self.split(window)[0])
        totals = self.reduce(window, params, losses, self.guard.loss_scale)
        if self.check(params, totals):
            self.unscale_and_clip(params, totals)
            self.step(window, totals)
        return totals

    def _accumulate(self, micro_batches: list[MicroBatch]) -> Losses:
        # The last one keeps its graph, and needs no second pass. FSDP can hold only one graph.
        repeated = len(micro_batches) - bool(micro_batches and not self.strategy.sharded)
        embedded = []
        for index, micro_batch in enumerate(micro_batches):
            with torch.set_grad_enabled(index >= repeated):
                embedded.append(self._embed(micro_batch, index))
        self.running = None
        self.meet()
        loss, gradients = self._differentiate(micro_batches, embedded)

        if repeated < len(micro_batches):
            self.running = micro_batches[-1]
            self._backward(embedded.pop(), gradients[-1], last=not repeated)
        del embedded
        with self._replaying() if repeated else contextlib.nullcontext():
            for index in range(repeated):
                again = self._embed(micro_batches[index], index)
                self._backward(again, gradients[index], last=index + 1 == repeated)
        return [] if loss is None else [(loss.detach(), 1 / self.world.size)]

    def _embed(self, micro_batch: MicroBatch, index: int) -> Embeddings:
        """With the same random numbers in both passes."""
        self.running = micro_batch
        if not micro_batch.weight:
            self.strategy.idle()
            return ()
        seeding.seed_all(self.own_seed(index), self.strategy.device)
        self.metrics.weight = micro_batch.weight
        batch = self.data.place(micro_batch.batch, keep=self.reuses_batches)
        with self.strategy.autocast():
            output = self.train_step(batch if torch.is_grad_enabled() else batches.clone(batch))
        found = tuple(output) if isinstance(output, tuple | list) else (output,)
        if not found or not all(isinstance(x, Tensor) and x.ndim for x in found):
            raise ConfigError(
                "embed must return a tensor or a tuple of them, each with a row for each sample, "
                f"but gave {batches.describe(output)}."
            )
        return found

    def _replaying(self) -> Snapshot:
        """The second pass finds the buffers as the first did, and leaves no trace."""
        after = Snapshot().tensors(self.modules.filled_buffers())
        after.attributes([(self.metrics, "pending")])
        self.metrics.pending = []
        self.buffers.restore()
        return after

    def _differentiate(
        self, micro_batches: list[MicroBatch], embedded: list[Embeddings]
    ) -> tuple[Tensor | None, list[list[Tensor | None]]]:
        """The joint loss, and its gradient for each of this rank's embeddings."""
        joined, places, weight = self._join(micro_batches, embedded)
        pending = self.metrics.pending or []
        pending[:] = [(name, value, own / weight) for name, value, own in pending]
        self.seed_update()
        self.metrics.weight = 1 / self.world.size
        loss = None
        if joined:
            assert self.phase.joint_loss is not None
            joint_loss = self.phase.joint_loss
            with self.strategy.autocast():
                # Copies, which it is free to normalise in place.
                loss = self.loss_of(self.strategy.wrap(lambda xs: joint_loss(*xs))(_copies(joined)))
            # Parameters of the loss itself, such as a temperature, get a share from each rank.
            self.backward(loss, self.guard.loss_scale / self.world.size, last=False)
        gradients = [
            [None if x.grad is None else x.grad[rows] for x, rows in zip(joined, own, strict=False)]
            for own in places
        ]
        return loss, gradients

    def _join(
        self, micro_batches: list[MicroBatch], embedded: list[Embeddings]
    ) -> tuple[list[Tensor], list[list[slice]], float]:
        """All ranks' rows in the order of one big batch, this rank's places, and the weight."""
        own = [
            (m.number, [len(x) for x in xs]) for m, xs in zip(micro_batches, embedded, strict=True)
        ]
        forms = {tuple((x.shape[1:], x.dtype) for x in xs) for xs in embedded if xs}
        everyones = self.world.gather((own, forms, sum(m.weight for m in micro_batches)))
        layouts, all_forms, weights = zip(*everyones, strict=True)
        if len(forms := set().union(*all_forms)) > 1:
            raise ConfigError(f"embed must give rows of one shape and dtype, but gave {forms}.")
        order = sorted(
            (number, rank, index)
            for rank, layout in enumerate(layouts)
            for index, (number, rows) in enumerate(layout)
            if rows
        )
        joined: list[Tensor] = []
        places: list[list[slice]] = [[] for _ in embedded]
        for column, (shape, dtype) in enumerate(next(iter(forms), ())):
            sizes = [[rows[column] if rows else 0 for _, rows in layout] for layout in layouts]
            none = torch.empty(0, *shape, dtype=dtype, device=self.strategy.device)
            ranks = [torch.cat([none, *(xs[column].detach() for xs in embedded if xs)])]
            if self.world.size > 1:
                ranks = gather_rows(ranks[0], list(map(sum, sizes)))
            parts = [
                rows.split(own_sizes or [0]) for rows, own_sizes in zip(ranks, sizes, strict=True)
            ]
            start = 0
            for _, rank, index in order:
                if rank == self.world.rank:
                    places[index].append(slice(start, start + sizes[rank][index]))
                start += sizes[rank][index]
            whole = torch.cat([parts[rank][index] for _, rank, index in order])
            joined.append(whole.requires_grad_(whole.is_floating_point() or whole.is_complex()))
        return joined, places, sum(weights) or 1.0

    def _backward(self, embeddings: Embeddings, gradients: list[Tensor | None], last: bool) -> None:
        """Through a scalar whose gradient by the embeddings is the cached one."""
        products = [
            (_wide(x) * _wide(gradient).conj()).sum().real
            for x, gradient in zip(embeddings, gradients, strict=True)
            if gradient is not None and x.requires_grad
        ]
        surrogate = sum(products[1:], products[0]) if products else None
        # The cached gradient has the reducer's factor in it already, and only one rank's share.
        self.backward(surrogate, self.world.size / self.reducer.divisor, last)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _wide(tensor: Any) -> Any:
    return tensor.float() if tensor.element_size() < 4 else tensor
