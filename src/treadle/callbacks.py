"""Callbacks that connect a run to other tools."""

from collections.abc import Mapping
from typing import Any

from treadle.errors import ConfigError, import_extra
from treadle.trainer import Trainer

__all__ = ["OptunaPruning"]


class OptunaPruning:
    """Reports the monitored value to an Optuna trial after each validation.

    A pruned run stops and saves as usual, and `fit` then raises `optuna.TrialPruned` on every rank.

    Args:
        trial: Optuna's trial. Only rank 0 needs it, and the others may pass None.
    """

    def __init__(self, trial: Any) -> None:
        self._optuna = import_extra("optuna", "optuna")
        self._trial = trial
        self._reports = 0
        self._pruned = False

    def on_fit_start(self, trainer: Trainer) -> None:
        """Check that the study and the run agree on which direction is better."""
        monitored = trainer._treadle.monitored
        assert monitored is not None
        mode = monitored.mode(monitored.main)

        def check() -> None:
            study = getattr(self._trial, "study", None)
            if study is not None and not study.direction.name.lower().startswith(mode):
                raise ConfigError(
                    f"the study's direction is {study.direction.name.lower()}, but "
                    f"{monitored.main} has mode {mode}, so the best trials would be pruned. Use "
                    f'direction="{mode}imize", and have the objective return that metric.'
                )

        trainer.world.on_main(check)
        if self._pruned:
            trainer.stop()

    def on_valid_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Report the monitored value, and stop the run if the trial is pruned."""
        monitored = trainer._treadle.monitored
        name = monitored.main if monitored else None
        if name is None or name not in metrics or self._pruned:
            return

        def ask() -> bool:
            # Reports are numbered by count, so that trials with different batch sizes are compared
            # at the same point.
            self._trial.report(metrics[name], self._reports)
            return bool(self._trial.should_prune())

        self._pruned = trainer.world.on_main(ask)
        self._reports += 1
        if self._pruned:
            trainer.stop()

    def on_fit_end(self, trainer: Trainer) -> None:
        """Raise `optuna.TrialPruned` if the trial was pruned."""
        if self._pruned:
            raise self._optuna.TrialPruned(f"pruned at step {trainer.state.step}")

    def state_dict(self) -> dict[str, Any]:
        """The number of reports, and whether the trial is pruned."""
        return {"reports": self._reports, "pruned": self._pruned}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what `state_dict` has returned."""
        self._reports, self._pruned = state["reports"], state["pruned"]
