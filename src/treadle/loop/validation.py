"""A round of validation: its hooks, each set's figures, and their pictures."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from treadle.compute.runtime import Runtime
from treadle.data.feed import Window
from treadle.data.sources import Source
from treadle.errors import ConfigError
from treadle.loop.evaluation import Evaluator, flatten
from treadle.loop.hooks import Hooks
from treadle.state import State


@dataclass
class Checks:
    """What the user's trainer supplies."""

    valid_step: Callable[[Any], Any]
    batch_weight: Callable[[Any], Any]
    valid_metrics: Callable[[], Mapping[str, Any]]
    #: None if the trainer draws nothing.
    log_pictures: Callable[[Any, str], None] | None
    whole_set: Callable[[Iterable[Any]], Any] | None
    after_set: Callable[[str, Mapping[str, float]], None]


class Validator:
    def __init__(
        self, runtime: Runtime, evaluator: Evaluator, state: State, hooks: Hooks, checks: Checks
    ) -> None:
        self._config, self._world = runtime.config, runtime.world
        self.evaluator, self._state, self._hooks, self._checks = evaluator, state, hooks, checks

    def run(
        self,
        sources: Mapping[str, Source],
        latest: Mapping[str, float],
        own_sets: Sequence[str],
        signal: Callable[[], int] = int,
    ) -> dict[str, float]:
        """`own_sets` names the trainer's sets, if `sources` are among them.

        Raises Interrupted once `signal` gives a number on any rank.
        """
        metrics: dict[str, float] = {}
        with self.evaluator.session():
            self._hooks.call("on_valid_start")
            try:
                for name, source in sources.items():
                    self._state.valid_set = name
                    own = self._config.validation.get(name) if own_sets else None
                    figures = self._measure(name, source, own.max_batches if own else None, signal)
                    metrics |= {f"{name}/{key}": value for key, value in figures.items()}
            finally:
                self._state.valid_set = None
            metrics |= self._set_means({**latest, **metrics}, sources, own_sets or list(sources))
            self._hooks.call("on_valid_end", metrics)
        # Rank 0's figures decide, even if a hook has added some of its own rank's.
        return self._world.broadcast(flatten("", metrics))

    def _measure(
        self, name: str, source: Source, limit: int | None, signal: Callable[[], int]
    ) -> dict[str, float]:
        checks, evaluator = self._checks, self.evaluator
        for metric in (aggregates := checks.valid_metrics()).values():
            metric.reset()
        drawn = self._config.pictures.batches if checks.log_pictures else []
        figures = evaluator.means(
            source, checks.valid_step, checks.batch_weight, limit, drawn, signal
        )
        for key, metric in aggregates.items():
            figures |= flatten(key, self._compute(metric))
        if checks.whole_set:
            figures |= evaluator.over_share(source, limit, checks.whole_set)
        for number, batch in evaluator.kept_batches() if drawn else ():
            self._draw(batch, f"{name}/batch{number}")
        if drawn:
            checks.after_set(name, figures)
        return figures

    def _compute(self, metric: Any) -> Any:
        """torchmetrics' own gather aborts on the empty state of a rank that had no batch."""

        def gather(state: Tensor, group: Any = None) -> list[Tensor]:
            found = self._world.gather(state.cpu())
            return [theirs.to(state.device) for theirs in found if theirs.numel()] or [state]

        parts = metric.modules() if isinstance(metric, nn.Module) and self._world.size > 1 else ()
        with contextlib.ExitStack() as undo:
            for part in parts:
                if getattr(part, "dist_sync_fn", gather) is None:
                    vars(part)["dist_sync_fn"] = gather
                    undo.callback(setattr, part, "dist_sync_fn", None)
            return metric.compute()

    def _set_means(
        self, known: Mapping[str, float], validated: Iterable[str], sets: Sequence[str]
    ) -> dict[str, float]:
        """From each set's latest value, once all sets have one."""
        means = {}
        for key in self._config.mean_over_sets:
            if lacking := [name for name in validated if f"{name}/{key}" not in known]:
                raise ConfigError(
                    f"mean_over_sets names '{key}', which '{lacking[0]}' does not give."
                )
            if all(f"{name}/{key}" in known for name in sets):
                means[f"mean/{key}"] = sum(known[f"{name}/{key}"] for name in sets) / len(sets)
        return means

    def draw_training(self, window: Window) -> None:
        if self._checks.log_pictures and (first := self._world.broadcast(window.loaded[:1])):
            with self.evaluator.session():
                self._draw(first[0].batch, "train")

    def _draw(self, batch: Any, name: str) -> None:
        draw = self._checks.log_pictures
        assert draw is not None
        self.evaluator.call(lambda placed: draw(placed, name), batch)
