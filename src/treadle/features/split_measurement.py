"""Measures whether splitting a batch changes its gradient, by running the step both ways."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data import batches, sampling
from treadle.data.batches import LoadedBatch
from treadle.data.by_length import Pieces, measure
from treadle.data.indexed import IndexedReader
from treadle.data.readers import Reader
from treadle.data.slices import Slice, Slicer, even_slices, whole_piece
from treadle.data.stream import Window
from treadle.distributed.collectives import CollectiveError, watching_collectives
from treadle.distributed.reducers import Reducer
from treadle.distributed.world import World
from treadle.engine.loss import Basis, Weigher
from treadle.engine.step import (
    Accumulate,
    EagerBackprop,
    Gradient,
    Owner,
    PhaseContext,
    Reduced,
    reduced_gradient,
)
from treadle.features.gradient_cache import CacheEmbeddings
from treadle.loggers.dispatch import Loggers
from treadle.state import Requests
from treadle.system import seeding, torch_private, trees
from treadle.system.rollback import Rollback
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import local

log = logging.getLogger(__name__)
_OTHERWISE = "To average the micro-batches' losses as they are, set check_split: false."
_FOR_A_SUM = "It is a sum, so write `return treadle.Sum(loss)`, or give it a mean as its reduction."
_FOR_NOISE = (
    "If it is a mean over the samples, and only their noise depends on the batch, as in mixup or "
    "with paired time steps, write `return treadle.Mean(loss, batch_size)`. "
)
_FOR_PADDING = (
    "Padding must have no effect: give the model its attention mask, and leave padded places out "
    "of any pooling or softmax. "
)
_REMEDIES = (
    "If the loss is a mean over something other than the samples, such as tokens, write "
    "`return treadle.Mean(loss, count)`, and leave any padding out of both. If it is a sum, write "
    "`return treadle.Sum(loss)`. If its terms have different counts, give those in batch_weight. "
    "If it compares samples with each other, use ContrastiveTrainer; and compute a root or a Dice "
    "score for each sample."
)
#: The largest change in the gradient that counts as none, as a share of its length.
THRESHOLD = 0.01
#: A change below this is rounding.
ROUNDING = 1e-4
#: In 16 bits, rounding alone can change a deep model's gradient by several percent.
_NARROW_THRESHOLD = 0.1
#: How many other seeds must give the same gradient, before a change is blamed on the split.
_OTHER_SEEDS = 6
#: These operations give independent numbers, for which one usual value can stand.
_ELEMENTWISE = {
    "rand",
    "randn",
    "randint",
    "normal",
    "uniform",
    "random",
    "exponential",
    "bernoulli",
}
#: The usual value lies at this share of a draw's range.
_USUAL = 0.3
#: A step may draw until it likes the result. So after this many draws, it gets real ones.
_MOST_DRAWS = 2000
_MOST_SAMPLES = 9


class Verdict(NamedTuple):
    #: The largest change in the gradient. It is NaN if nothing is proven either way.
    error: float
    #: What the error was measured on, or why there is no verdict.
    detail: str
    is_sum: bool = False
    has_noise: bool = False
    #: What is wrong with splitting the step, and the remedy. It is empty if nothing is.
    problem: str = ""


class Trial(NamedTuple):
    together: LoadedBatch
    apart: list[LoadedBatch]

    def is_padded(self) -> bool:
        """Whether the batches may be padded.

        They are not if they hold only tensors that differ in nothing but their rows.
        """
        whole, *parts = (
            list(trees.leaves(loaded.batch)) for loaded in (self.together, *self.apart)
        )
        return not all(isinstance(leaf, Tensor) for leaf in whole) or any(
            [x.shape[1:] for x in part] != [x.shape[1:] for x in whole] for part in parts
        )


def measure_split(
    context: PhaseContext,
    owner: Owner,
    trials: Iterator[list[Trial]],
    bases: list[Basis],
    requests: Requests,
    is_for_padding: bool,
) -> tuple[Verdict, Basis]:
    """The worst rank's verdict on the basis that suits the loss best. All ranks must call it.

    It takes the first of the `trials` that gives a verdict, and leaves no trace. If it
    `is_for_padding` alone, samples that are collated without any need no call of the step.
    """
    world, strategy, has_said = context.strategy.world, context.strategy, False
    verdict = Verdict(math.nan, "its batches can be neither collated again nor sliced")
    # Autocast is left off if it can be, since its rounding could pass for a change.
    precisions = [True] if context.config.precision == "fp32" else [True, False]
    with _leaving_no_trace(context, owner, requests, for_trials=True) as rollback:
        for few in trials:
            is_even = few and not any(map(Trial.is_padded, few))
            if is_for_padding and all(world.gather(bool(is_even))):
                return Verdict(0.0, "samples of one length"), bases[0]
            if world.is_main and not has_said:
                log.info("Calling the step on a few samples, to check that it can be split.")
            has_said = True
            shapes = world.gather([len(trial.apart) for trial in few])
            # The ranks of a sharded model must all make as many passes.
            for in_fp32 in precisions if (all(shapes) if strategy.sharded else any(shapes)) else ():
                measurement = Measurement(context, owner.train_step, rollback, in_fp32)
                verdicts: dict[Basis, Verdict] = {}
                for basis in bases:
                    verdicts[basis] = max(world.gather(measurement.judge(few, basis)), key=_rank)
                    if verdicts[basis].error < ROUNDING:
                        break
                best = min(verdicts, key=lambda basis: _cost(verdicts[basis]))
                if not math.isnan((verdict := verdicts[best]).error):
                    return verdict, best
    return verdict, bases[0]


def _rank(verdict: Verdict) -> float:
    """Order the ranks' verdicts, so that any proof counts before none."""
    return -1 if math.isnan(verdict.error) else verdict.error


def _cost(verdict: Verdict) -> float:
    """Order the bases' verdicts.

    A basis without a verdict is better only than one that is proven wrong.
    """
    return THRESHOLD if math.isnan(verdict.error) else verdict.error


@contextlib.contextmanager
def _leaving_no_trace(
    context: PhaseContext, owner: Owner, requests: Requests, for_trials: bool = False
) -> Iterator[Rollback]:
    metrics, modules = context.metrics, context.strategy.modules
    stance: Any = torch.compiler.set_stance
    with Snapshot(on_host=True) as undo, metrics.capture(), stance("force_eager"):
        undo.tensors(modules.filled_buffers()).generators(context.strategy.device)
        undo.attributes([(metrics, "loggers")])
        metrics.loggers = Loggers(owner.state)
        if for_trials:
            undo.attributes((param, "grad") for param in modules.parameters.values())
            # BatchNorm differs with the batch in any loop, so it is left out of the verdict.
            for norm in [
                x for x in modules.submodules.values() if hasattr(x, "track_running_stats")
            ]:
                undo.attributes([(norm, "training")])
                norm.training = False
        rollback = Rollback([owner, requests])
        undo.on_restore(rollback.restore)
        yield rollback


def pass_again(
    context: PhaseContext, owner: Owner, requests: Requests, passes: Callable[[], Reduced]
) -> Reduced:
    """Make a step's passes a second time. Of what they do, only the gradient stays."""
    with _leaving_no_trace(context, owner, requests) as rollback:
        context.buffers.restore()
        with rollback:
            return passes()


def without_joint_loss(context: PhaseContext) -> PhaseContext:
    """Padding shows in the embeddings. A joint loss of two rows may be no more than rounding."""

    def weighted_sum(*columns: Tensor) -> Any:
        weights = (torch.arange(x.numel(), device=x.device).cos().view(x.shape) for x in columns)
        return sum((x * factors).sum() for x, factors in zip(columns, weights, strict=True))

    phase = copy.copy(context.phase)
    phase.joint_loss = phase.joint_loss and weighted_sum
    return dataclasses.replace(context, phase=phase)


def draw_trials(
    context: PhaseContext, reader: Reader | None, window: Window, joins: bool, may_count: bool
) -> Iterator[list[Trial]]:
    """Draw trials through the loader's collation, and then by slicing.

    A way that fails gives no trials.
    """
    size = max([loaded.samples or 2 for loaded in window.loaded], default=2)
    size = min(size, context.batcher.micro_batch or size)
    # In a few samples, the parts' counts are often equal by chance.
    samples = Samples(context.batcher.slicer, size, joins, trials=12 if may_count else 3)
    is_list = reader and type(reader.loader) in (list, tuple)
    ways = [samples.sliced(reader.loader if reader and is_list else window.loaded)]
    # A batch sampler may keep like samples together, which matters unless batches are joined.
    may_load = context.config.read_ahead is not False and reader and (joins or reader.batch_size)
    if reader and reader.by_length:
        ways.insert(0, samples.extremes(window.loaded, reader))
    elif may_load and isinstance(reader, IndexedReader):
        ways.insert(0, samples.collated(reader))
    for way in ways:
        trials = []
        with contextlib.suppress(Exception):
            trials = [trial for trial in way if len(trial.apart) > 1]
        yield trials * 2 if len(trials) == 1 else trials  # The last is held in reserve.


def explain_verdict(verdict: Verdict, setting: str, asks: bool, is_repadded: bool) -> Verdict:
    """Fill in a verdict's `problem`.

    If nothing was proven, the problem `asks` the user or else is empty.
    """
    setting, problem = setting or "accumulating or using several ranks", ""
    if math.isnan(verdict.error) and asks:
        problem = (
            f"whether {setting} changes this loss's gradient cannot be measured, "
            f"since {verdict.detail}. Say what the loss is: write `return treadle.Mean(loss, "
            f"count)`, with what it was divided by, or `return treadle.Sum(loss)`. {_OTHERWISE}"
        )
    elif (error := verdict.error) > THRESHOLD:
        change = (
            f"by {error:.{1 if error < 0.1 else 0}%}"
            if error < math.inf
            else "to one that is not finite"
        )
        remedy = _FOR_A_SUM if verdict.is_sum else _FOR_NOISE * verdict.has_noise + _REMEDIES
        remedy = _FOR_PADDING * (is_repadded and not verdict.is_sum) + remedy
        problem = (
            f"{setting} changes this loss's gradient {change}, as measured on {verdict.detail}. "
            f"{remedy} {_OTHERWISE}"
        )
    return verdict._replace(problem=problem)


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
            batcher=context.batcher.for_trial(strategy, reducer),
        )
        self._weigher = Weigher(context.strategy)
        self._gradient: Gradient = Accumulate(
            context, EagerBackprop(context, strategy.wrap(self._call), self._weigher)
        )
        if context.phase.embed:
            self._step, context.phase.embed = context.phase.embed, self._call
            self._gradient = CacheEmbeddings(context)

    def judge(self, trials: list[Trial], basis: Basis) -> Verdict:
        """Run the trials, up to the first that shows a change."""
        self._weigher.basis, errors = basis, list[float]()
        if not trials:  # Another rank has trials, but this one could not load its own.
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

    def _run(self, batches: list[LoadedBatch], turn: int = 0, by_sample: bool = False) -> _Result:
        """Make the gradient of these batches.

        They all have one turn and so one seed, which holds a draw for each call still.
        """
        window = Window(batches, [turn] * len(batches), {"samples": 0}, 0, 0)
        sizes = [loaded.samples or 0 for loaded in batches if by_sample]
        shares = torch.linspace(0.02, 0.98, sum(sizes), device="cpu")
        self._shares = iter([part.tolist() for part in torch.split(shares, sizes)])
        self._noise.draws = set()
        try:
            with self._rollback, self._noise:
                params, passes, totals = reduced_gradient(self._context, self._gradient, window)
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
        factors = [weight if passes.tally["is_sum"] else 1 for _, weight in passes.losses]
        losses = sum(float(loss * x) for (loss, _), x in zip(passes.losses, factors, strict=True))
        return _Result([grad * totals.unscale for grad in wide], losses, self._noise.draws)

    def _call(self, batch: Any) -> Any:
        """The user's step, from the state in which the measurement began.

        If it fails, a sharded model's ranks must still end their passes.
        """
        # A sharded model's layers swap their parameters between passes.
        if self._context.strategy.sharded:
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
        """The distance of two gradients over all shards, as a share of the reference's length.

        It is NaN if a call has failed.
        """
        pairs = list(zip(result.gradient, reference.gradient, strict=False))
        apart = sum(float(torch.linalg.vector_norm(a - b)) ** 2 for a, b in pairs)
        length = sum(float(torch.linalg.vector_norm(b)) ** 2 for _, b in pairs)
        apart, length, failed = self._context.strategy.world.sum(
            [apart, length, bool(self._failure)]
        )
        # A mean over samples that is finite for a batch is so for each part of it.
        apart = math.inf if math.isnan(apart) else apart
        return math.sqrt(apart / length) if 0 < length < math.inf and not failed else math.nan


class StillNoise(torch_private.DispatchMode):
    """Dropout drops nothing, and other draws give a constant, or one for each sample."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: Each kind of draw has its bounds, and whether it had a value for each sample.
        self.draws: set[tuple[Any, Any, bool]] = set()
        #: Whether anything was computed in 16 bits.
        self.is_narrow = False
        self.begin_call([])

    def begin_call(self, shares: list[float]) -> None:
        """`shares` has each sample's share of a draw's range. Without any, all get the usual."""
        self._shares, self._count = shares, 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name, schema = operator.overloadpacket.__name__, torch_private.arguments_of(operator)
        given = dict(zip(schema, arguments, strict=False)) | (options or {})
        if name == "native_dropout" or "dropout_p" in schema:
            given["dropout_p" if "dropout_p" in schema else "p"] = 0.0
        keywords = dict(given)
        result = operator(
            *[keywords.pop(key) for key in list(schema)[: len(arguments)]], **keywords
        )
        self.is_narrow |= getattr(result, "dtype", None) in (torch.float16, torch.bfloat16)
        if name.removesuffix("_like").removesuffix("_") not in _ELEMENTWISE:
            return result
        self._count += 1
        if self._count > _MOST_DRAWS:
            return result
        if name == "bernoulli_":  # This is how dropout draws on the CPU.
            return result.fill_(1)
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to", 1))
        is_by_sample = bool(self._shares) and result.shape[:1] == (len(self._shares),)
        self.draws.add((low, high, is_by_sample))
        shares = self._shares if is_by_sample else [_USUAL]
        values = [
            share < 0.5 if name == "bernoulli" else low + share * (high - low) for share in shares
        ]
        column = torch.tensor(values).view(-1, *[1] * (result.ndim - 1))
        return result.copy_(column) if is_by_sample else result.fill_(values[0])


class Samples:
    """`size` is the most samples that the run gives one call of the step.

    Where the run `joins` several batches in a step, the parts are padded each by itself.
    """

    def __init__(self, slicer: Slicer, size: int, joins: bool, trials: int) -> None:
        self._slicer, self._joins = slicer, joins
        # A step may need several samples, or rows that come in pairs. So a part has one sample,
        # or an odd number, only if the run's own batches have.
        self._part = min(size, 2 + size % 2)
        parts = max(2, min(size, _MOST_SAMPLES) // self._part)
        #: The samples of each trial. The last is a larger one, for a doubtful case.
        self._counts = [parts * self._part] * trials + [min(4 * parts, 8) * self._part]

    def collated(self, reader: IndexedReader) -> Iterator[Trial]:
        """Collate trials from all over the data, so that sorted data are judged too."""
        keys, collate = reader.order.some_indices(), reader.loader.collate_fn
        chosen = [_spread(keys, count, seed) for seed, count in enumerate(self._counts)]
        for indices, samples in zip(chosen, reader.load_samples(chosen), strict=True):
            generator = seeding.host_state()
            together, *apart = (
                reader.describe(collate(copy.deepcopy(samples[rows])), indices[rows], 0)
                for rows in [
                    slice(None),
                    *even_slices(len(indices), self._size(len(indices))),
                ]
            )
            # A collation that draws, as for masked tokens, has given the parts other data.
            draws = seeding.host_state() != generator or sampling.find_generators([collate])
            is_sliced = draws or not self._joins
            yield self._sliced(whole_piece(together)) if is_sliced else Trial(together, apart)

    def extremes(self, window: Sequence[LoadedBatch], reader: Reader) -> Iterator[Trial]:
        """The longest and the shortest of the samples that `ByLength` has sorted."""
        assert reader.by_length is not None
        collate = reader.by_length.collate_fn
        length_of = functools.partial(measure, length=reader.by_length.length)
        candidates = [
            x
            for loaded in window
            if type(loaded.batch) is Pieces
            for x in loaded.batch.extremes.samples
        ]
        if len(set(map(length_of, candidates))) == 1 and isinstance(reader, IndexedReader):
            candidates += reader.load_samples([_spread(reader.order.some_indices(), 16, 0)])[0]

        def collated(*samples: Any) -> LoadedBatch:
            batch = collate(copy.deepcopy(list(samples)))
            return LoadedBatch(batch, 1, batches.survivors(batch, len(samples)), 0, None)

        def is_kept(sample: Any) -> bool:
            with contextlib.suppress(Exception):  # A collation may drop it, and fail on nothing.
                return bool(collated(sample).samples)
            return False

        shortest, *_, longest = sorted(filter(is_kept, candidates), key=length_of)
        generator = seeding.host_state()
        together = collated(longest, shortest)
        if seeding.host_state() == generator and not sampling.find_generators([collate]):
            yield Trial(together, [collated(longest), collated(shortest)])
            return
        log.warning(
            "The collation draws random numbers, so whether padding changes the loss cannot be "
            "measured. Under ByLength it must not: mask it in the model and in the loss."
        )
        yield self._sliced(whole_piece(together))

    def sliced(self, listed: Sequence[Any]) -> Iterator[Trial]:
        """Slice trials from batches that are `LoadedBatch`, or from those in the user's list."""
        for seed, count in enumerate(self._counts):
            chosen = _spread(listed, -(-count // self._part), seed)
            loaded = [
                x if type(x) is LoadedBatch else LoadedBatch(x, 1, None, 0, None) for x in chosen
            ]
            whole = [whole_piece(batch) for batch in loaded if batch.batch is not None]
            parts = [self._slice(piece, self._part, seed) for piece in whole]
            first, *unjoined = batches.joined([part.batch for part in parts])
            rows = sum(part.samples or 0 for part in parts)
            if self._joins and parts[1:] and not unjoined and batches.rows_of_all(first) == rows:
                yield Trial(loaded[0]._replace(batch=first, samples=rows), _as_loaded(parts))
            else:
                yield self._sliced(self._slice(whole[seed % len(whole)], count, seed))

    def _size(self, samples: int) -> int:
        """The size of each part, chosen so that there are two parts or more."""
        return min(self._part, -(-samples // 2))

    def _slice(self, piece: Slice, size: int, seed: int) -> Slice:
        return random.Random(seed).choice(self._slicer.slices(piece, size))

    def _sliced(self, piece: Slice) -> Trial:
        parts = self._slicer.slices(piece, self._size(piece.samples or 2))
        return Trial(_as_loaded([piece])[0], _as_loaded(parts))


def _spread(items: Sequence[Any], most: int, seed: int) -> list[Any]:
    """Choose some of the items at random, and keep them in their order."""
    places = random.Random(seed).sample(range(len(items)), min(most, len(items)))
    return [items[place] for place in sorted(places)]


def _as_loaded(parts: list[Slice]) -> list[LoadedBatch]:
    return [part.loaded._replace(batch=part.batch, samples=part.samples) for part in parts]
