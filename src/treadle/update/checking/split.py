"""Takes the measurement on all ranks, and puts its result into words."""

import contextlib
import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.data.indexed import IndexedReader
from treadle.data.readers import Reader
from treadle.data.source import Window
from treadle.reporting.loggers import Loggers
from treadle.state import Requests
from treadle.system.rollback import Rollback
from treadle.system.snapshot import Snapshot
from treadle.update.checking.measurement import ROUNDING, THRESHOLD, Measurement, Verdict
from treadle.update.checking.samples import Samples, Trial
from treadle.update.pieces import Owner, PhaseContext, Reduced
from treadle.update.weighing import Basis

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


def measure(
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
    """Among ranks, any proof counts before none."""
    return -1 if math.isnan(verdict.error) else verdict.error


def _cost(verdict: Verdict) -> float:
    """Among bases, one without a verdict is better only than one that is proven wrong."""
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
        return sum((x * own).sum() for x, own in zip(columns, weights, strict=True))

    phase = copy.copy(context.phase)
    phase.joint_loss = phase.joint_loss and weighted_sum
    return dataclasses.replace(context, phase=phase)


def draw_trials(
    context: PhaseContext, reader: Reader | None, window: Window, joins: bool, may_count: bool
) -> Iterator[list[Trial]]:
    """First through the loader's collation, and then by slicing. A way that fails gives none."""
    size = max([loaded.samples or 2 for loaded in window.loaded], default=2)
    size = min(size, context.feeder.micro_batch or size)
    # In a few samples, the parts' counts are often equal by chance.
    samples = Samples(context.feeder.slicer, size, joins, trials=12 if may_count else 3)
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


def explained(verdict: Verdict, setting: str, asks: bool, is_repadded: bool) -> Verdict:
    """With its `problem`. If there is no verdict, that `asks` the user or else is empty."""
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
