"""What a run is, so that a folder continues only the run that made it."""

import contextlib
import logging
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from treadle.checkpoint import weights
from treadle.checkpoint.finding import read_source
from treadle.checkpoint.folder import Start
from treadle.config import edits
from treadle.config.length import LIMITS, limits
from treadle.config.traits import traits_of
from treadle.data.digests import is_path
from treadle.data.identity import are_other_data, are_reordered, dataset_of, describe
from treadle.data.order import length_of
from treadle.data.readers import Reader
from treadle.errors import ConfigError, TreadleError, listing
from treadle.loop.recorded_losses import RecordedLosses
from treadle.loop.run import Run
from treadle.optim.settings import as_text
from treadle.secrets import masked
from treadle.state import COUNTER_OF_UNIT
from treadle.system.trees import map_leaves

log = logging.getLogger(__name__)
#: The data, the settings and torch's seed under which a run has taken steps.
Stage = dict[str, Any]
TRAIN = "train_loader"


class _Ending(NamedTuple):
    """How a fit has left what its hooks may have changed, and the stage that it was."""

    stage: Stage
    settings: dict[str, Any]
    #: For each loader: what keeps its dataset alive, and that dataset's id and length.
    datasets: dict[str, tuple[weakref.ref[Any], tuple[int, int | None]]]


#: By run folder. A later fit in this process that finds things just so is of that stage too.
_endings: dict[str, _Ending] = {}


class Identity:
    """Rank 0 looks, and all ranks get its verdict. `prepare` readies the plugins for a step."""

    def __init__(
        self,
        run: Run,
        start: Start,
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
                stage["data"][name] = {key + share: x for key, x in describe(reader).items()}
        built = {f"the {one.name} optimiser": as_text(one.initial) for one in run.optimizers}
        for one in run.optimizers:  # A scheduler's state may follow from the number of ranks.
            name = f"the {one.name} scheduler over {run.task.total_steps} steps"
            built[name] = as_text([(str(own), own.initial) for own in one.schedulers])
        stage["built"] = {name: zlib.crc32(text.encode()) for name, text in built.items()}
        stage["batch"] = [run.data.reader.batch_size, run.length.step_samples]
        return stage | {"torch_seed": self._torch_seed}

    def note_ending(self) -> None:
        with contextlib.suppress(Exception):  # A fit's own error comes first.
            readers = self._readers().items()
            datasets = {name: (self._holder(one), _id_and_length(one)) for name, one in readers}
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
            if all(found := [self._differences(one, saved) for one in stages]):
                self.refuse(found[-1], would_extend=not _other_data(stages[-1], stage))
            self.losses.state |= earlier["losses"]
            self.state = earlier | {"losses": self.losses.state}
            data = [(stages[-1]["data"].get(name, {}), x) for name, x in stage["data"].items()]
            self._compares_losses = not (found[-1] or any(are_reordered(*pair) for pair in data))
            self._refuse_other_loss(self.losses.first_step_difference)
            return []
        other = _other_data(stages[-1], stage) if stages else []
        if other and not is_chosen:
            self.refuse(self._differences(stages[-1], saved)[: len(other)])
        stages = [*(one for one in stages if one != stage), stage]
        self.state = earlier | {"stages": stages, "losses": self.losses.state}
        return other

    def check_finished_run(self) -> None:
        """Follows the starting hooks of a run that was resumed."""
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
        found += [
            f"{n} was another" for n, x in new["built"].items() if old["built"].get(n, x) != x
        ]
        return found

    def _check_source(self, earlier: Mapping[str, Any] | None) -> None:
        """The same weights may lie in another place, and the option may have been dropped."""
        source = self._config.init_from
        if source is None or (earlier and earlier["source"] == masked(source)):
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
            "name a new run_dir or set resume: restart. To go on with this one, "
            f"{'raise the limit, or ' * would_extend}set resume: {self._start.checkpoint}"
        )


def _other_data(old: Stage, new: Stage) -> list[str]:
    return [n for n, now in new["data"].items() if are_other_data(old["data"].get(n, {}), now)]


def _id_and_length(reader: Reader) -> tuple[int, int | None]:
    return id(dataset_of(reader)), length_of(dataset_of(reader))
