import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import job
from tests.support import (
    assert_identical,
    checkpoints,
    child_environment,
    final_state,
    hook,
    loader,
    make,
    python,
    rows,
    signal_at,
    succeed,
)
from treadle import CheckpointError


@contextlib.contextmanager
def waiting_job(place, step, *options):
    """A job in a process group of its own, held at a place until run.go exists."""
    held = f"extra={{place: {place}, step: {step}, action: wait, workers: 2}}"
    command = [sys.executable, "-m", "tests.job", "run_dir=run", held, *options]
    with subprocess.Popen(command, env=child_environment(), start_new_session=True) as process:
        try:
            while not Path("run.reached").exists():
                assert process.poll() is None
                time.sleep(0.02)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def assert_ends_like_an_unbroken_run(*options):
    job.main(["run_dir=run", *options])
    job.main(["run_dir=whole", *options])
    assert_identical(final_state("run"), final_state("whole"))
    assert rows("run") == rows("whole")


@pytest.mark.parametrize(
    ("place", "step"), [("train", 0), ("train", 7), ("valid", 10), ("epoch", 5)]
)
def test_sigkill_anywhere_then_a_new_process_ends_identical(place, step):
    arguments = (
        "-m",
        "tests.job",
        "run_dir=run",
        f"extra={{place: {place}, step: {step}, action: kill}}",
    )
    assert python(*arguments).returncode == -signal.SIGKILL
    succeed(*arguments)
    assert_ends_like_an_unbroken_run()


@pytest.mark.parametrize(
    ("number", "status", "place", "step", "saved"),
    [
        (signal.SIGTERM, 143, "train", 2, 3),
        (signal.SIGUSR1, 138, "valid", 5, 5),
        (signal.SIGINT, -signal.SIGINT, "train", 6, 7),
    ],
)
def test_signal_to_the_whole_group_saves_and_leaves(number, status, place, step, saved):
    with waiting_job(place, step) as process:
        os.killpg(process.pid, number)
        time.sleep(0.3)  # Long enough for a worker to die of it, if it were going to.
        Path("run.go").touch()
        assert process.wait(60) == status
    assert checkpoints("run")[-1] == saved
    if place == "valid":
        assert not any("valid/loss" in row for row in rows("run"))
    assert_ends_like_an_unbroken_run()


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs sigwaitinfo")
def test_workers_hidden_in_a_generator_outlive_the_signal_too():
    with waiting_job("train", 2, "steps_per_epoch=5") as process:
        os.killpg(process.pid, signal.SIGTERM)
        time.sleep(0.3)
        Path("run.go").touch()
        assert process.wait(60) == 143
    assert checkpoints("run")[-1] == 3


def test_second_job_is_refused_and_a_dead_one_leaves_no_lock():
    with waiting_job("train", 3) as process:
        with pytest.raises(CheckpointError, match="another job"):
            job.main(["run_dir=run"])
        process.kill()  # Its workers live on for a while.
        process.wait()
        assert_ends_like_an_unbroken_run()


def test_second_fit_in_one_process_is_refused_too():
    with pytest.raises(CheckpointError, match="another job"):
        make(run_dir="run", callbacks=[hook(on_step_end=lambda _: make(run_dir="run").fit())]).fit()


def test_ctrl_c_saves_and_earlier_handlers_are_restored():
    def mine(number, frame): ...

    earlier = signal.signal(signal.SIGTERM, mine)
    try:
        with pytest.raises(KeyboardInterrupt):
            make(run_dir="run", callbacks=[signal_at(3, signal.SIGINT)]).fit()
        assert signal.getsignal(signal.SIGTERM) is mine
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert checkpoints("run") == [3]


def test_second_ctrl_c_aborts_at_once():
    with pytest.raises(KeyboardInterrupt):
        make(run_dir="run", callbacks=[signal_at(3, signal.SIGINT) for _ in range(2)]).fit()
    assert checkpoints("run") == []


def test_signal_is_not_lost_to_a_hook_that_predicts():
    predicting = hook(on_step_end=lambda trainer: trainer.predict(loader()))
    with pytest.raises(SystemExit):
        make(run_dir="run", callbacks=[signal_at(3), predicting]).fit()
    assert checkpoints("run") == [3]
