import os
import signal
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import treadle
from tests import job
from tests.support import assert_identical, child_environment, final_state, make, signal_at, succeed
from treadle.distributed import slurm, world

pytestmark = pytest.mark.slow

TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def together(commands):
    """Run (arguments, environment) pairs at once, and return their exit statuses."""
    processes = [
        subprocess.Popen([sys.executable, *a], env=child_environment() | e) for a, e in commands
    ]
    try:
        return [process.wait(200) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    assert treadle.launch(job.main, 2, [f"run_dir={run_dir}"]).steps == 9
    return final_state(run_dir)


def test_two_torchrun_agents_act_as_two_nodes(unbroken):
    common = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", f"--master-port={free_port()}"]
    nodes = [([*common, f"--node-rank={n}", "-m", "tests.job", "run_dir=run"], {}) for n in (0, 1)]
    assert together(nodes) == [0, 0]
    assert_identical(final_state("run"), unbroken)


def test_killed_rank_is_restarted_and_ends_like_an_unbroken_run(unbroken):
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    fault = "extra={place: train, step: 4, action: kill, rank: 1}"
    succeed(*TORCHRUN, *options, "-m", "tests.job", "run_dir=run", fault)
    assert Path("run.reached").exists()
    assert_identical(final_state("run"), unbroken)


def slurm_tasks(*arguments):
    shared = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }
    shared["MASTER_PORT"] = str(free_port())
    return [(["-m", "tests.job", *arguments], shared | {"SLURM_PROCID": str(n)}) for n in (0, 1)]


def test_slurm_environment_starts_the_ranks(unbroken):
    assert together(slurm_tasks("run_dir=run")) == [0, 0]
    assert_identical(final_state("run"), unbroken)


def test_exception_on_one_rank_ends_all_without_a_launchers_help(capfd):
    fault = "extra={place: train, step: 1, action: raise, rank: 1}"
    assert all(together(slurm_tasks("run_dir=run", fault)))
    assert "LookupError: a fault of one rank" in capfd.readouterr().err


def test_launch_reports_the_traceback_of_the_rank_that_failed():
    fault = "extra={place: valid, step: 3, action: raise, rank: 1}"
    with pytest.raises(
        treadle.TreadleError, match=r"(?s)rank 1 failed.*in train_step.*LookupError"
    ):
        treadle.launch(job.main, 2, ["run_dir=run", fault])


def test_launch_needs_an_importable_function():
    with pytest.raises(treadle.ConfigError, match="top level"):
        treadle.launch(lambda: None, 2)


def in_own_group():
    dist.init_process_group("gloo")
    trainer = make()
    trainer.fit()
    dist.barrier()
    return trainer.world.size, dist.is_initialized()


def test_users_own_group_is_used_and_left_open():
    assert treadle.launch(in_own_group, 2) == (2, True)


def test_batch_script_alone_is_one_process(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert make().world.size == 1


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a-1,b", "a-1"), ("gpu[03-05,09],c1", "gpu03"), ("r[1,2]n[07-09]", "r1n07")],
)
def test_first_host(nodes, first):
    assert slurm.first_host(nodes) == first


def test_warning_signal_saves_and_then_requeues(monkeypatch, tmp_path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" $(ls run/checkpoints) > asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    options = {"run_dir": "run", "distributed": {"requeue": True}}
    with pytest.raises(SystemExit):  # scancel sends SIGTERM, and a cancelled job must stay so.
        make(callbacks=[signal_at(2)], **options).fit()
    assert not Path("asked").exists()
    with pytest.raises(SystemExit):
        make(callbacks=[signal_at(3, signal.SIGUSR1)], **options).fit()
    assert Path("asked").read_text().split()[:2] == ["requeue", "42"]
    assert Path("asked").read_text().split()[-1] == "step-00000003.pt"


def control_group_ends(own_group):
    if own_group:
        torch.distributed.init_process_group("gloo")
    trainer = make(max_steps=2)
    trainer.fit()
    control = weakref.ref(world.host_group())
    world.leave_group()
    found = control() is None, torch.distributed.is_initialized()
    if own_group:
        torch.distributed.destroy_process_group()
    return found


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch could hang on it")
@pytest.mark.parametrize("own_group", [False, True])
def test_leaving_ends_the_control_groups_threads_though_a_trainer_lives(own_group):
    assert treadle.launch(control_group_ends, 2, own_group) == (True, own_group)
