"""A rank is killed, and the run goes on from the last step that the others had finished."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from tests.support import (
    ROOT,
    Regression,
    checkpoints,
    child_environment,
    distance,
    hook,
    loader,
    make,
    mlp,
    points,
    succeed,
)
from tests.trainers.test_gan import gan, pairs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks")]
CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else None)


def run_rank(environment, folder, function, arguments):
    os.environ.update(environment, MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
    os.chdir(folder)
    with contextlib.suppress(RuntimeError):
        function(*arguments)
    os._exit(0)


def on_ranks(size, function, *arguments, folders=None):
    CONTEXT.set_forkserver_preload([__name__, "treadle.trainer", "torch._dynamo"])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = []
    for rank, folder in enumerate(folders or [Path.cwd()] * size):
        own = {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_PORT": str(store.port)}
        ranks.append(CONTEXT.Process(target=run_rank, args=(own, folder, function, arguments)))
        ranks[-1].start()
    try:
        for rank in ranks:
            rank.join(90)
        assert {rank.exitcode for rank in ranks} <= {0, -signal.SIGKILL}
    finally:
        for rank in ranks:
            rank.kill()


class Counting(Regression):
    calls = 0

    def on_step_start(self):
        self.calls += 1

    def train_step(self, batch):
        return self.calls * super().train_step(batch)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(list(points(200))[int(os.environ.get("RANK", 0)) :: 2])


def build(kind, run_dir):
    options = {"run_dir": run_dir, "seed": 0, "max_steps": 9, "global_batch": 8}
    options |= {"log_every": "4 steps", "save_every": "4 steps", "validate_every": "3 steps"}
    if kind == "gan":
        return gan(train=pairs(2, shuffle=True), max_epochs=9, **options)
    train = DataLoader(Stream(), 2) if kind == "stream" else loader(26, 2, shuffle=True)
    model = mlp(noisy=kind == "buffers")
    cls = Counting if kind == "counting" else Regression
    return make(cls, model, train, loader(), ema=True, strategy="auto", **options)


def doomed(kind, victim, place, step, phase=None):
    trainer = build(kind, "run")
    method = getattr(trainer, place)

    def die(*arguments):
        if (trainer.world.rank, trainer.state.step, trainer.state.phase) == (victim, step, phase):
            time.sleep(0.3)  # The others have finished the collective before.
            os.kill(os.getpid(), signal.SIGKILL)
        return method(*arguments)

    setattr(trainer, place, die)
    trainer.fit()


def losing_a_rank_after_a_hook():
    """Rank 0 learns of a loss within a collective, in which rank 1 goes on waiting."""

    def fail(*arguments, **options):
        dist.all_reduce = all_reduce
        raise RuntimeError("Connection closed by peer")

    def plant(trainer):
        if trainer.state.step == 2 and trainer.world.is_main:
            dist.all_reduce = fail

    trainer, all_reduce = build("plain", "run"), dist.all_reduce
    trainer.callbacks.append(hook(on_step_end=plant))
    trainer.fit()


def test_rank_that_knows_of_a_loss_enters_no_other_collective():
    on_ranks(2, losing_a_rank_after_a_hook)
    assert checkpoints("run") == [2]


def finish(kind, run_dir):
    trainer = build(kind, run_dir)
    history = trainer.fit().history
    losses = [
        (row["step"], name, x) for row in history for name, x in row.items() if "loss" in name
    ]
    if trainer.world.is_main:
        torch.save((trainer.model.state_dict(), losses), f"{run_dir}.pt")


def assert_ends_as_unbroken(kind, size=1):
    for run_dir in ("run", "unbroken"):
        finish(kind, run_dir) if size == 1 else on_ranks(size, finish, kind, run_dir)
    (weights, losses), (wanted, wanted_losses) = map(torch.load, ("run.pt", "unbroken.pt"))
    assert distance(weights, wanted) < 1e-9
    assert {x[:2]: x[2] for x in losses} == pytest.approx({x[:2]: x[2] for x in wanted_losses})


@pytest.mark.parametrize(
    "fault",
    [
        ("plain", 1, "train_step", 5, "train"),
        ("plain", 0, "train_step", 7, "train"),
        ("plain", 0, "train_step", 1, "train"),
        ("plain", 1, "valid_step", 6),
        ("plain", 0, "on_step_end", 7),
        ("plain", 1, "on_epoch_end", 4),
        ("gan", 0, "train_step", 7, "generator"),
    ],
    ids=str,
)
def test_no_finished_step_is_lost(fault):
    on_ranks(2, doomed, *fault)
    assert checkpoints("run")[-1] == fault[3]
    assert_ends_as_unbroken(fault[0])


def test_buffers_are_those_of_the_last_step():
    on_ranks(2, doomed, "buffers", 1, "train_step", 5, "train")
    assert checkpoints("run")[-1] == 5
    assert_ends_as_unbroken("buffers", 2)


def test_latest_checkpoint_wins_though_it_is_on_another_nodes_disk():
    on_ranks(2, doomed, "plain", 0, "train_step", 7, "train")
    for disk in ("first", "second"):
        shutil.copytree("run", f"{disk}/run")
    shutil.rmtree("run")
    Path("first/run/checkpoints/step-00000007.pt").unlink()
    on_ranks(2, exchange, folders=[Path("first").absolute(), Path("second").absolute()])
    shutil.move("first/run", "run")
    assert checkpoints("run")[-1] == 7
    assert_ends_as_unbroken("plain")


def exchange():
    from treadle.checkpoint.run_folder import fetch_latest

    fetch_latest(Path("run/checkpoints"), make().world)


def test_own_streams_fall_back_to_the_last_checkpoint_and_say_so():
    on_ranks(2, doomed, "stream", 1, "train_step", 7, "train")
    assert checkpoints("run")[-1] in (4, 6) and list(Path("run").glob("checkpoints/rescue-*"))
    on_ranks(2, note_warnings, "stream")
    assert "its own place in train_loader" in Path("said").read_text()


def test_steps_that_write_attributes_fall_back_to_the_last_checkpoint_and_say_so():
    on_ranks(2, doomed, "counting", 1, "train_step", 5, "train")
    assert checkpoints("run")[-1] == 4
    assert_ends_as_unbroken("counting")
    on_ranks(2, note_warnings, "counting")
    assert Path("said").read_text().count("steps write self.calls") == 1


def note_warnings(kind):
    import logging

    logging.getLogger("treadle").addHandler(logging.FileHandler("said"))
    build(kind, "other").fit()


def test_small_soak():
    assert "identical" in succeed("-m", "benchmarks.lost_ranks", "--kills", 5).stdout


def elastic_job():
    def note(trainer):
        with Path(f"steps-{os.getppid()}").open("a") as file:
            print(
                trainer.state.step, trainer.world.size, trainer.world.rank, os.getpid(), file=file
            )
        time.sleep(0.05)
        if Path("enough").exists():
            trainer.stop()

    options = {"run_dir": "run", "max_steps": 10**6, "global_batch": 8, "seed": 0}
    make(callbacks=[hook(on_step_end=note)], **options).fit()


def test_torchrun_shrinks_and_grows_the_job_when_rank_0s_node_dies():
    """With the manual's command. The test holds the rendezvous store, as a head node would."""
    manual = (ROOT / "docs/guides/clusters.md").read_text()
    command = (
        next(x for x in manual.split("```") if "--nnodes" in x).replace("\\\n", "").split()[1:]
    )
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    setting, _, *options, _ = (
        word.replace("head:29400", f"127.0.0.1:{store.port}") for word in command
    )
    options += ["--nproc-per-node=1", "--local-addr=127.0.0.1"]
    options += [
        "--rdzv-conf=is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4"
    ]
    Path("job.py").write_text(f"from {__name__} import elastic_job; elastic_job()")
    environment, agents = child_environment() | dict([setting.split("=")]), []

    def start():
        run = [sys.executable, "-m", "torch.distributed.run", *options, "job.py"]
        agents.append(subprocess.Popen(run, env=environment, start_new_session=True))

    def notes(agent):
        path = Path(f"steps-{agent.pid}")
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def wait_until_running(size, *those):
        deadline = time.monotonic() + 240
        while not all(
            (found := notes(one)[-3:]) and {x[1] for x in found} == {size} for one in those
        ):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    try:
        start(), start()
        wait_until_running(2, *agents)
        first, survivor = sorted(agents, key=lambda agent: notes(agent)[-1][2])
        first.kill()
        os.kill(notes(first)[-1][3], signal.SIGKILL)
        wait_until_running(1, survivor)
        start()
        wait_until_running(2, survivor, agents[-1])
        Path("enough").touch()
        assert survivor.wait(120) == 0
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    steps = [x[0] for x in notes(survivor)]
    assert steps == list(range(steps[0], steps[-1] + 1))
