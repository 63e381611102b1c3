"""Settles which metrics a run monitors, and whether lower or higher is better."""

import re
from collections.abc import Mapping, Sequence

from treadle.config.options import SetConfig, TrainConfig
from treadle.errors import ConfigError

_FALLING = (
    "loss losses error errors err mse rmse nmse nrmse mae mape smape l1 l2 lp h1 nll kl kld ce bce "
    "crossentropy residual perplexity ppl bpc bpb bpd wer cer eer fid kid fvd frechet lpips ece "
    "brier crps"
)
_RISING = (
    "acc accuracy top1 top5 precision recall f1 fbeta auc auroc auprc ap map ar mrr ndcg iou "
    "miou jaccard dice r2 psnr ssim bleu rouge rouge1 rouge2 rougel meteor chrf mcc kappa "
    "hr hit hits pearson spearman correlation reward return success sensitivity specificity"
)


def implied_mode(key: str) -> str | None:
    """The direction that a metric's name implies. None if it fits neither direction, or both."""
    words = re.split(r"[^a-z0-9]+", re.sub(r"cross.entropy", "ce", key.lower()))
    # A loss or an error falls, even if it is named after a score, as dice_loss and top1_error are.
    if "loss" in words or words[-1] in ("losses", "error", "errors", "err"):
        return "min"
    falls, rises = (not set(words).isdisjoint(known.split()) for known in (_FALLING, _RISING))
    return None if falls == rises else "min" if falls else "max"


class Monitored:
    """`known` has the modes that a trainer's losses and metric objects tell of, by key.

    `earlier` has those under which a resumed run began, by metric.
    """

    def __init__(
        self,
        config: TrainConfig,
        sets: Sequence[str],
        known: Mapping[str, str],
        earlier: Mapping[str, str],
    ) -> None:
        self._config, self.sets, self._known, self._earlier = config, sets, known, earlier
        #: The metric behind patience and the run's best checkpoint.
        self.main = config.monitor
        if sets and not self.main:
            self.main = metric_of(sets[0], config.validation.get(sets[0], SetConfig()))

    def owner(self, metric: str) -> str | None:
        return max((s for s in self.sets if metric.startswith(f"{s}/")), key=len, default=None)

    def _key(self, metric: str) -> str:
        owner = self.owner(metric)
        return metric.removeprefix(f"{owner}/") if owner else metric.split("/", 1)[-1]

    def find_mode(self, metric: str | None) -> str | None:
        """The run's `mode` is that of its own metric's key, and says nothing of another."""
        sets, key = self._config.validation.items(), self._key(metric or "loss")
        given: list[str | None] = [
            options.mode for name, options in sets if metric_of(name, options) == metric
        ]
        if key == self._key(self.main or "loss"):
            given += [
                self._config.mode,
                (metric != self.main and self.find_mode(self.main)) or None,
            ]
        given += [self._earlier.get(metric or ""), self._known.get(key), implied_mode(key)]
        return next(filter(None, given), None)

    def mode(self, metric: str | None) -> str:
        if (mode := self.find_mode(metric)) is None:
            is_main = metric == self.main
            option = "mode" if is_main else f"validation.{self.owner(metric or '')}.mode"
            raise ConfigError(
                f"cannot tell whether a higher or a lower {metric} is better. Set {option} to max "
                "or min."
            )
        return mode


def metric_of(name: str, config: SetConfig) -> str:
    key = config.monitor or "loss"
    return key if key.startswith(f"{name}/") else f"{name}/{key}"
