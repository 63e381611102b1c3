"""However a run is stopped, it loses no finished step."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tests.support import Augmented, Regression, checkpoints, distance, hook, make, mlp, signal_at
from treadle import CheckpointError, load_weights


def job(cls=Regression, workers=0, **options):
    train = DataLoader(Augmented(80), 4, shuffle=True, num_workers=workers)
    return make(cls, mlp(noisy=True), train, **{"run_dir": "run", "max_steps": 15} | options)


def assert_goes_on_from(step):
    """From the rescue, if there is one, as the message says to."""
    rescue = next(Path("run/checkpoints").glob("rescue*"), None)
    began = []
    note = hook(on_fit_start=lambda t: began.append(t.state.step))
    (resumed := job(resume=rescue or True, callbacks=[note])).fit()
    (whole := job(run_dir="whole")).fit()
    assert began[0] >= step and distance(resumed.model, whole.model) == 0


def test_killed_worker():
    others = set(multiprocessing.active_children())

    def kill(trainer):
        for worker in set(multiprocessing.active_children()) - others:
            if trainer.state.step == 6:
                os.kill(worker.pid, signal.SIGKILL)
                time.sleep(5)  # Torch raises here, in its handler of SIGCHLD.

    with pytest.raises(RuntimeError, match="worker"):
        job(workers=2, callbacks=[hook(on_step_end=kill)]).fit()
    assert_goes_on_from(6)


def test_first_ctrl_c_is_answered_and_the_second_saves_at_once(caplog):
    class Slow(Regression):
        def train_step(self, batch):
            loss = super().train_step(batch)
            if self.state.step == 6:
                signal.raise_signal(signal.SIGINT)
                while "Ctrl-C" not in caplog.text:
                    time.sleep(0.01)
                signal.raise_signal(signal.SIGINT)
            return loss

    with pytest.raises(KeyboardInterrupt):
        job(Slow).fit()
    assert_goes_on_from(6)


def test_error_of_treadles_own_in_a_hook():
    load = hook(on_step_end=lambda t: t.state.step == 6 and load_weights(mlp(), "no-such.pt"))
    with pytest.raises(CheckpointError, match="no-such"):
        job(callbacks=[load]).fit()
    assert_goes_on_from(6)


def test_signal_during_an_inner_fit():
    def probe(trainer):
        if trainer.state.step == 6:
            make(run_dir="probe", callbacks=[signal_at(2)]).fit()

    with pytest.raises(SystemExit):
        job(callbacks=[hook(on_step_end=probe)]).fit()
    assert checkpoints("run") == [6]
    assert_goes_on_from(6)


def test_signal_while_the_run_closes_ends_the_program():
    class Closing:
        def log_scalars(self, step, values):
            pass

        def close(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        job(loggers=[Closing()]).fit()
    assert_goes_on_from(15)
