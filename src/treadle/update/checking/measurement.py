"""Whether splitting a batch changes its gradient, by running the step both ways."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data.batches import Loaded
from treadle.data.source import Window
from treadle.distributed.lockstep import CollectiveError, watching_collectives
from treadle.distributed.reducers import Reducer
from treadle.distributed.world import World
from treadle.system.rollback import Rollback
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import local
from treadle.update.checking.noise import StillNoise
from treadle.update.checking.samples import Trial
from treadle.update.gradient_cache import CacheEmbeddings
from treadle.update.pieces import Gradient, PhaseContext
from treadle.update.update import Accumulate, Eager, reduced_gradient
from treadle.update.weighing import Basis, Weigher

#: The largest change in the gradient that counts as none, as a share of its length.
THRESHOLD = 0.01
#: A change below this is rounding.
ROUNDING = 1e-4
#: In 16 bits, rounding alone can change a deep model's gradient by several percent.
_NARROW_THRESHOLD = 0.1
#: How many other seeds must give the same gradient, before a change is blamed on the split.
_OTHER_SEEDS = 6


class Verdict(NamedTuple):
    #: The largest change in the gradient. It is NaN if nothing is proven either way.
    error: float
    #: What the error was measured on, or why there is no verdict.
    detail: str
    is_sum: bool = False
    has_noise: bool = False
    #: What is wrong with splitting the step, and the remedy. It is empty if nothing is.
    problem: str = ""


class _Result(NamedTuple):
    gradient: list[Tensor]
    #: The sum of the calls' own losses.
    losses: float
    draws: set[Any]


class Measurement:
    """Runs the update's own pieces on a few samples, as far as the reduced gradient.

    Each rank measures alone, unless the model is sharded. The caller takes back what it changes.
    """

    def __init__(
        self, context: PhaseContext, step: Callable[[Any], Any], rollback: Rollback, in_fp32: bool
    ) -> None:
        strategy, reducer = copy.copy(context.strategy), context.reducer
        if not strategy.sharded:
            strategy.world, reducer = World(), Reducer(World())
            reducer.own_backward = context.reducer.own_backward
        if in_fp32:
            strategy.autocast = contextlib.nullcontext
        self._step, self._rollback, self._noise = step, rollback, StillNoise()
        self._buffers = Snapshot(on_host=True).tensors(strategy.modules.filled_buffers())
        self._failure = ""
        self._context = context = dataclasses.replace(
            context,
            phase=copy.copy(context.phase),
            strategy=strategy,
            reducer=reducer,
            feeder=context.feeder.for_trial(strategy, reducer),
        )
        self._weigher = Weigher(context.strategy)
        self._gradient: Gradient = Accumulate(
            context, Eager(context, strategy.wrap(self._call), self._weigher)
        )
        if context.phase.embed:
            self._step, context.phase.embed = context.phase.embed, self._call
            self._gradient = CacheEmbeddings(context)

    def judge(self, trials: list[Trial], basis: Basis) -> Verdict:
        """Run the trials, up to the first that shows a change."""
        self._weigher.basis, errors = basis, list[float]()
        if not trials:  # Another rank has some, but this one could not load its own.
            return Verdict(math.nan, "its samples could not be loaded")
        *usual, larger = trials
        for trial in usual:
            if trial is usual[-1] and max(errors, default=0) > ROUNDING:
                trial = larger  # A small change may grow with the batch.
            self._failure = ""
            together, apart = self._run([trial.together]), self._run(trial.apart)
            if (error := self._distance(apart, together)) > THRESHOLD:
                return self._blame(trial, together, apart, error)
            if not math.isnan(error):
                if self._is_weighted_by_noise(trial, together):
                    return Verdict(math.nan, "it weighs its samples by random draws")
                errors.append(error)
        cause = self._failure or "its gradient on a few samples is zero, or is not finite"
        return Verdict(max(errors), "") if errors else Verdict(math.nan, cause)

    def _blame(self, trial: Trial, together: _Result, apart: _Result, error: float) -> Verdict:
        """A change counts only if neither noise nor rounding could have made it."""
        repeats = (self._run([trial.together], turn + 1) for turn in range(_OTHER_SEEDS))
        # The bounds of a random place in the batch differ with the batch's size.
        if self._on_any_shard(apart.draws != together.draws) or not all(
            self._distance(repeat, together) < error / 10 for repeat in repeats
        ):
            return Verdict(math.nan, "its result varies from one call to the next")
        if self._noise.is_narrow and not _NARROW_THRESHOLD <= error < math.inf:
            return Verdict(math.nan, "it computes in 16 bits, whose rounding hides a small change")
        parts = f"{trial.together.samples} samples in {len(trial.apart)} pieces"
        is_sum = math.isclose(apart.losses, together.losses, rel_tol=1e-3)
        return Verdict(error, parts, is_sum, has_noise=bool(together.draws))

    def _is_weighted_by_noise(self, trial: Trial, constant: _Result) -> bool:
        """Under constant noise, a mean over a random mask passes for a mean over the samples."""
        if not self._on_any_shard(bool(constant.draws)):
            return False
        together, apart = (self._run(x, by_sample=True) for x in ([trial.together], trial.apart))
        is_changed = self._distance(apart, together) > THRESHOLD
        # Unless both drew for each sample, a draw's first dimension matched the batch by chance.
        return self._on_any_shard(is_changed and apart.draws == together.draws)

    def _on_any_shard(self, is_so: bool) -> bool:
        return bool(self._context.strategy.world.max([is_so])[0])

    def _run(self, batches: list[Loaded], turn: int = 0, by_sample: bool = False) -> _Result:
        """All batches have one turn, and so one seed, which holds a draw for each call still."""
        window = Window(batches, [turn] * len(batches), {"samples": 0}, 0, 0)
        sizes = [loaded.samples or 0 for loaded in batches if by_sample]
        shares = torch.linspace(0.02, 0.98, sum(sizes), device="cpu")
        self._shares = iter([part.tolist() for part in torch.split(shares, sizes)])
        self._noise.draws = set()
        try:
            with self._rollback, self._noise:
                params, terms, totals = reduced_gradient(self._context, self._gradient, window)
                totals = totals.read()
        except Exception as error:
            self._note(error)
            return _Result([], math.nan, set())
        if not totals.weight:
            self._failure = self._failure or "it gives no loss for a few samples"
        grads = [
            local(torch.zeros_like(p) if p.grad is None else p.grad).to_dense() for p in params
        ]
        wide = [grad.to("cpu", torch.promote_types(grad.dtype, torch.float32)) for grad in grads]
        factors = [weight if terms.tally["summed"] else 1 for _, weight in terms.losses]
        losses = sum(float(loss * x) for (loss, _), x in zip(terms.losses, factors, strict=True))
        return _Result([grad * totals.unscale for grad in wide], losses, self._noise.draws)

    def _call(self, batch: Any) -> Any:
        """The user's step, from the state in which the measurement began.

        If it fails, a sharded model's ranks must still end their passes.
        """
        if self._context.strategy.sharded:  # Its layers swap their parameters between passes.
            self._rollback.restore_tensors()
        else:
            self._rollback.restore_for_next_call()
        self._buffers.restore()
        self._noise.begin_call(next(self._shares, []))
        output, is_alone = None, not self._context.strategy.sharded
        try:
            with watching_collectives() if is_alone else contextlib.nullcontext():
                output = self._step(batch)
        except Exception as error:
            self._note(error)
        return output

    def _note(self, error: Exception) -> None:
        text = next(iter(str(error).splitlines()), "").rstrip(".")
        cause = f"on a few samples it raises {type(error).__name__}: {text:.100}"
        is_collective = isinstance(error, CollectiveError)
        self._failure = self._failure or ("it calls a collective" if is_collective else cause)

    def _distance(self, result: _Result, reference: _Result) -> float:
        """As a share of the reference's length, over all shards. NaN if a call has failed."""
        pairs = list(zip(result.gradient, reference.gradient, strict=False))
        apart = sum(float(torch.linalg.vector_norm(a - b)) ** 2 for a, b in pairs)
        length = sum(float(torch.linalg.vector_norm(b)) ** 2 for _, b in pairs)
        apart, length, failed = self._context.strategy.world.sum(
            [apart, length, bool(self._failure)]
        )
        # A mean over samples that is finite for a batch is so for each part of it.
        apart = math.inf if math.isnan(apart) else apart
        return math.sqrt(apart / length) if 0 < length < math.inf and not failed else math.nan
