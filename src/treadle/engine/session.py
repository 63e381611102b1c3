"""What lasts as long as a trainer, and what each of its calls begins with."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from treadle import wrong_names
from treadle.checkpoint.storage import is_url
from treadle.config import make_config
from treadle.config.edits import Defaults, EarlierJobs
from treadle.config.options import traits_of
from treadle.data import loaders
from treadle.data.by_length import parts_of
from treadle.data.readers import Reader
from treadle.data.transfer import Transfer
from treadle.distributed.rendezvous import is_without_the_others
from treadle.distributed.world import apart, lay_out, waits_are_for
from treadle.engine import checks
from treadle.engine.hooks import Hooks, modules_of, plugins_of
from treadle.engine.run import Run
from treadle.errors import ConfigError
from treadle.evaluation.evaluator import Evaluator
from treadle.loggers import progress
from treadle.loggers.means import MetricLogger
from treadle.model import precision
from treadle.model.modules import Modules, is_training
from treadle.model.strategy import Strategy
from treadle.optim import schedules
from treadle.system import devices, seeding, signals, torch_private
from treadle.system.snapshot import Snapshot
from treadle.task import Task
from treadle.weights.ema import Ema
from treadle.weights.initial import InitialWeights


class Session:
    """What a trainer keeps from one call, such as `fit` or `predict`, to the next."""

    def __init__(self, task: Task) -> None:
        #: What `torch.manual_seed` was given. A seed that the system chose has 64 bits.
        self.torch_seed = torch.initial_seed() if torch.initial_seed() < 2**32 else None
        self.task, self.seed = task, draw_seed(task)
        self._device_option = task.config.device
        self.weights = InitialWeights(task)
        self.strategy: Strategy | None = None
        #: How often `predict` has been called under each seed, so that each call gets a new one.
        self._predictions: Counter[tuple[int, ...]] = Counter()
        self._train_reader: Reader | None = None
        #: The config, and an outline of the whole trainer, as they were last checked.
        self._config_text = repr(task.config)
        self._checked: tuple[Any, ...] | None = None
        #: That outline and the modules' own, if `strategy` was made for an evaluation.
        self._placed: Any = None

        # What the latest fit has left.
        #: Its folder, by the options that named it, which a `chdir` would make name another.
        self._folders: dict[tuple[str | None, str | None], Path] = {}
        self.ema: Ema | None = None
        #: The steps that it had taken, if it raised.
        self.failed_after = 0

        # The call in progress.
        self.run: Run | None = None
        self.evaluator: Evaluator | None = None
        self.finish_saving: Callable[[], None] | None = None
        #: Whether the model has the weights of a block of `eval_weights`.
        self.is_lending = False

    @property
    def run_dir(self) -> Path | None:
        """Where an earlier fit under the present options has written its files."""
        return self._folders.get((self.task.config.run_dir, self.task.config.local_dir))

    @run_dir.setter
    def run_dir(self, path: Path) -> None:
        self._folders = {(self.task.config.run_dir, self.task.config.local_dir): path}

    @property
    def home(self) -> str | Path | None:
        """The run's folder or URL, if it has one yet."""
        named = self.task.config.run_dir
        return named if is_url(named) else self.run_dir or named

    @contextlib.contextmanager
    def on_the_ranks_that_are_here(self) -> Iterator[None]:
        """A fit that another's hook starts on one rank runs there alone."""
        task = self.task
        with ExitStack() as stack:
            if task.world.size == 1 or (self.run is None and is_without_the_others(task.world)):
                stack.enter_context(Snapshot().attributes([(task, "world")]))
                alone = stack.enter_context(apart())
                task.world = task.world if task.world.size == 1 else alone
            yield

    @contextlib.contextmanager
    def call(self, trains: bool = True) -> Iterator[ExitStack]:
        """Begin a public call. Whatever it sets up in the process is put back at its end."""
        task, config, link = self.task, self.task.config, self.task._treadle
        with seeding.sole_trainer(trains):
            if self.evaluator is not None:
                raise ConfigError("this trainer is already running. Call this outside its hooks.")
            self._check_again(trains)
            self.seed = self.seed if config.seed is None else config.seed
            devices.keep_freed_host_memory()
            of_this_call: list[Any] = [
                (self, name) for name in ("run", "evaluator", "finish_saving")
            ]
            of_this_call += [(task.world, "data"), (config, "precision")]
            with (
                progress.messages(verbose=config.progress != "off"),
                Snapshot().generators(task.device).attributes(of_this_call).entries(vars(link)),
                devices.switched(config.matmul_precision, config.deterministic),
                torch.enable_grad(),
                # Autograd orders its work by a counter of each thread. With a device's own thread,
                # the sums within a second derivative would depend on what the process ran before.
                torch.autograd.set_multithreading_enabled(False),
                waits_are_for("the start of a call"),
                ExitStack() as stack,
            ):
                layout = config.distributed
                lay_out(task.world, layout.replicate, layout.tensor_parallel)
                link.metrics = MetricLogger(task.state, task.world.data)
                try:
                    yield stack
                except AttributeError as error:
                    if error.obj is task and (ours := wrong_names.ATTRIBUTES.get(error.name or "")):
                        error.args = (f"{error}. Write self.{ours}.",)
                        error.name = None  # Otherwise Python suggests `stop` for `step`.
                    raise

    def _check_again(self, trains: bool) -> None:
        """The user may have edited the trainer or its config since the last call."""
        task, config = self.task, self.task.config
        checks.check_attributes(vars(task))
        task.model = torch_private.without_compiled_wrapper(task.model)
        if (text := repr(config)) != self._config_text:
            vars(config).update(vars(make_config(config, type(config))))
            self._config_text = text = repr(config)
        if task.world.size > 1:
            shared = [name for name, traits in traits_of(config).items() if not traits.local]
            vars(config).update(task.world.broadcast({n: getattr(config, n) for n in shared}))
        for option, value in {"device": self._device_option, **self.weights.loaded_with}.items():
            if getattr(config, option) != value:
                raise ConfigError(f"'{option}' cannot change any more. Make another trainer.")
        outline = text, *map(id, [*vars(task).values(), *task.callbacks])
        if trains or outline != self._checked:
            checks.check_task(task)
            self._checked = outline

    def set_dtypes(self) -> None:
        """Give the trained parameters their dtype.

        This must happen before any weights are loaded.
        """
        task, roots = self.task, modules_of(self.task)
        if task.config.precision == "bf16-true":
            precision.make_bf16(task.model)
        else:
            meant = [task.model, *(m for n, m in roots.items() if n[0] != "_" and is_training(m))]
            trainable = (p for root in meant for p in root.parameters() if p.requires_grad)
            precision.widen(Modules(roots).submodules.values(), trainable)

    def place_modules(
        self,
        stack: ExitStack,
        later: Callable[[], Mapping[str, Any]] | None = None,
        trains: bool = True,
    ) -> Strategy:
        """Move or shard the modules, give them their initial weights, and compile them if asked."""
        task, roots = self.task, modules_of(self.task)
        modules = Modules(roots)
        if task.config.precision == "fp32":  # Widened parameters go on computing as they did.
            before = precision.widened(modules.submodules).values()
            vars(task.config)["precision"] = next(iter(before), "fp32")
        # One evaluation after another finds everything in its place already.
        may_reuse = not trains and task.world.size == 1 and self.weights.are_settled()
        may_reuse &= not task.config.channels_last  # An outline does not show the strides.
        outline = (self._checked, modules.outline()) if may_reuse else None
        if not (self.strategy and outline and outline == self._placed):
            with self.weights.loading(roots, self.seed, later) as fill:
                self.strategy = Strategy(
                    task.config, task.device, task.world, roots, task.parallelize, fill
                )
            self._placed = outline
        if choice := task.config.activation_checkpointing:
            from treadle.features import activation_checkpointing

            stack.enter_context(activation_checkpointing.switch_on(task.model, choice))
        if task.config.compile:
            stack.enter_context(self.strategy.compile())
        if task.config.precision != "fp32":
            stack.enter_context(precision.fp32_transforms(task.device, task.config.precision))
        return self.strategy

    def start_evaluating(
        self, stack: ExitStack, content: Mapping[str, Any] | None, overtakes: bool
    ) -> Evaluator:
        """A call outside any fit. `content` is to be loaded, and `overtakes` init_from for good."""
        task, call_stack = self.task, stack.enter_context(self.call(trains=False))
        # Such a checkpoint needs what `init_from` gave to its run.
        if content and content.get("frozen"):
            task._treadle.earlier = EarlierJobs(defaults=Defaults.of(content))
        self.weights.loaded |= bool(overtakes and content and not content.get("frozen"))
        strategy = self.place_modules(
            call_stack, None if content is None else lambda: content, False
        )
        if self.ema and task.world.max([self.weights.were_edited()])[0]:
            self.ema = None  # Other weights were loaded since, and those are the ones meant.
        hooks = Hooks(task, self.seed, sync=None)
        self.evaluator = Evaluator(task, strategy, hooks, self.ema, self.seed, begins_call=True)
        task.scheduled.update(schedules.final_values(task.config.schedules) | task.scheduled)
        return self.evaluator

    def open_train_reader(self) -> Reader:
        """A one-shot iterator cannot start again, so its reader lasts from one fit to the next."""
        loader, reader = self.task.train_loader, self._train_reader
        if not (isinstance(loader, Iterator) and reader and reader.loader is loader):
            reader = loaders.open_training(loader, self.task.world.data, self.seed)
        config = self.task.config
        reader.deals_in_blocks = bool(config.deterministic and config.global_batch)
        self._train_reader = reader
        return reader

    def prepare_plugins(self) -> None:
        for plugin in plugins_of(self.task):
            with contextlib.closing(self._one_epoch()) as numbered:
                plugin.prepare(self.task, numbered)

    def _one_epoch(self) -> Generator[tuple[int, Any], None, None]:
        config, reader, place = (
            self.task.config,
            self.open_train_reader(),
            Transfer(self.task.device, kept=self.task.config.keep_on_cpu),
        )
        share, steps = loaders.deal(config, reader, self.task.world.data), config.steps_per_epoch
        count = steps and steps * (config.accumulate if share is None else share)
        if reader.is_endless and not count:
            raise ConfigError(
                "this needs one epoch of train_loader, which has none. Set steps_per_epoch."
            )
        with contextlib.closing(reader), reader.snapshot():
            reader.share_out()
            for loaded in signals.until_signalled(itertools.islice(reader.batches(0), count)):
                yield from ((loaded.number, place(part)) for part in parts_of(loaded.batch))

    def prediction_seed(self) -> int:
        """New for each call. In a hook it follows from the position, which a resume repeats."""
        task, seed = self.task, getattr(self.task.config, "seed", None)
        if self.evaluator is None and seed is None:
            return draw_seed(task)
        calls, place = self._predictions, [seed or 0]
        if self.evaluator is not None:
            with Snapshot().generators(task.device):  # Each hook has seeded torch in its own way.
                calls, place = self.evaluator.predictions, [task.state.step, draw_seed(task)]
        calls[tuple(place)] += 1
        return seeding.derive(*place, calls[tuple(place)])


def draw_seed(task: Task) -> int:
    return task.world.broadcast(int(torch.randint(2**31, (), device="cpu")))
