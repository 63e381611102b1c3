"""Mixed data, three schedules, an average and two validation sets, on two ranks."""

import pytest
from torch.utils.data import ConcatDataset, DataLoader

import treadle
from tests.job import Job
from tests.support import (
    Augmented,
    assert_identical,
    checkpoints,
    final_state,
    loader,
    make,
    mlp,
    rows,
)
from treadle.samplers import MixtureSampler

pytestmark = pytest.mark.slow


class Weighted(Job):
    def train_step(self, batch):
        return (
            super().train_step(batch)
            + self.scheduled["penalty"] * self.model(batch[0]).abs().mean()
        )


def run(run_dir, extra):
    data = ConcatDataset([Augmented(9), Augmented(40)])
    train = DataLoader(data, 4, sampler=MixtureSampler(data, [2, 1], 36))
    schedules = {
        "lr": {"warmup": "20%"},
        "weight_decay": {"end": 0.1},
        "penalty": {"peak": 1, "warmup": "1 epoch"},
    }
    sets = {"near": loader(), "far": DataLoader(Augmented(7), 4)}
    options = {
        "validation": {"far": {"every": "3 steps", "top_k": 2}},
        "ema": {"half_life": 30},
        "seed": 0,
    }
    options |= {"save_every": "2 steps", "log_every": "3 steps", "max_epochs": 3, "extra": extra}
    make(
        Weighted, mlp(noisy=True), train, sets, run_dir=run_dir, schedules=schedules, **options
    ).fit()


def resume_and_compare_with_unbroken():
    run("run", {})
    run("whole", {})


def test_bit_exact_after_a_kill():
    with pytest.raises(treadle.TreadleError, match="rank 1 died with exit status -9"):
        treadle.launch(run, 2, "run", {"place": "train", "step": 8, "action": "kill", "rank": 1})
    assert 0 < checkpoints("run")[-1] <= 8
    treadle.launch(resume_and_compare_with_unbroken, 2)
    assert_identical(final_state("run"), final_state("whole"))
    assert rows("run") == rows("whole")
