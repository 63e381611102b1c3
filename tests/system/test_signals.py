import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tests import job
from tests.support import (
    Augmented,
    Regression,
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
from tests.trainers.test_gan import gan, pairs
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
@pytest.mark.slow
def test_sigkill_anywhere_then_a_new_process_ends_identical(place, step):
    arguments = (
        "-m",
        "tests.job",
        "run_dir=run",
        f"extra={{place: {place}, step: {step}, action: kill}}",
    )
    assert python(*arguments).returncode == -signal.SIGKILL
    succeed(*arguments)
    Path("whole.reached").touch()
    assert_ends_like_an_unbroken_run(arguments[-1])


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


def test_sighup_saves_unless_it_is_ignored():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            make(run_dir="run", callbacks=[signal_at(3, signal.SIGHUP)]).fit()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert make(callbacks=[signal_at(3, signal.SIGHUP)]).fit().steps == 10
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert checkpoints("run") == [3]


def signal_and_hang(parent):
    os.kill(parent, signal.SIGTERM)
    while True:
        with contextlib.suppress(Exception):
            time.sleep(600)


class Stuck(Augmented):
    def __init__(self, index):
        super().__init__()
        self.index, self.parent = index, os.getpid()

    def __getitem__(self, index):
        if index == self.index:
            time.sleep(0.5)
            signal_and_hang(self.parent)
        return super().__getitem__(index)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_signal_ends_the_wait_for_a_stuck_loader(workers):
    def run(run_dir, stuck_at=None):
        train = DataLoader(Stuck(stuck_at), 4, num_workers=workers)
        make(train=train, run_dir=run_dir, seed=0).fit()
        return final_state(run_dir)

    with pytest.raises(SystemExit):
        run("run", 13)
    assert checkpoints("run") == [3]
    assert_identical(run("run"), run("whole"))


@pytest.mark.timeout(60)
def test_signal_ends_a_long_replay():
    class Slow:
        def __iter__(self):
            for number, batch in enumerate(loader(400)):
                if slow and number == 5:
                    signal_and_hang(os.getpid())
                yield batch

    slow = False
    make(train=Slow(), max_steps=50, run_dir="run").fit()
    slow = True
    with pytest.raises(SystemExit):
        make(train=Slow(), max_steps=60, run_dir="run").fit()
    assert checkpoints("run") == [50]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("uses_loader", [True, False])
def test_signal_abandons_a_gans_evaluate(uses_loader):
    seen = []

    def evaluate(generator, batches):
        for batch in batches if uses_loader else [signal_and_hang(os.getpid())]:
            seen.append(batch)
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": 1.0}

    with pytest.raises(SystemExit):
        gan(valid=pairs(1), evaluate=evaluate, run_dir="run").fit()
    assert len(seen) == uses_loader and checkpoints("run") and "valid/loss" not in str(rows("run"))


def test_abandoned_validation_takes_back_what_its_hook_did():
    class Swapping(Regression):
        def on_valid_start(self):
            self.state.extra["rounds"] = self.state.extra.get("rounds", 0) + 1
            self.model[0].bias.neg_()

        def valid_step(self, batch):
            if self.config.extra:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().valid_step(batch)

        def on_valid_end(self, metrics):
            self.model[0].bias.neg_()

    with pytest.raises(SystemExit):
        make(Swapping, valid=loader(), run_dir="run", seed=0, extra={"signal": True}).fit()
    for run_dir in ("run", "whole"):
        make(Swapping, valid=loader(), run_dir=run_dir, seed=0).fit()
    assert_identical(final_state("run"), final_state("whole"))


def test_children_of_workers_and_of_hooks_can_be_terminated():
    class Clips(Augmented):
        def __getitem__(self, index):
            with subprocess.Popen(["sleep", "30"]) as child:
                child.terminate()
            assert child.returncode == -signal.SIGTERM
            return super().__getitem__(index)

    def fork(trainer):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        child.start()
        time.sleep(0.5)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    train = DataLoader(Clips(4), 4, num_workers=1, multiprocessing_context="fork")
    assert make(train=train, callbacks=[hook(on_step_end=fork)], max_steps=1).fit().steps == 1


@pytest.mark.slow
def test_ranks_end_with_the_process_that_launched_them():
    held = "extra={place: train, step: 1, action: wait}"
    script = f"import treadle, tests.job as j; treadle.launch(j.main, 2, ['run_dir=run', {held!r}])"
    options = {"env": child_environment(), "start_new_session": True, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **options) as process:
        try:
            while not Path("run.reached").exists():
                assert process.poll() is None
                time.sleep(0.02)
            process.kill()
            process.communicate(timeout=30)  # The pipe closes when the last of them has ended.
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("code", [None, 0], ids=["returns", "exits"])
def test_programs_own_handler_runs_once_the_run_is_saved(code):
    def handle(number, frame):
        saved.append(checkpoints("run"))
        if code is not None:
            sys.exit(code)

    saved, earlier = [], signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(SystemExit) as caught:
            make(run_dir="run", callbacks=[signal_at(3, signal.SIGUSR1)]).fit()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert saved == [[3]] and caught.value.code == (128 + signal.SIGUSR1 if code is None else 0)
