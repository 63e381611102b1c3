"""Checks a job's first update, and decides whether its loss may be split among micro-batches."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from treadle.data import batches
from treadle.data.stream import DataStream, Window
from treadle.distributed.collectives import CollectiveError, watching_collectives
from treadle.engine.loss import Basis
from treadle.engine.step import (
    EagerBackprop,
    Gradient,
    Owner,
    Passes,
    PhaseContext,
    Reduced,
    reduced_gradient,
)
from treadle.errors import ConfigError, listing
from treadle.state import Requests

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """What the checks need to know of the call of `fit`."""

    owner: Owner
    plugins: list[Any]
    #: The loader's stream, unless the trainer makes its own windows.
    data: DataStream | None
    requests: Requests
    #: Whether this job has yet to get a loss, and no earlier job of the run has split its steps.
    is_at_start: Callable[[], bool]
    #: Whether the loss is a mean by the user's word, or because a built-in trainer has made it.
    is_declared: bool
    #: A hook may swap the loader for one that splits its batches.
    has_hooks: bool
    #: `dry_run` and `check_trainer` have every loss measured, whether or not the run splits it.
    always_measures: bool
    #: The attributes in which a phase keeps a micro-batch's rows, each with that phase's name.
    writers: dict[str, str]


class Findings(NamedTuple):
    """What a step's real passes have shown of its loss, on any rank."""

    has_loss: float
    #: Whether it has brought a count of its own, as a cross-entropy does.
    has_count: float
    #: Whether it is neither declared nor plain.
    is_unusual: float
    #: Whether some term ends in something other than one of torch's means of unmasked rows.
    has_other_terms: float
    #: Whether it may be a mean over a count that differs from batch to batch.
    may_count: float
    #: Whether neither the step nor `batch_weight` has said what it is over.
    is_undeclared: float


class SplitCheck:
    """Makes a window's reduced gradient, and checks the first one that the run splits."""

    def __init__(self, eager: EagerBackprop, job: Job) -> None:
        self._context, self._eager, self._weigher, self._job = (
            eager.context,
            eager,
            eager.weigher,
            job,
        )
        self._world, self._config = eager.context.strategy.world, eager.context.config
        #: Whether the job began with a setting that splits, as opposed to a hook's making one.
        self._began_split = self._world.size > 1 or bool(
            self._config.accumulate > 1 or self._config.global_batch or self._config.micro_batch
        )
        #: Whether the loss needs no more checking: it is declared, or was seen in a split step.
        self.is_settled = False
        #: The result of the measurement, once there has been one.
        self.verdict: Any = None

    @property
    def _is_by_length(self) -> bool:
        return bool(self._job.data and self._job.data.reader.by_length)

    @property
    def _averages_alike(self) -> bool:
        """Never the pieces of `ByLength`, whose rows differ by design."""
        return not (self._config.check_split or self._is_by_length)

    def __call__(self, gradient: Gradient, window: Window) -> Reduced:
        context, job, setting = self._context, self._job, self._setting(window)
        if setting and any(
            hasattr(member, "noise_multiplier") for member in context.optimizer.members
        ):
            raise ConfigError(
                "the optimiser clips each sample's gradient, which it takes from the backward of "
                f"one whole batch. Do without {setting}."
            )
        is_joint = context.phase.joint_loss and not self._is_by_length
        self.is_settled |= bool(job.is_declared or is_joint)
        if (setting and not self.is_settled) or (job.always_measures and not self.verdict):
            return self._check(gradient, window, setting)
        return reduced_gradient(context, gradient, window)

    def _setting(self, window: Window) -> str:
        """What splits this step or may split a later one. It is empty if nothing does."""
        config, batcher, ranks = self._config, self._context.batcher, self._world.data.size
        settings = [f"training on {ranks} ranks"] * (ranks > 1)
        if len(window.turns) > 1 and (ranks > 1 or len(window.loaded) > 1):
            name = "global_batch" if config.global_batch else "accumulate"
            settings.insert(0, f"{name}={getattr(config, name)}")
        settings += ["ByLength"] * self._is_by_length
        most = self._job.data and self._job.data.reader.batch_size
        if batcher.micro_batch != config.micro_batch:
            settings.append("on_oom: split")
        elif config.micro_batch and not (most and most <= config.micro_batch):
            settings.append(f"micro_batch={config.micro_batch}")
        return " with ".join(settings)

    def _check(self, gradient: Gradient, window: Window, setting: str) -> Reduced:
        """The real passes come first, since they show whether the loss has to be measured."""
        from treadle.features.split_measurement import (
            draw_trials,
            explain_verdict,
            measure_split,
            pass_again,
            without_joint_loss,
        )

        context, job = self._context, self._job
        reduced, findings = self._look_at_form(gradient, window, setting)
        self.is_settled = bool(job.is_declared or (setting and findings.has_loss))
        if not self._config.check_split:
            self._weigher.basis = (
                "alike" if findings.is_unusual and self._averages_alike else "labels"
            )
            return reduced
        # ByLength changes the padding, on which a plain loss may depend too.
        is_repadded = self._is_by_length and findings.is_undeclared
        is_doubtful = findings.is_unusual or is_repadded
        if not (findings.has_loss and (is_doubtful or job.always_measures)):
            return reduced

        bases: list[Basis] = ["labels", "samples"] if findings.has_count else ["samples"]
        joins = not setting or len(window.loaded) > 1 or self._world.data.size > 1
        reader = job.data.reader if job.data else None
        trials = draw_trials(context, reader, window, joins, bool(findings.may_count))
        measured = without_joint_loss(context) if is_repadded else context
        is_sound = not (
            findings.is_unusual or job.always_measures
        )  # Padding is then the only doubt.
        verdict, basis = measure_split(measured, job.owner, trials, bases, job.requests, is_sound)
        asks = bool(findings.is_unusual and findings.has_other_terms)
        self.verdict = explain_verdict(verdict, setting, asks, bool(is_repadded))
        if is_repadded and math.isnan(verdict.error) and not asks and self._world.is_main:
            log.warning(
                "Whether padding changes the loss cannot be measured, since %s. Under ByLength it "
                "must not: mask it in the model and in the loss.",
                verdict.detail,
            )
        if not (setting and is_doubtful):  # A tool has asked, and will report the verdict.
            return reduced
        if self.verdict.problem:
            self._refuse_or_warn(self.verdict.problem)
        self._weigher.basis = basis
        if basis == bases[0]:
            return reduced
        with self._eager.observed(self._eager.train_step):  # The passes were weighed wrongly.
            passes = functools.partial(reduced_gradient, context, gradient, window)
            return pass_again(context, job.owner, job.requests, passes)

    def _look_at_form(
        self, gradient: Gradient, window: Window, setting: str
    ) -> tuple[Reduced, Findings]:
        from treadle.features.handover import HandoverWatch, explain_handover
        from treadle.features.plain_loss import LossForm

        form, step = LossForm(self._context.strategy), self._eager.train_step
        phase = self._context.phase.name
        handover = HandoverWatch(self._job.owner, phase, self._job.writers)
        looks = self._config.check_split and not self._context.is_only_phase
        if looks and self._context.batcher.count_passes(window) > 1:
            step = functools.partial(handover.call, step)
        is_undeclared = bool(self._context.phase.joint_loss)  # A joint loss cannot be declared.

        def watched_step(batch: Any) -> Any:
            with form.watching():
                return step(batches.clone(batch))  # The batch may be needed again.

        def observe(loss: Tensor, samples: float) -> None:
            nonlocal is_undeclared
            is_undeclared = True
            form.add(loss, samples)
            if self._averages_alike and not form.is_plain:
                self._weigher.basis = "alike"

        with self._eager.observed(watched_step, observe):
            reduced = reduced_gradient(self._context, gradient, window)
        if looks and (names := set[str]().union(*self._world.gather(handover.handed))):
            self._refuse_or_warn(explain_handover(names, phase, setting))
        findings = Findings(
            has_loss=bool(reduced.passes.losses),
            has_count=reduced.passes.tally["has_count"],
            is_unusual=not (form.is_plain or self._job.is_declared),
            has_other_terms=not form.ends_in_means,
            may_count=form.may_count,
            is_undeclared=is_undeclared and not self._job.is_declared,
        )
        return reduced, Findings(*self._world.max(list(findings)))

    def _refuse_or_warn(self, problem: str) -> None:
        """A run is refused only before a job's first update, and never because of `on_oom`."""
        is_for_memory = self._context.batcher.micro_batch != self._config.micro_batch
        is_set_by_first_hook = not (is_for_memory or self._job.owner.state.step)
        if self._job.is_at_start() and (self._began_split or is_set_by_first_hook):
            self._context.buffers.restore()
            raise ConfigError(problem)
        if self._world.is_main:
            log.warning("The run goes on, but %s", problem)

    def state_dict(self) -> dict[str, Any]:
        check_split = self._config.check_split if self.is_settled else None
        return {"basis": self._weigher.basis, "settled_with": check_split}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Another value of `check_split` calls for another look at the loss."""
        self.is_settled = state["settled_with"] == self._config.check_split
        self._weigher.basis = state["basis"] if self.is_settled else "labels"


class FirstUpdateChecks:
    """The checks on one phase's first update.

    They last until some rank has had a loss, and `split` lasts until a step is split.
    """

    def __init__(self, eager: EagerBackprop, job: Job) -> None:
        self._context, self._eager, self._job = eager.context, eager, job
        self._world = eager.context.strategy.world
        self.split = SplitCheck(eager, job)
        self._is_first = True
        #: This becomes false once only a window of several batches could call for a check.
        self.may_be_due = True

    def __call__(self, context: PhaseContext, gradient: Gradient, window: Window) -> Reduced:
        """Make the reduced gradient, and check it if it is the job's first, or the first split."""
        if self._is_first:
            gradient = functools.partial(self._refuse_inner_backward, gradient)
            if self._would_hang_on_a_collective(window):
                return self._refuse_collectives(gradient, window)
            return self.split(gradient, window)
        job, config = self._job, context.config
        is_by_length = bool(job.data and job.data.reader.by_length)
        is_split = len(window.loaded) > 1 or context.batcher.micro_batch or is_by_length
        self.may_be_due = bool(is_split or job.has_hooks or config.on_oom == "split")
        if is_split and not self.split.is_settled:
            return self.split(gradient, window)
        return reduced_gradient(context, gradient, window)

    def _refuse_inner_backward(self, gradient: Gradient, window: Window) -> Passes:
        """The update leaves such gradients out, as it must for an attack on the inputs."""
        passes, params = gradient(window), self._context.strategy.modules.parameters.items()
        inner = {name for name, param in params if id(param) in self._eager.reached_within}
        trained = {name for name, param in params if param.grad is not None}
        everyones = self._world.gather((bool(passes.losses), inner, trained))
        has_loss, inners, others = zip(*everyones, strict=True)
        self._is_first = not any(has_loss)
        names = sorted(set().union(*inners).difference(*others))
        if names and any(has_loss) and not self._job.owner.state.step:
            raise ConfigError(
                f"only a backward within train_step gives self.{listing(names)} a gradient, and "
                "the update leaves that out. Add that term to the loss that you return, or freeze "
                "what is not meant to train."
            )
        return passes

    def _would_hang_on_a_collective(self, window: Window) -> bool:
        """Whether some step can give one rank fewer micro-batches than another."""
        context, strategy = self._context, self._context.strategy
        owner, data = self._job.owner, self._job.data
        has_own = strategy.sharded or strategy.modules.synced_norms
        # A run with graphs takes only its very first step eagerly, or a resume would differ.
        has_graphs = (context.config.compile == "step" or strategy.records) and owner.state.step
        if self._world.size == 1 or has_own or has_graphs:
            return False
        return len({*self._world.gather(context.batcher.count_passes(window))}) > 1 or (
            data.may_be_uneven(owner.total_steps) if data else not context.config.drop_last_step
        )

    def _refuse_collectives(self, gradient: Gradient, window: Window) -> Reduced:
        step, calls = self._eager.train_step, []

        def watched_step(batch: Any) -> Any:
            try:
                with watching_collectives():
                    return step(batch)
            except CollectiveError:
                calls.append(True)

        with self._eager.observed(watched_step):
            reduced = self.split(gradient, window)
        if self._world.max([bool(calls)])[0]:
            raise ConfigError(
                "train_step calls a collective, which hangs in a step where one rank has fewer "
                "batches than another. Set drop_last_step: true, and give all ranks as many "
                "batches in a step."
            )
        return reduced
