"""A `Gradient` for a loss that compares all samples of a step, in one micro-batch's memory."""

import itertools
from typing import Any

import torch
from torch import Tensor

from treadle.data import batches
from treadle.data.by_length import sorted_back
from treadle.data.stream import Window
from treadle.distributed.collectives import gather_rows
from treadle.engine.loss import MicroBatch, read_output
from treadle.engine.step import Passes, PhaseContext
from treadle.errors import ConfigError
from treadle.features.oom import check_other_ranks
from treadle.model.signatures import advise
from treadle.system.snapshot import Snapshot

#: What `embed` has made of one micro-batch. It is empty for a pass that only keeps pace.
Embeddings = tuple[Tensor, ...]


class CacheEmbeddings:
    """Gradient caching: embed, differentiate the joint loss by the embeddings, and embed again.

    Every rank computes the same joint loss, and takes the gradient of its own rows onward.
    """

    def __init__(self, context: PhaseContext) -> None:
        phase, strategy = context.phase, context.strategy
        joint_loss = phase.joint_loss
        assert phase.embed is not None and joint_loss is not None
        self._context, self._strategy, self._world = context, strategy, strategy.world.data
        self._embed_step = strategy.wrap(phase.embed)
        self._loss_step = strategy.wrap(lambda columns: joint_loss(*columns))

    def __call__(self, window: Window) -> Passes:
        context = self._context
        micro_batches, _, tally, self._is_whole = context.batcher.split(
            window, context.guard.loss_scale
        )
        try:
            return self._accumulate(micro_batches, tally)
        except (RuntimeError, MemoryError) as error:
            advise(error, context.config.compile is True)
            raise

    def _accumulate(self, micro_batches: list[MicroBatch], tally: dict[str, float]) -> Passes:
        context, capture, share = self._context, self._context.metrics.capture, 1 / self._world.size
        # The last one keeps its graph, and needs no second pass. FSDP can hold only one graph.
        repeated = len(micro_batches) - bool(micro_batches and not self._strategy.sharded)
        embedded: list[Embeddings] = []
        logs = []
        for index, micro_batch in enumerate(micro_batches):
            with torch.set_grad_enabled(index >= repeated), capture() as logged:
                embedded.append(self._embed(micro_batch))
            logs += [(name, value, micro_batch.weight) for name, value in logged]
        if context.config.on_oom != "raise":
            check_other_ranks(self._world)

        joined, places, samples, weight = self._join(micro_batches, embedded)
        with capture() as logged:
            loss = self._differentiate(joined, samples)
        weighted = [(name, value, count / weight, False) for name, value, count in logs]
        weighted += [(name, getattr(x, "value", x), share, False) for name, x in logged]
        gradients = [
            [
                None if x.grad is None else x.grad[rows]
                for x, rows in zip(joined, own_rows, strict=False)
            ]
            for own_rows in places
        ]

        if repeated < len(micro_batches):
            self._backward(embedded[-1], gradients[-1], last=not repeated)
        del embedded, joined
        if repeated:
            self._embed_again(micro_batches[:repeated], gradients)
        losses = [] if loss is None else [(loss.detach(), share)]
        return Passes(losses, weighted, context.guard.loss_scale, tally)

    def _embed(self, micro_batch: MicroBatch) -> Embeddings:
        """Embed a micro-batch, with the same random numbers in both passes."""
        if not micro_batch.weight:
            self._strategy.idle()
            return ()
        self._context.seeds.seed_pass(micro_batch.place)
        batch = self._context.batcher.place(micro_batch.batch)
        with self._strategy.autocast():
            output = self._embed_step(batch if torch.is_grad_enabled() else batches.clone(batch))
        columns = tuple(output) if isinstance(output, tuple | list) else (output,)
        if not columns or not all(isinstance(x, Tensor) and x.ndim for x in columns):
            raise ConfigError(
                "embed must return a tensor or a tuple of them, each with a row for each sample, "
                f"but gave {batches.describe(output)}."
            )
        is_stacked = len(columns) == 1 and micro_batch.samples not in (0, len(columns[0]))
        if is_stacked and micro_batch.is_guess and not self._is_whole:
            raise ConfigError(
                f"embed gave {len(columns[0])} rows for {micro_batch.samples:.0f} samples, and the "
                "step has several pieces, whose rows joint_loss would pair wrongly. Return a "
                "tensor for each view, as with `.chunk(2)`."
            )
        return columns

    def _embed_again(
        self, micro_batches: list[MicroBatch], gradients: list[list[Tensor | None]]
    ) -> None:
        """The second pass finds the buffers as the first did, and leaves no trace."""
        buffers = self._strategy.modules.filled_buffers()
        with Snapshot().tensors(buffers), self._context.metrics.capture():
            self._context.buffers.restore()
            for index, micro_batch in enumerate(micro_batches):
                last = index + 1 == len(micro_batches)
                self._backward(self._embed(micro_batch), gradients[index], last)

    def _differentiate(self, joined: list[Tensor], samples: list[tuple[int, int]]) -> Any:
        """The joint loss, whose gradient is left on the embeddings.

        If `ByLength` has sorted them, `samples` has each one's batch and its place in that.
        """
        context = self._context
        context.seeds.seed_alike()
        if not joined:
            return None
        with self._strategy.autocast():
            # The loss gets copies, which it is free to normalise in place.
            output = self._loss_step(
                sorted_back(joined, samples) if samples else [x.clone() for x in joined]
            )
            loss = read_output(output, context.metrics.log)
            # The loss is the whole step's, whatever it is over.
            loss = getattr(loss, "value", loss)
        # Parameters of the loss itself, such as a temperature, get a share from each rank.
        context.reducer.backward(loss, context.guard.loss_scale / self._world.size, last=False)
        return loss

    def _join(
        self, micro_batches: list[MicroBatch], embedded: list[Embeddings]
    ) -> tuple[list[Tensor], list[list[slice]], list[tuple[int, int]], float]:
        """Gather all ranks' rows.

        Also returns this rank's places in them, their samples, and the total weight.
        """
        own_layout = [
            (m.place, [len(x) for x in xs]) for m, xs in zip(micro_batches, embedded, strict=True)
        ]
        forms = {tuple((x.shape[1:], x.dtype) for x in xs) for xs in embedded if xs}
        moved = [(m.place, row) for m in micro_batches for row in m.rows or ()]
        everyones = self._world.gather(
            (own_layout, forms, moved, sum(m.weight for m in micro_batches))
        )
        layouts, all_forms, all_moved, weights = zip(*everyones, strict=True)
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
            none = torch.empty(0, *shape, dtype=dtype, device=self._strategy.device)
            ranks = [torch.cat([none, *(xs[column].detach() for xs in embedded if xs)])]
            if self._world.size > 1:
                ranks = gather_rows(ranks[0], list(map(sum, sizes)))
            parts = [
                rows.split(own_sizes or [0]) for rows, own_sizes in zip(ranks, sizes, strict=True)
            ]
            start = 0
            for _, rank, index in order:
                if rank == self._world.rank:
                    places[index].append(slice(start, start + sizes[rank][index]))
                start += sizes[rank][index]
            whole = torch.cat([parts[rank][index] for _, rank, index in order])
            joined.append(whole.requires_grad_(whole.is_floating_point() or whole.is_complex()))
        moved = sorted(itertools.chain(*all_moved), key=lambda sample: sample[0])
        return joined, places, [(turn, row) for (turn, _), row in moved], sum(weights) or 1.0

    def _backward(self, embeddings: Embeddings, gradients: list[Tensor | None], last: bool) -> None:
        """Run backward through a scalar whose gradient by the embeddings is the cached gradient."""
        products = [
            (_wide(x) * _wide(gradient).conj()).sum().real
            for x, gradient in zip(embeddings, gradients, strict=True)
            if gradient is not None and x.requires_grad
        ]
        surrogate = sum(products[1:], products[0]) if products else None
        # The cached gradient has the reducer's factor in it already, and only one rank's share.
        reducer = self._context.reducer
        reducer.backward(surrogate, self._world.size / reducer.divisor, last)


def _wide(tensor: Any) -> Any:
    return tensor.float() if tensor.element_size() < 4 else tensor
