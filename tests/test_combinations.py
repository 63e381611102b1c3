"""The promises hold for random combinations of trainers, options and strategies.

For a longer draw: TREADLE_TEST_DRAWS=500 pytest -n 2 tests/test_combinations.py
"""

import contextlib
import os
import tempfile

import pytest

from tests.combinations import draw
from tests.distributed.ranks import run_cases
from tests.support import assert_identical, distance, hook, signal_at, stop_at
from treadle import ConfigError, GANTrainer, TreadleError
from treadle.distributed.stand_ins import Omitted, realised
from treadle.weights.sources import read_source

DRAWS = int(os.environ.get("TREADLE_TEST_DRAWS", 40))
#: The share of jobs with `compile: step`, each of which takes as long as a hundred others.
COMPILES = float(os.environ.get("TREADLE_TEST_COMPILES", 0))
IN_ONE_LAUNCH = 20


class CrashError(TreadleError):
    pass


def crash_at(step):
    def crash(trainer):
        if trainer.state.step == step:
            raise CrashError

    return hook(on_step_end=crash)


def ending(trainer):
    result = trainer.fit()
    saved = read_source(result.run_dir, "last")
    weights = {
        f"{copy}.{key}": realised(value).clone()
        for copy in ("model", "ema")
        for key, value in (saved[copy] or {}).items()
        if not isinstance(value, Omitted)
    }
    losses = {
        (row["step"], name): value
        for row in result.history
        for name, value in row.items()
        if name.endswith(("loss", "lr", "samples", "tokens"))
    }
    return weights, losses, (result.steps, result.skipped_steps, result.stop_reason)


def check_replay(trainer, logged, step):
    name = "train/discriminator/loss" if isinstance(trainer, GANTrainer) else "train/loss"
    if (step + 1, name) in logged:  # Unless it was skipped, or lies past the end.
        assert trainer.replay(step).loss == pytest.approx(logged[step + 1, name], rel=1e-5)


def outcomes(job):
    """Of the job as it is split; with dropout; and with dropout and an interruption."""
    way, step, precision = job.interruption
    interrupt = {"stop": stop_at, "signal": signal_at, "crash": crash_at}[way]
    split = ending(job.trainer(f"{job.seed}/split"))
    unbroken = ending(job.trainer(f"{job.seed}/unbroken", precision=precision))
    if "replayed" in job.traits:
        check_replay(job.trainer(f"{job.seed}/unbroken", precision=precision), unbroken[1], step)
    with contextlib.suppress(SystemExit, CrashError):
        job.trainer(f"{job.seed}/resumed", precision=precision, callbacks=[interrupt(step)]).fit()
    resumed = job.trainer(f"{job.seed}/resumed", precision=precision, callbacks=[interrupt(0)])
    return split, unbroken, ending(resumed)


def outcomes_or_refusal(job):
    try:
        return outcomes(job)
    except ConfigError as error:
        return str(error)


def check(job, ranks, found):
    if isinstance(found, str) and any(word in found for word in job.may_lack()):
        return
    if conflicts := job.conflicts(ranks):
        assert isinstance(found, str) and any(word in found for word in conflicts), str(job)
        return
    assert not isinstance(found[0], str), f"{found} {job}"
    (weights, losses, counts), unbroken, resumed = found
    wanted_weights, wanted_losses, wanted_counts = ending(job.trainer("whole", split=False))
    assert counts == wanted_counts, str(job)
    assert distance(weights, wanted_weights) < 1e-9 < distance(weights, unbroken[0]), str(job)
    assert losses == pytest.approx(wanted_losses, rel=1e-9, abs=1e-9), str(job)
    if job.interruption[0] == "stop":  # It logs and validates once more, to close the run.
        resumed = resumed[0], {key: resumed[1][key] for key in unbroken[1]}, resumed[2]
    assert_identical(resumed, unbroken, str(job))


@pytest.mark.parametrize("seed", range(DRAWS))
def test_on_one_process(seed):
    job = draw(seed, 1, COMPILES)
    check(job, 1, outcomes_or_refusal(job))


@pytest.mark.slow
@pytest.mark.parametrize("group", range(DRAWS // 2 // IN_ONE_LAUNCH))
def test_on_two_ranks(group, subtests, tmp_path, monkeypatch):
    seeds = range(group * IN_ONE_LAUNCH, (group + 1) * IN_ONE_LAUNCH)
    cases = {seed: (outcomes_or_refusal, draw(seed, 2, COMPILES)) for seed in seeds}
    for seed, on_each_rank in run_cases(2, cases, tmp_path).items():
        with subtests.test(seed=seed):
            monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
            check(draw(seed, 2, COMPILES), 2, on_each_rank[0])
