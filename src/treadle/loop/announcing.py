"""A run's opening lines, which say what has been decided."""

import logging
from collections.abc import Iterator

from treadle.compute import widening
from treadle.config.length import limits
from treadle.errors import listing
from treadle.loop.run import Run
from treadle.optim import fusing, kernels

log = logging.getLogger(__name__)


def announce(run: Run, home: object) -> None:
    size, modules = run.task.world.size, run.strategy.modules
    trained = {id(p) for one in run.optimizers for p in one.params if p.requires_grad}
    sizes = {name: p.numel() for name, p in modules.parameters.items() if id(p) in trained}
    log.info(
        "Training %s of %s parameters (in %s) with %s, on %s%s. The run is in %s\n%s",
        f"{sum(sizes.values()):,}",
        f"{sum(param.numel() for param in modules.parameters.values()):,}",
        listing(dict.fromkeys(name.split(".")[0] for name in sizes)),
        " and ".join(dict.fromkeys(map(str, run.optimizers))),
        run.strategy.device,
        f" ({size} ranks, {run.reducer.name})" if size > 1 else "",
        home,
        "\n".join(f"  {name + ':':<11}{text}" for name, text in _decisions(run)),
    )
    if run.strategy.queues and (unfused := _could_be_fused(run)):
        log.info(
            "Your %s is not fused. With fused=True its update would take fewer kernels, and the "
            "host could queue it without waiting for the device.",
            unfused,
        )


def _could_be_fused(run: Run) -> str:
    """The optimisers that were made without a word on `fused` or `foreach`."""
    return " and ".join(
        {
            type(member).__name__: None
            for one in run.optimizers
            for member in one.members
            if not fusing.is_fused(member)
            and kernels.can_fuse(type(member), run.task.model, one.params)
            and member.defaults["fused"] is member.defaults["foreach"] is None
            and not member.defaults.get("dampening")
        }
    )


def _decisions(run: Run) -> Iterator[tuple[str, str]]:
    config, length, total = run.task.config, run.length, run.task.total_steps
    samples, each = length.step_samples, run.data.reader.batch_size
    if samples and each:
        parts = f", as {samples // each} batches of {each}" if samples != each else ""
        yield "Batch", f"{samples} samples in a step{parts}"
    else:
        yield "Batch", f"{config.accumulate * run.task.world.data.size} of the loader's in a step"
    widened = widening.widened(run.strategy.modules.submodules)
    yield "Precision", config.precision + ", with the trained parameters in fp32" * bool(widened)
    ends = " or ".join(f"{name} {amount:g}" for name, _, amount in limits(config))
    yield "Length", f"{total:,} steps, by {ends}" if total else ends
    lengths = {"step": total, "epoch": length.total("epochs")}
    schedules = [
        f"{one}" + (f", {count:,} times" if (count := lengths.get(one.frequency)) else "")
        for optimizer in run.optimizers
        for one in optimizer.schedulers
        if one.raw is not None
    ]
    schedules += [f"{name} {text}" for name, text in run.schedules.describe().items()]
    yield "Schedule", "; ".join(dict.fromkeys(schedules)) or "none"
    modes = run.control.monitor.modes().items()
    best = [f"the {'highest' if mode == 'max' else 'lowest'} {metric}" for metric, mode in modes]
    yield "Best", "; ".join(best) or "nothing is monitored"
