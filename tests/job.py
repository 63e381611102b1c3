"""A small job for tests that need a real process: python -m tests.job KEY=VALUE ..."""

import os
import signal
import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader

from tests.support import Augmented, Regression, mlp
from treadle import load_config


class Job(Regression):
    """`extra` says where to die or to wait. A marker file makes each happen once."""

    def _reach(self, place):
        extra, marker = self.config.extra, Path(f"{self.config.run_dir}.reached")
        chosen = extra.get("place") == place and self.state.step == extra["step"]
        if not chosen or self.world.rank != extra.get("rank", 0) or marker.exists():
            return
        marker.touch()
        if extra["action"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if extra["action"] == "raise":
            raise LookupError("a fault of one rank")
        deadline = time.monotonic() + 60
        while not Path(f"{self.config.run_dir}.go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def train_step(self, batch):
        self._reach("train" if self.model.training else "valid")
        return super().train_step(batch)

    def on_epoch_end(self):
        self._reach("epoch")


def endless(loader):
    while True:
        yield from loader


def main(overrides):
    defaults = {"max_epochs": 3, "save_every": "2 steps", "log_every": "1 step", "seed": 0}
    config = load_config(defaults | {"device": "cpu", "loggers": ["jsonl"]}, overrides)
    train = DataLoader(Augmented(), 4, shuffle=True, num_workers=config.extra.get("workers", 0))
    train = endless(train) if config.steps_per_epoch else train
    return Job(mlp(noisy=True), train, DataLoader(Augmented(), 4), config).fit()


if __name__ == "__main__":
    main(sys.argv[1:])
