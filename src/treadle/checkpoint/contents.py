"""What a checkpoint holds: the state of each of a run's parts. docs/reference/format.md lists the
keys.
"""

import bisect
import contextlib
import json
import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.history import HistoryFile, add_lost_rows, earlier_rows, logged_rows
from treadle.checkpoint.identity import Identity
from treadle.checkpoint.resume import Rewind, fit_to_settings
from treadle.checkpoint.run_folder import RunStart, names_checkpoint
from treadle.checkpoint.writer import rank_differences
from treadle.distributed.world import World
from treadle.engine.run import Run
from treadle.errors import CheckpointError, ConfigError, listing
from treadle.loggers.means import MetricLogger, of_all_ranks
from treadle.model import copies, precision
from treadle.model.modules import checksums
from treadle.optim.optimizer import evaluation_weights
from treadle.system.snapshot import Field, Parts, Snapshot
from treadle.weights import frozen
from treadle.weights.state_dicts import module_state

log = logging.getLogger(__name__)
_LOOP = "loop."
#: Whatever else a checkpoint lacks starts anew.
_NEEDED = (
    *("config", "facts", "data", "ranks", "optimizers", "guards", "schedules", "ledger"),
    *("monitor", "reporter", "extra", "loop.counters", "loop.triggers", "loop.data", "identity"),
)


class CheckpointContents:
    """A checkpoint is the state of every part, with a description of the run."""

    def __init__(self, run: Run, start: RunStart, identity: Identity) -> None:
        self._run, self._start, self._world = run, start, run.task.world
        self._identity = identity
        self.trained = TrainedModules(run)
        self._variables = (
            run.user.variables.snapshot() if run.task.config.on_diverge == "rewind" else Snapshot()
        )
        self.description: dict[str, Any] = {
            "config": run.user.edits.initial | {"seed": start.seed},
            "facts": {
                "device": run.task.device.type,
                "world_size": self._world.size,
                "strategy": run.reducer.name,
                "batch_size": run.data.reader.batch_size,
                "global_batch": run.length.step_samples,
                "samples_per_pass": run.length.pass_samples,
            },
            "data": {"steps_per_pass": run.length.pass_steps},
        }
        self.history = History(run.metrics, start, self._world)
        #: The step that each of the run's rewinds went back to.
        self.rewinds: list[int] = []
        self.frozen = None
        if not run.task.config.save_frozen:
            self.frozen = frozen.FrozenParameters(run.user.saved_modules(), self._world)
            if run.task.config.on_diverge == "rewind":
                for phase in run.phases:
                    phase.on_start.append(self.frozen.copy_thawed)

    def _folder_parts(self) -> Parts:
        """The records of the run's folder. A resume loads them, but no snapshot undoes them."""
        ledger, rewinds = self._run.control.monitor.ledger, Field(self, "rewinds")
        return Parts(
            {
                "ledger": ledger,
                "reporter": self.history,
                "rewinds": rewinds,
                "trained": self.trained,
            }
        )

    def collect(self, alone: bool = False) -> dict[str, Any]:
        """Gather all that a checkpoint holds.

        With `alone`, the other ranks are not asked, and this rank's state stands for theirs.
        """
        run, parts = self._run, self._folder_parts() | self._run.parts()
        state: dict[str, Any] = {"ema": None} | parts.state_dict()
        if any(optimizer.with_modes for optimizer in run.optimizers):
            state["model_in_training"] = state["model"]
            with evaluation_weights(run.optimizers):
                state["model"] = _copied(module_state(run.task.model))
        if self.frozen:
            self.frozen.leave_out(state, alone)
        if alone:  # The other ranks' loaders cannot take this one's state, and replay instead.
            state["loop.data"] |= {"loader": None, "finished": False}
            state["loop.data"] |= {} if self._world.is_main else {"fingerprints": {}}
        world = World() if alone else self._world
        ranks = rank_differences(state, parts.differing_by_rank(), world)
        return {
            "format": files.FORMAT,
            **run.state.state_dict(),
            "stop_reason": None if run.control.signal else run.control.stop_reason(),
            **self.description,
            "identity": self._identity.state,
            "widened": precision.widened(run.strategy.modules.submodules),
            "buffers": list(run.strategy.modules.buffer_places),
            **_nested(state),
            "ranks": list(map(_nested, ranks)),
        }

    def restore(self, rewind: Rewind | None) -> dict[str, Any]:
        """Load the start's checkpoint. Returns this rank's state, by the parts' names."""
        run, start = self._run, self._start
        saved = self._own_state()
        is_chosen = rewind is not None or names_checkpoint(run.task.config)
        try:
            other_data = self._identity.continue_from(saved, is_chosen)
        except ConfigError:
            # What even `resume: PATH` would refuse comes first, since its remedy is another.
            with run.parts().snapshot():
                self._load(saved, [], rewind)
            raise
        changed = self._load(saved, other_data, rewind)
        if run.ema and "ema" not in saved:
            run.ema.on_weights_loaded()
        run.refresh()
        if self._world.is_main:
            log.info("Continuing from %s, at step %d.", start.checkpoint, run.state.step)
            if changed:
                log.warning("Changed since the checkpoint: %s.", "; ".join(changed))
        return saved

    def _load(
        self, saved: dict[str, Any], other_data: list[str], rewind: Rewind | None
    ) -> list[str]:
        """Returns what has changed since, in words."""
        run = self._run
        if edits := saved.get("config_edits"):
            saved["config_edits"] = run.user.edits.carried_over(saved["config"], edits)
        modules = run.strategy.modules
        thawed = (p for name, p in modules.parameters.items() if name in saved.get("widened", ()))
        precision.widen(modules.submodules.values(), thawed)
        # The user's come first, since a model that does not fit explains more than its optimiser.
        run.user.parts(str(self._start.checkpoint)).load_state_dict(saved)
        changed = fit_to_settings(saved, self.description, run, other_data, rewind)
        (self._folder_parts() | run.loop_parts()).load_state_dict(saved)
        return changed

    def undo_hooks(self) -> None:
        """Before a rewind, set back what hooks have changed, since a checkpoint has only part of
        that.
        """
        self._run.user.undo_hooks()
        self._variables.restore()
        for optimizer in self._run.optimizers:
            optimizer.drop_added_groups()
        if self.frozen:
            self.frozen.put_back_thawed()

    def _own_state(self) -> dict[str, Any]:
        run, path, world = self._run, self._start.checkpoint, self._world
        saved = _flat(self._start.saved)
        self._start.saved.clear()
        if missing := [key for key in _NEEDED if key not in saved]:
            raise CheckpointError(
                f"{path} lacks {listing(missing)}, so the run cannot go on from it. To start from "
                "its weights, name it in init_from, with a new run_dir."
            )
        if saved.get("shards"):
            from treadle.distributed import shards  # Slow to import.

            saved = shards.deferred(saved, path)
            read_by_owner = {"model_in_training", "ema", "optimizers", *run.user.saved_modules()}
            rest = {key: value for key, value in saved.items() if key not in read_by_owner}
            saved |= shards.read_beside(rest, run.strategy.modules.parameters.values())
        frozen.mark_omitted(saved)
        if self.frozen:
            self.frozen.resume(saved)
        saved["model"] = saved.pop("model_in_training", saved["model"])
        if not saved.get("ema"):
            saved.pop("ema", None)

        group = saved["config"]["distributed"]["tensor_parallel"]
        if len(saved["ranks"]) == world.data.size * group:
            return saved | _flat(saved["ranks"][world.data.rank * group + world.rank % group])
        # On another number of ranks, each rank takes rank 0's state, but those sums count only
        # once.
        if not world.is_main:
            means = [key for key in ("loop.means", "loop.epoch_means") if key in saved]
            saved |= {key: of_all_ranks(saved[key]) for key in means} | {"torchmetrics": {}}
        if not run.data.reader.shared:
            saved["loop.data"]["fingerprints"] = {}
        return saved


class TrainedModules:
    """The names of those beside the model that the run has changed, which `init_from` loads too."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._names: set[str] = set()
        self._initial: dict[str, list[float]] = {}

    def _checksums(self) -> dict[str, list[float]]:
        modules = self._run.user.saved_modules().items()
        named = {key.removeprefix(files.ATTRIBUTE): x for key, x in modules if key != "model"}
        named = {name: x for name, x in named.items() if not isinstance(x, copies.Copy)}
        return {
            name: checksums([*module.parameters(), *module.buffers()])
            for name, module in named.items()
            if name not in self._names
        }

    def note_initial(self) -> None:
        self._initial = self._checksums()

    def state_dict(self) -> list[str]:
        self._names |= {
            n for n, now in self._checksums().items() if self._initial.get(n, now) != now
        }
        return sorted(self._names)

    def load_state_dict(self, names: list[str]) -> None:
        self._names = set(names)


class History:
    """The latest metrics and the logged rows, as a part. Most rows are in a file of their own."""

    def __init__(self, metrics: MetricLogger, start: RunStart, world: World) -> None:
        self._metrics, self._start, self._world = metrics, start, world
        self.file = HistoryFile()
        #: The rows from this step on were logged in this folder. A branch has its parent's too.
        self._log_begins = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "latest": self._metrics.latest,
            "row": self._metrics.row,
            "log_begins": self._log_begins,
            **self.file.entry(self._metrics.rows),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._world.jointly(lambda: self._load(state))

    def _load(self, state: Mapping[str, Any]) -> None:
        path, in_place, own_rows = (
            self._start.checkpoint,
            self._start.in_place,
            state["history"].splitlines(),
        )
        assert path is not None
        earlier = earlier_rows(path, state) if self._world.is_main else []  # No other needs them.
        if earlier is None:
            first = json.loads(own_rows[0])["step"]
            rows = logged_rows(path.parent.parent)
            earlier, in_place = [json.dumps(row) for row in rows if row["step"] < first], False
            if not earlier:
                log.warning("%s has lost its %s, so history begins there.", path, files.HISTORY)
        self.file.restore(earlier, state, in_place)
        self._metrics.restore(state["latest"], earlier + own_rows, state["row"])
        # A branch begins its log here. A checkpoint of an earlier release may be a branch's too.
        is_known = self._start.in_place and "log_begins" in state
        self._log_begins = state["log_begins"] if is_known else self._metrics.last_step + 1

    def complete_log(self) -> None:
        """Give metrics.jsonl the rows that it has lost. If that fails, the next resume tries."""
        rows = self._metrics.rows
        first = bisect.bisect_left(rows, self._log_begins, key=lambda row: json.loads(row)["step"])
        with contextlib.suppress(OSError):
            add_lost_rows(self._start.run_dir, rows[first:])


def _nested(state: Mapping[str, Any]) -> dict[str, Any]:
    """Arrange the parts' states as a file has them, with the loop's own parts under one key."""
    loop = {key.removeprefix(_LOOP): x for key, x in state.items() if key.startswith(_LOOP)}
    others = {key: x for key, x in state.items() if not key.startswith(_LOOP)}
    return others | ({"loop": loop} if loop else {})


def _flat(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    loop = {_LOOP + key: value for key, value in checkpoint.get("loop", {}).items()}
    return {key: value for key, value in checkpoint.items() if key != "loop"} | loop


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """Clone a state dict's tensors in place, so that the dict keeps its modules' versions."""
    state.update({key: value.clone() for key, value in state.items() if isinstance(value, Tensor)})
    return state
