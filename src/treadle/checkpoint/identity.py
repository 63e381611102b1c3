"""Tells whether a folder's run is the one that this script would make.

They are the loss of its first step, and of its last validation's first batch. Each is compared only
if it can be computed again under the same conditions, so a difference is proof of an edit.
"""

import contextlib
import logging
import math
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from treadle.checkpoint.plain_values import checksum
from treadle.checkpoint.run_folder import RunStart
from treadle.config import edits
from treadle.config.length import LIMITS, limits
from treadle.config.options import traits_of
from treadle.data.batches import is_path
from treadle.data.fingerprints import are_other_data, are_reordered, dataset_of, describe_data
from treadle.data.readers import Reader
from treadle.data.sampling import length_of
from treadle.engine.run import Run
from treadle.errors import ConfigError, TreadleError, listing
from treadle.model.modules import checksums
from treadle.optim.groups import as_text
from treadle.secrets import masked
from treadle.state import COUNTER_OF_UNIT
from treadle.system import backends
from treadle.system.snapshot import Snapshot
from treadle.system.trees import map_leaves
from treadle.weights.load import weights_digest
from treadle.weights.sources import read_source

log = logging.getLogger(__name__)
#: The data, the settings and torch's seed under which a run has taken steps.
Stage = dict[str, Any]
TRAIN = "train_loader"
#: The first step cannot be repeated without these, and they cannot safely be called twice.
_BEFORE_FIRST_STEP = ("on_fit_start", "on_epoch_start", "on_step_start")
_BETWEEN_STEPS = ("on_epoch_start", "on_step_start", "on_step_end", "on_valid_end", "on_epoch_end")
#: These options may change a step's random numbers or its rounding, and yet define no other run.
_HARDWARE = ("compile", "cuda_graph", "strategy", "precision", "accumulate", "micro_batch")
_CLEAR_DIFFERENCE, _CLEAR_IN_16_BITS = 1e-3, 2e-2


class _Ending(NamedTuple):
    """How a fit has left what its hooks may have changed, and the stage that it was."""

    stage: Stage
    settings: dict[str, Any]
    #: Each loader has a reference to what keeps its dataset alive, and that dataset's id and
    #: length.
    datasets: dict[str, tuple[weakref.ref[Any], tuple[int, int | None]]]


#: How the latest fit in each run folder has ended. A later fit in this process that finds things
#: just so belongs to the same stage.
_endings: dict[str, _Ending] = {}


class Identity:
    """Rank 0 looks, and all ranks get its verdict. `prepare` readies the plugins for a step."""

    def __init__(
        self,
        run: Run,
        start: RunStart,
        torch_seed: int | None,
        source_digest: int | None = None,
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        self._run, self._start, self._config = run, start, run.task.config
        self._torch_seed = torch_seed
        self._stage: Stage = run.task.world.on_main(self._describe)
        self.losses = RecordedLosses(run, start.checkpoint is None, prepare)
        #: Whether the folder's run has no step left, and whether this job should have its losses.
        self.is_finished = self._compares_losses = False
        #: Whether a later fit of the same script has edited the weights, and taken the run on.
        self.is_overtaken = False
        self.state: dict[str, Any] = {"stages": [self._stage], "init_from": None}
        self.state |= {"has_edits": False, "defaults": {}, "losses": self.losses.state}
        if self._config.init_from:
            source = masked(self._config.init_from)
            self.state["init_from"] = {"source": source, "digest": source_digest}

    # Describing

    def _readers(self) -> dict[str, Any]:
        return {TRAIN: self._run.data.reader} | self._run.valid_sets

    def _settings(self) -> dict[str, Any]:
        traits, recorded = traits_of(self._config), edits.as_recorded(self._config)
        defining = {name: x for name, x in recorded.items() if traits[name].defines_run}
        del defining["init_from"]
        return dict(map_leaves(lambda x: "a path" if is_path(x) else x, defining))

    def _describe(self) -> Stage:
        run, stage = self._run, dict[str, Any](data={}, settings=self._settings())
        ending = _endings.get(str(self._start.home)) if self._start.checkpoint else None
        if ending and ending.settings == stage["settings"]:
            stage["settings"] = ending.stage["settings"]
        for name, reader in self._readers().items():
            holder, left = ending.datasets.get(name, (None, None)) if ending else (None, None)
            if ending and holder and holder() is not None and left == _id_and_length(reader):
                stage["data"][name] = ending.stage["data"][name]
            else:  # A rank's own share has another length on another number of ranks.
                share = "" if reader.shared else f" of {run.task.world.size}"
                stage["data"][name] = {key + share: x for key, x in describe_data(reader).items()}
        built = {
            f"the {optimizer.name} optimiser": as_text(optimizer.initial)
            for optimizer in run.optimizers
        }
        for one in run.optimizers:  # A scheduler's state may follow from the number of ranks.
            name = f"the {one.name} scheduler over {run.task.total_steps} steps"
            built[name] = as_text(
                [(str(scheduler), scheduler.initial) for scheduler in one.schedulers]
            )
        stage["built"] = {name: zlib.crc32(text.encode()) for name, text in built.items()}
        stage["batch"] = [run.data.reader.batch_size, run.length.step_samples]
        return stage | {"torch_seed": self._torch_seed}

    def note_ending(self) -> None:
        with contextlib.suppress(Exception):  # A fit's own error comes first.
            readers = self._readers().items()
            datasets = {
                name: (self._holder(reader), _id_and_length(reader)) for name, reader in readers
            }
            _endings[str(self._start.home)] = _Ending(self._stage, self._settings(), datasets)

    def _holder(self, reader: Reader) -> weakref.ref[Any]:
        """A list has no weak references, so its loader or its trainer stands for it."""
        for holder in (dataset_of(reader), reader.loader):
            with contextlib.suppress(TypeError):
                return weakref.ref(holder)
        return weakref.ref(self._run.task)

    # Comparing

    def continue_from(self, saved: Mapping[str, Any], is_chosen: bool) -> list[str]:
        """Refuse another run's state, unless it `is_chosen`. Returns the loaders that differ."""
        earlier, stages = saved["identity"], saved["identity"]["stages"]
        stage, self.is_finished = self._stage, self._is_finished(saved)
        if earlier["has_edits"] and self.is_finished:
            whole = [x for x in limits(self._config) if x[1] in ("steps", "epochs")]
            is_past = any(saved[COUNTER_OF_UNIT[unit]] > most for _, unit, most in whole)
            self.is_overtaken = is_past or (
                not is_chosen and bool(self._differences(stages[-1], saved))
            )
        if not is_chosen:
            self._run.task.world.on_main(lambda: self._check_source(earlier["init_from"]))
        if not is_chosen and self.is_finished and stages:
            if all(
                by_stage := [self._differences(earlier_stage, saved) for earlier_stage in stages]
            ):
                self.refuse(by_stage[-1], would_extend=not _other_data(stages[-1], stage))
            self.losses.state |= earlier["losses"]
            self.state = earlier | {"losses": self.losses.state}
            data = [(stages[-1]["data"].get(name, {}), x) for name, x in stage["data"].items()]
            self._compares_losses = not (by_stage[-1] or any(are_reordered(*pair) for pair in data))
            self._refuse_other_loss(self.losses.first_step_difference)
            return []
        other = _other_data(stages[-1], stage) if stages else []
        if other and not is_chosen:
            self.refuse(self._differences(stages[-1], saved)[: len(other)])
        stages = [*(earlier_stage for earlier_stage in stages if earlier_stage != stage), stage]
        self.state = earlier | {"stages": stages, "losses": self.losses.state}
        return other

    def check_finished_run(self) -> None:
        """Refuse an edited script, or warn that nothing was trained.

        This is called after a resumed run's starting hooks.
        """
        self._refuse_other_loss(self.losses.validation_difference)
        if self.is_finished and self._run.task.world.is_main:
            log.warning(
                "%s has finished, so nothing was trained. To train on, raise its limit. To train "
                "anew, choose a new run_dir or set resume: restart.",
                self._start.home,
            )

    def _refuse_other_loss(self, compare: Callable[[], str | None]) -> None:
        if self._compares_losses and (difference := compare()):
            self.refuse([difference], would_extend=True)

    def _is_finished(self, saved: Mapping[str, Any]) -> bool:
        patience = self._config.patience
        is_spent = patience is not None and saved["monitor"]["waited"] >= patience
        return is_spent or any(saved[COUNTER_OF_UNIT[u]] >= n for _, u, n in limits(self._config))

    def _differences(self, old: Stage, saved: Mapping[str, Any]) -> list[str]:
        new = self._stage
        differences = [
            "other training data" if name == TRAIN else f"other data in the set '{name}'"
            for name in _other_data(old, new)
        ]
        if None not in (seeds := (old["torch_seed"], new["torch_seed"])) and seeds[0] != seeds[1]:
            differences.append("torch.manual_seed({}), and not {}".format(*seeds))
        # A limit bears on the result only if the run has gone past it.
        passed = [n for n, u, most in limits(self._config) if saved[COUNTER_OF_UNIT[u]] > most]
        idle = {*LIMITS, "seed"} - (set(passed) - {"max_time"})
        if old["batch"][1] and old["batch"][1] == new["batch"][1]:
            idle |= {"accumulate", "global_batch"}
        elif old["batch"][0] != new["batch"][0]:
            differences.append(f"batch_size: {old['batch'][0]} -> {new['batch'][0]}")
        counted = {name: value for name, value in new["settings"].items() if name not in idle}
        differences += edits.describe_changes(old["settings"], counted)
        differences += [
            f"{n} was another" for n, x in new["built"].items() if old["built"].get(n, x) != x
        ]
        return differences

    def _check_source(self, earlier: Mapping[str, Any] | None) -> None:
        """The same weights may lie in another place, and the option may have been dropped."""
        source = self._config.init_from
        if source is None or (earlier and earlier["source"] == masked(source)):
            return
        with contextlib.suppress(TreadleError):
            if earlier and earlier["digest"] == weights_digest(read_source(source)):
                return
        self.refuse([f"init_from: {earlier and earlier['source']} -> {source}"])

    def refuse(self, differences: list[str], would_extend: bool = False) -> NoReturn:
        """`would_extend`: the same differences would be taken, if a step were left."""
        run = "another run, with no step left to take" if would_extend else "another run"
        raise ConfigError(
            f"{self._start.home} holds {run}: {listing(differences, 5)}. For a run of its own, "
            "name a new run_dir or set resume: restart. To go on with this one, "
            f"{'raise the limit, or ' * would_extend}set resume: {self._start.checkpoint}"
        )


def _other_data(old: Stage, new: Stage) -> list[str]:
    return [n for n, now in new["data"].items() if are_other_data(old["data"].get(n, {}), now)]


def _id_and_length(reader: Reader) -> tuple[int, int | None]:
    return id(dataset_of(reader)), length_of(dataset_of(reader))


class RecordedLosses:
    """`state` goes into the checkpoint. `prepare` readies the plugins for a step."""

    def __init__(self, run: Run, is_new: bool, prepare: Callable[[], None]) -> None:
        self._run, self._prepare = run, prepare
        self.state: dict[str, Any] = {}
        self._initial_inputs = self._inputs() if is_new and self._can_repeat_first() else None

    def _can_repeat_first(self) -> bool:
        run, reader = self._run, self._run.data.reader
        has_hooks = any(name in run.hooks for name in _BEFORE_FIRST_STEP)
        is_on_policy = reader.holds_model or run.task.config.read_ahead is False
        return reader.can_repeat and run.source is run.data and not (has_hooks or is_on_policy)

    def _inputs(self) -> int | None:
        """A checksum of the parameters, the buffers and the attributes that a step could read."""
        roots = self._run.strategy.modules.roots.values()
        tensors = [tensor for root in roots for tensor in (*root.parameters(), *root.buffers())]
        return checksum([checksums(tensors), self._run.user.variables.fingerprint()])

    def _hardware(self) -> int | None:
        task, reader = self._run.task, self._run.data.reader
        device = backends.call(task.device, "get_device_name", task.device) or task.device.type
        machine = [device, torch.backends.cpu.get_cpu_capability(), str(torch.__version__)]
        workers = getattr(reader.loader, "num_workers", 0)  # Workers share out a stream.
        loading = [reader.batch_size, None if reader.shared else workers]
        options = [getattr(task.config, name) for name in _HARDWARE]
        return checksum([machine, task.world.size, loading, options])

    def _conditions(self) -> int | None:
        """A checksum of all that the run has changed, and that a validation step could read."""
        user = self._run.user
        changes = [user.edits.state_dict(), user.objects().state_dict()]
        return checksum([self._hardware(), self._inputs(), changes])

    # Recording

    def note_first_step(self) -> None:
        """Record the loss of the run's first step. All ranks call this after that step."""
        initial, self._initial_inputs = self._initial_inputs, None
        has_validated = any(
            trigger.last_step == 0 for trigger in self._run.control.validation.values()
        )
        if initial is not None and not has_validated:
            conditions = [self._hardware(), initial]
            self.state["first"] = {"conditions": conditions, "losses": self._step_losses()}

    def _step_losses(self) -> dict[str, float]:
        means = self._run.metrics.means.compute(self._run.task.world.data)
        return {name: value for name, value in means.items() if name.endswith("/loss")}

    @contextlib.contextmanager
    def noting_validation(self) -> Iterator[None]:
        """Record the first loss of this block's validation, if that may be the run's last."""
        run = self._run
        may_be_last = run.control.stop_reason() or run.task.config.patience is not None
        self.state.pop("validation", None)
        if not may_be_last or "on_valid_start" in run.hooks:
            yield
            return
        conditions = self._conditions()
        with run.evaluator.noting_first_batch() as first:
            yield
        if first:
            self.state["validation"] = first | {"conditions": conditions}

    # Comparing. All ranks call these, and get rank 0's answer.

    def first_step_difference(self) -> str | None:
        """Call it before the checkpoint is loaded."""
        stored, world = self.state.get("first"), self._run.task.world
        if not (stored and self._can_repeat_first()):
            return None
        if not world.broadcast(stored["conditions"] == [self._hardware(), self._inputs()]):
            return None
        return self._difference("first step's", stored["losses"], self._repeat_first_step)

    def _repeat_first_step(self) -> dict[str, float]:
        run = self._run
        with (
            run.user.all_weights().snapshot(),
            run.user.variables.private_snapshot(),
            run.parts(weights=False).snapshot(),
            Snapshot().entries(vars(run.control)).entries(vars(run.control.requests)),
        ):
            self._prepare()
            with run.data.reader.snapshot(), contextlib.closing(run.data):
                run.take_step()
            return self._step_losses()

    def validation_difference(self) -> str | None:
        """Call it once the checkpoint is loaded, and the starting hooks have been repeated."""
        run, stored = self._run, self.state.get("validation")
        reader = stored and run.valid_sets.get(stored["set"])
        if not (stored and reader and reader.can_repeat) or "on_valid_start" in run.hooks:
            return None
        if not run.task.world.broadcast(stored["conditions"] == self._conditions()):
            return None

        def repeat() -> dict[str, float]:
            with run.user.parts(weights=False).snapshot(), run.user.variables.private_snapshot():
                first = run.evaluator.score_first_batch(stored["set"], reader)
            # A hook may have changed the data in the course of the run.
            has_hooks = any(name in run.hooks for name in _BETWEEN_STEPS)
            is_other_batch = has_hooks and first.get("batch") != stored["batch"]
            return {} if is_other_batch else first.get("losses", {})

        return self._difference("last validation's first", stored["losses"], repeat)

    def _difference(
        self, which: str, stored: Mapping[str, float], repeat: Callable[[], dict[str, float]]
    ) -> str | None:
        task = self._run.task
        is_wide = task.config.precision == "fp32" and all(
            param.element_size() > 2 for param in task.model.parameters()
        )
        clear = _CLEAR_DIFFERENCE if is_wide else _CLEAR_IN_16_BITS

        def differing(old: Mapping[str, float], new: Mapping[str, float]) -> list[str]:
            finite = [name for name in old if math.isfinite(old[name] + new.get(name, math.nan))]
            return [
                n for n in finite if not math.isclose(old[n], new[n], rel_tol=clear, abs_tol=1e-6)
            ]

        # A step that fails, as for lack of memory, proves nothing. Ranks raise our errors together.
        with contextlib.suppress(Exception if task.world.size == 1 else TreadleError):
            now = task.world.broadcast(repeat())
            # A loss that differs from itself has noise that no seed governs.
            names = differing(stored, now)
            if names and not differing(now, task.world.broadcast(repeat())):
                new, old = now[names[0]], stored[names[0]]
                return f"this script's {which} loss is {new:.4g}, where that run's was {old:.4g}"
        return None
