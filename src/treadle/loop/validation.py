"""A round of validation: its hooks, each set's figures, and their pictures."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from treadle.data.feed import Window
from treadle.data.sources import Source
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.loop.evaluation import Evaluator, flatten
from treadle.loop.hooks import Hooks
from treadle.loop.recipe import Recipe
from treadle.system import seeding
from treadle.system.signals import Signals


class Validator:
    """Pictures are drawn only if it `draws`, since outside a fit they have nowhere to go."""

    def __init__(
        self, recipe: Recipe, world: World, evaluator: Evaluator, hooks: Hooks, draws: bool
    ) -> None:
        self._recipe, self._config, self._state = recipe, recipe.config, recipe.state
        self._world, self._evaluator, self._hooks = world, evaluator, hooks
        self._log_pictures = recipe.log_pictures if draws else None

    def run(
        self,
        sources: Mapping[str, Source],
        latest: Mapping[str, float],
        own_sets: Sequence[str],
        signals: Signals | None = None,
    ) -> dict[str, float]:
        """`own_sets` names the trainer's sets, if `sources` are among them.

        Raises Interrupted once any rank's `signals` has received one.
        """
        metrics: dict[str, float] = {}
        with self._evaluator.session():
            self._hooks.call("on_valid_start")
            try:
                for name, source in sources.items():
                    self._state.valid_set = name
                    own = self._config.validation.get(name) if own_sets else None
                    figures = self._measure(name, source, own.max_batches if own else None, signals)
                    metrics |= {f"{name}/{key}": value for key, value in figures.items()}
            finally:
                self._state.valid_set = None
            metrics |= self._set_means({**latest, **metrics}, sources, own_sets or list(sources))
            self._evaluator.reseed(-3)
            self._hooks.call("on_valid_end", metrics)
        # Rank 0's figures decide, even if a hook has added some of its own rank's.
        return self._world.broadcast(flatten("", metrics))

    def _measure(
        self, name: str, source: Source, limit: int | None, signals: Signals | None
    ) -> dict[str, float]:
        recipe, evaluator = self._recipe, self._evaluator
        for metric in (aggregates := recipe.valid_metrics()).values():
            metric.reset()
        drawn = self._config.pictures.batches if self._log_pictures else []
        figures = evaluator.means(
            source, recipe.valid_step, recipe.batch_weight, limit, drawn, signals
        )
        for key, metric in aggregates.items():
            figures |= flatten(key, self._compute(metric))
        if recipe.whole_set:
            figures |= evaluator.over_share(source, limit, recipe.whole_set)
        for number, batch in evaluator.kept_batches() if drawn else ():
            self._draw(batch, f"{name}/batch{number}")
        if drawn and recipe.draw_figures:
            recipe.draw_figures(name, figures)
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

    def predict(self, source: Source, name: str | None, seed: int) -> Any:
        before, self._state.valid_set = self._state.valid_set, name
        try:
            with self._evaluator.session(seeding.derive(seed, "prediction", name or "")):
                return self._evaluator.outputs(source, self._recipe.predict_step)
        finally:
            self._state.valid_set = before

    def draw_training(self, window: Window) -> None:
        if self._log_pictures and (first := self._world.broadcast(window.loaded[:1])):
            with self._evaluator.session():
                self._draw(first[0].batch, "train")

    def _draw(self, batch: Any, name: str) -> None:
        draw = self._log_pictures
        assert draw is not None
        self._evaluator.call(lambda placed: draw(placed, name), batch)
