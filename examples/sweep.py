"""Search for a learning rate and a weight decay: python examples/sweep.py [key=value ...]"""

import sys
from pathlib import Path

import optuna
import torch
import torch.nn.functional as F
from digits import accuracy, load_digits, small_cnn
from torch.utils.data import DataLoader

from treadle import DivergedError, SupervisedTrainer, load_config
from treadle.callbacks import OptunaPruning

DEFAULTS = {
    "max_epochs": 4,
    "monitor": "valid/accuracy",
    "mode": "max",
    "progress": "off",
    "extra": {"trials": 10},
}


def main():
    train, valid = load_digits()
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(valid, 250)

    def objective(trial):
        config = load_config(DEFAULTS, sys.argv[1:])
        config.optimizer["lr"] = trial.suggest_float("lr", 1e-5, 1e-1, log=True)
        config.optimizer["weight_decay"] = trial.suggest_float("weight_decay", 1e-4, 1, log=True)
        if config.run_dir:
            config.run_dir = Path(config.run_dir, f"trial-{trial.number}")
        torch.manual_seed(0)
        task = {"loss": F.cross_entropy, "metrics": {"accuracy": accuracy}}
        pruning = OptunaPruning(trial)
        result = SupervisedTrainer(small_cnn(), *loaders, config, callbacks=[pruning], **task).fit()
        trial.set_user_attr("checkpoint", str(result.best_checkpoint))
        return result.best_metric

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )
    study.optimize(
        objective, load_config(DEFAULTS, sys.argv[1:]).extra["trials"], catch=DivergedError
    )
    pruned = sum(trial.state == optuna.trial.TrialState.PRUNED for trial in study.trials)
    print(f"{pruned} of {len(study.trials)} trials were pruned.")
    print(f"The best reached {study.best_value:.3f} with {study.best_params}")
    print(f"Its weights are in {study.best_trial.user_attrs['checkpoint']}")


if __name__ == "__main__":
    main()
