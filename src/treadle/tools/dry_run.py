"""A run in miniature, which shows in seconds what a long one would meet."""

import contextlib
import dataclasses
import datetime
import math
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from treadle.checkpoint.identity import Identity
from treadle.checkpoint.manager import Checkpointer
from treadle.checkpoint.run_folder import find_start
from treadle.engine.loop import Loop
from treadle.engine.run import Run
from treadle.engine.session import Session
from treadle.engine.setup import announce
from treadle.errors import listing
from treadle.system import devices, trees
from treadle.system.snapshot import Snapshot
from treadle.task import Task
from treadle.tools import trials

_STEPS = _BATCHES = 2
_MOST_LAYERS = 40


@dataclasses.dataclass(frozen=True)
class DryRun:
    #: The name, class, output's shape and number of parameters of each.
    layers: list[tuple[str, str, tuple[int, ...] | None, int]]
    #: The parameters that are to be trained, but got no gradient in these steps.
    no_gradient: list[str]
    metrics: dict[str, float]
    #: The time of all steps at the pace of the second, without validation. It is None if the length
    #: is unknown.
    projected_seconds: float | None
    peak_memory_mb: float
    #: Whether a split leaves the gradient alone, or None if that is not known; and that in words.
    split_exact: bool | None
    split_detail: str

    def __str__(self) -> str:
        rows = [("Layer", "Class", "Output", "Parameters")]
        rows += [(n, kind, str(shape or ""), f"{size:,}") for n, kind, shape, size in self.layers]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(map(str.ljust, row[:3], widths)) + row[3].rjust(widths[3] + 2) for row in rows
        ]
        seconds = self.projected_seconds
        time = "unknown" if seconds is None else datetime.timedelta(seconds=math.ceil(seconds))
        lines.append(f"No gradient: {listing(self.no_gradient) if self.no_gradient else 'none'}")
        lines.append(f"Splitting the batch: {self.split_detail}")
        lines.append(
            f"Projected time of the steps: {time}. Peak memory: {self.peak_memory_mb:,.0f} MB"
        )
        return "\n".join(lines)


class _Watcher:
    """A callback that notes what the steps do, and ends the epoch and the run after them."""

    _run: Run

    def __init__(self) -> None:
        self._reached: set[int] = set()
        self._times: list[float] = []

    def before_update(self, task: Task) -> None:
        params = self._run.strategy.modules.parameters.values()
        self._reached |= {id(param) for param in params if param.grad is not None}

    def on_step_end(self, task: Task) -> None:
        devices.synchronize(task.device)
        self._times.append(time.perf_counter())
        if task.state.step >= _STEPS:
            if task.state.epoch_step:
                self._run.end_epoch()
            task.stop()
            task.save()

    def report(self, layers: list[Any], metrics: dict[str, float]) -> DryRun:
        run, device, total = self._run, self._run.task.device, self._run.task.total_steps
        trained = {
            id(p) for optimizer in run.optimizers for p in optimizer.params if p.requires_grad
        }
        params = run.strategy.modules.parameters.items()
        idle = [name for name, param in params if id(param) in trained - self._reached]
        pace = self._times[-1] - self._times[-2] if len(self._times) > 1 else None
        memory = devices.memory_metrics(device).get("device_memory_mb")
        seconds = pace and total and pace * total
        memory = memory or devices.peak_process_memory_mb()
        return DryRun(layers, idle, metrics, seconds, memory, *trials.split_verdict(run))


def dry_run(session: Session) -> DryRun:
    task, watcher = session.task, _Watcher()
    with contextlib.ExitStack() as stack:
        stack.enter_context(Snapshot().attributes([(task, "callbacks")]))
        task.callbacks = [*task.callbacks, watcher]
        run = watcher._run = stack.enter_context(
            trials.building(session, validates=True, measures=True, spares_frozen=True)
        )
        run.evaluator.most_batches = _BATCHES
        scratch = task.world.broadcast(stack.enter_context(tempfile.TemporaryDirectory()))
        config = dataclasses.replace(task.config, run_dir=scratch, resume=True)

        @contextlib.contextmanager
        def checkpointing() -> Iterator[Checkpointer]:
            with contextlib.ExitStack() as folder_stack:
                start = find_start(config, None, session.seed, task.world, folder_stack)
                checkpointer = Checkpointer(run, start, Identity(run, start, None), None)
                folder_stack.push(checkpointer.close)
                yield checkpointer

        if task.world.is_main:
            announce(run, "a temporary folder")
        with checkpointing() as checkpointer, _noting_layers(run) as layers:
            (loop := Loop(run, checkpointer)).train()
            metrics = loop.finish().metrics
        with Snapshot().attributes([(task.config, "resume")]):
            task.config.resume = scratch  # Whatever differs, since hooks may have changed the data.
            with checkpointing():
                pass
        report = task.world.broadcast(watcher.report(list(layers.values()), metrics))
    if task.world.is_main:
        print(report)
    return report


@contextlib.contextmanager
def _noting_layers(run: Run) -> Iterator[dict[str, Any]]:
    """The model's submodules, as deep as fits on a screen."""
    named = {
        name: module for name, module in run.strategy.modules.submodules.items() if name[0] != "_"
    }
    depths = sorted(name.count(".") for name in named)
    depth = max(depths[_MOST_LAYERS] - 1, 1) if len(depths) > _MOST_LAYERS else depths[-1]
    layers: dict[str, Any] = {}

    def note(name: str, module: nn.Module, output: Any = None) -> None:
        shapes = (tuple(x.shape) for x in trees.leaves(output) if isinstance(x, Tensor))
        size = sum(param.numel() for param in module.parameters())
        if name not in layers or layers[name][2] is None:
            layers[name] = name, type(module).__name__, next(shapes, None), size

    with contextlib.ExitStack() as stack:
        for name, module in named.items():
            if name.count(".") <= depth:
                note(name, module)
                if not (run.task.config.compile or isinstance(module, ScriptModule)):
                    stack.enter_context(
                        module.register_forward_hook(lambda m, _, out, n=name: note(n, m, out))
                    )
        yield layers
