"""What a run is, so that a folder continues only the run that made it."""

import contextlib
import functools
import inspect
import logging
import sys
import types
import weakref
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from torch import nn

from treadle.checkpoint import weights
from treadle.checkpoint.finding import read_source
from treadle.checkpoint.folder import Start
from treadle.config import edits
from treadle.config.length import LIMITS, limits
from treadle.config.traits import traits_of
from treadle.data.digests import is_path
from treadle.data.identity import are_other_data, dataset_of, sample_digests, stored_digests
from treadle.errors import ConfigError, TreadleError, listing
from treadle.loop.hooks import NAMES
from treadle.loop.run import Run
from treadle.optim.settings import as_text
from treadle.secrets import masked
from treadle.state import COUNTER_OF_UNIT
from treadle.system.trees import map_leaves

log = logging.getLogger(__name__)
#: The data, the settings, the code and torch's seed under which a run has taken steps.
Stage = dict[str, Any]
TRAIN = "train_loader"
_STEPS = ("train_step", "valid_step", "batch_weight", "embed", "joint_loss")


class _Ending(NamedTuple):
    """How a fit with hooks left what they may have changed, and the stage that it was."""

    stage: Stage
    left: Stage
    datasets: dict[str, Any]


#: By run folder. A later fit in this process that finds things just so is of that stage too.
_endings: dict[str, _Ending] = {}


class Identity:
    """Rank 0 looks, and all ranks get its verdict."""

    def __init__(self, run: Run, start: Start, torch_seed: int | None) -> None:
        self._run, self._start, self._config = run, start, run.task.config
        self._torch_seed = torch_seed
        self._stage: Stage = run.task.world.on_main(self._describe_start)
        self.state: dict[str, Any] = {"stages": [self._stage], "init_from": None}
        self.state["has_old_defaults"] = False
        if self._config.init_from:
            digest = weights.source_digest(run.task.model)
            self.state["init_from"] = {"source": masked(self._config.init_from), "digest": digest}

    # Describing

    def _readers(self) -> dict[str, Any]:
        return {TRAIN: self._run.data.reader} | self._run.valid_sets

    def _describe(self) -> Stage:
        run, traits = self._run, traits_of(self._config)
        recorded = edits.as_recorded(self._config).items()
        settings = {
            name: x for name, x in recorded if traits[name].defines_run and name != "init_from"
        }
        # A rank's own share has another length on another number of ranks.
        shares = {
            n: "" if one.shared else f" of {run.task.world.size}"
            for n, one in self._readers().items()
        }
        return {
            "data": {
                name: {key + shares[name]: x for key, x in stored_digests(reader).items()}
                for name, reader in self._readers().items()
            },
            "settings": map_leaves(lambda x: "a path" if is_path(x) else x, settings),
            "code": _code_of(run),
        }

    def _describe_start(self) -> Stage:
        run, stage, ending = self._run, self._describe(), _endings.get(str(self._start.home))
        for name, reader in self._readers().items():
            is_left = ending and ending.left["data"].get(name) == stage["data"][name]
            if ending and is_left and ending.datasets[name]() in (None, _id_of(reader)):
                stage["data"][name] = ending.stage["data"][name]
            elif self._config.read_ahead is not False and (
                reader.shared or run.task.world.size == 1
            ):
                stage["data"][name] |= sample_digests(reader)
        for key in ("settings", "code"):
            if ending and ending.left[key] == stage[key]:
                stage[key] = ending.stage[key]
        built = {f"the {one.name} optimiser": as_text(one.initial) for one in run.optimizers}
        for one in run.optimizers:  # A scheduler's state may follow from the number of ranks.
            name = f"the {one.name} scheduler over {run.task.total_steps} steps"
            built[name] = as_text([(str(own), own.initial) for own in one.schedulers])
        stage["built"] = {name: zlib.crc32(text.encode()) for name, text in built.items()}
        stage["batch"] = [run.data.reader.batch_size, run.length.step_samples]
        return stage | {"torch_seed": self._torch_seed}

    def note_ending(self) -> None:
        if self._run.task.world.is_main and any(name in self._run.hooks for name in NAMES):
            with contextlib.suppress(Exception):  # A fit's own error comes first.
                datasets = {name: _watch(reader) for name, reader in self._readers().items()}
                _endings[str(self._start.home)] = _Ending(self._stage, self._describe(), datasets)

    # Comparing

    def continue_from(self, saved: Mapping[str, Any], is_chosen: bool) -> list[str]:
        """Refuse another run's state, unless it `is_chosen`. Returns the loaders that differ."""
        earlier = saved["identity"]
        stages, stage = earlier["stages"], self._stage
        finished = self._is_finished(saved)
        if not is_chosen:
            self._run.task.world.on_main(lambda: self._check_source(earlier["init_from"]))
        if not is_chosen and finished and stages:
            if all(found := [self._differences(one, saved) for one in stages]):
                self.refuse(found[-1], would_extend=not _other_data(stages[-1], stage))
            self.state = dict(earlier)
            return []
        other = _other_data(stages[-1], stage) if stages else []
        if other and not is_chosen:
            self.refuse(self._differences(stages[-1], saved)[: len(other)])
        self.state = earlier | {"stages": [*(one for one in stages if one != stage), stage]}
        return other

    def _is_finished(self, saved: Mapping[str, Any]) -> bool:
        patience = self._config.patience
        is_spent = patience is not None and saved["monitor"]["waited"] >= patience
        return is_spent or any(saved[COUNTER_OF_UNIT[u]] >= n for _, u, n in limits(self._config))

    def _differences(self, old: Stage, saved: Mapping[str, Any]) -> list[str]:
        new = self._stage
        found = [
            "other training data" if name == TRAIN else f"other data in the set '{name}'"
            for name in _other_data(old, new)
        ]
        if None not in (seeds := (old["torch_seed"], new["torch_seed"])) and seeds[0] != seeds[1]:
            found.append("torch.manual_seed({}), and not {}".format(*seeds))
        # A limit bears on the result only if the run has gone past it.
        passed = [n for n, u, most in limits(self._config) if saved[COUNTER_OF_UNIT[u]] > most]
        idle = {*LIMITS, "seed"} - (set(passed) - {"max_time"})
        if old["batch"][1] and old["batch"][1] == new["batch"][1]:
            idle |= {"accumulate", "global_batch"}
        elif old["batch"][0] != new["batch"][0]:
            found.append(f"batch_size: {old['batch'][0]} -> {new['batch'][0]}")
        counted = {name: value for name, value in new["settings"].items() if name not in idle}
        found += edits.describe_changes(old["settings"], counted)
        for key in ("built", "code"):
            found += [f"{n} was another" for n, x in new[key].items() if old[key].get(n, x) != x]
        return found

    def _check_source(self, earlier: Mapping[str, Any] | None) -> None:
        """The same weights may lie in another place, and the option may have been dropped."""
        source = self._config.init_from
        if source is None or (earlier and masked(earlier["source"]) == masked(source)):
            return
        with contextlib.suppress(TreadleError):
            if earlier and earlier["digest"] == weights.digest_of(read_source(source)):
                return
        self.refuse([f"init_from: {earlier and earlier['source']} -> {source}"])

    def refuse(self, differences: list[str], would_extend: bool = False) -> NoReturn:
        """`would_extend`: the same differences would be taken, if a step were left."""
        run = "another run, with no step left to take" if would_extend else "another run"
        raise ConfigError(
            f"{self._start.home} holds {run}: {listing(differences, 5)}. For a run of its own, "
            "name a new run_dir. To go on with this one, "
            f"{'raise the limit, or ' * would_extend}set resume: {self._start.checkpoint}"
        )


def _other_data(old: Stage, new: Stage) -> list[str]:
    return [n for n, now in new["data"].items() if are_other_data(old["data"].get(n, {}), now)]


def _id_of(reader: Any) -> int:
    return id(dataset_of(reader))


def _watch(reader: Any) -> Any:
    """Gives the dataset's id while it lives. None for a list, whose contents tell all."""
    try:
        alive = weakref.ref(dataset_of(reader))
    except TypeError:
        return lambda: None
    return lambda: id(alive())


def _code_of(run: Run) -> dict[str, int]:
    """Digests of the steps, the layers and the losses. Bytecode is one Python version's."""
    task, found = run.task, {name: getattr(run.task, name, None) for name in _STEPS}
    for name, value in vars(task).items():
        if not name.startswith("_") and not name.endswith(("optimizer", "scheduler", "_loader")):
            entries = value.items() if type(value) is dict and len(value) < 100 else [("", value)]
            found |= {f"{name}.{key}".rstrip("."): x for key, x in entries}
    version = "{}.{}".format(*sys.version_info)
    return {
        f"{name} (Python {version})": zlib.crc32(repr(_outline(value)).encode())
        for name, value in found.items()
        if callable(value)
    }


def _forward(module: nn.Module) -> Any:
    return inspect.getattr_static(type(module), "forward")  # TorchScript's needs an instance.


def _outline(value: Any) -> Any:
    if isinstance(value, functools.partial):
        plain = {k: v for k, v in value.keywords.items() if isinstance(v, int | float | str)}
        return _outline(value.func), plain
    if isinstance(value, nn.Module):
        return [(_outline(_forward(one)), one.extra_repr()) for one in value.modules()]
    if isinstance(value, types.CodeType):
        constants = [_outline(x) for x in value.co_consts if not isinstance(x, str | frozenset)]
        return value.co_code, value.co_names, constants
    if not callable(value):
        return value
    function = getattr(value, "__func__", value)
    module = getattr(function, "__module__", None) or ""
    is_users = not module.startswith(("torch", "treadle")) and hasattr(function, "__code__")
    if is_users and "site-packages" not in function.__code__.co_filename:
        return _outline(function.__code__)
    return getattr(function, "__qualname__", type(function).__name__)
