import io
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.support import Regression, events, hook, loader, make, python, rows, stop_at, succeed
from treadle.loggers import progress


class Talkative(Regression):
    def train_step(self, batch):
        if self.state.step % 2:
            self.log("odd", torch.tensor(self.state.step))
        self.log("bias", self.model[2].bias)
        return {"loss": super().train_step(batch), "step": self.state.step}

    def on_epoch_end(self):
        self.log_images("pictures", torch.rand(4, 1, 5, 5))
        self.log_histogram("weights", self.model[0].weight)
        self.log_text("note", "hello")


def test_tensorboard_holds_what_jsonl_holds_and_the_media():
    options = {
        "loggers": ["tensorboard", "jsonl"],
        "log_every": "4 steps",
        "run_dir": "run",
        "precision": "fp16",
    }
    make(Talkative, valid=loader(), **options).fit()
    board = events("run")
    logged = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    wanted = "loss lr grad_norm loss_scale samples_per_second data_wait seconds_left memory_mb"
    for name in [*(f"train/{key}" for key in wanted.split()), "valid/loss"]:
        expected = {row["step"]: row[name] for row in logged if name in row}
        assert expected and {e.step: e.value for e in board.Scalars(name)} == pytest.approx(
            expected
        )
    assert [(e.step, e.width) for e in board.Images("pictures")] == [(5, 12), (10, 12)]
    assert board.Histograms("weights")[0].histogram_value.num == 32
    assert b"precision: fp16" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    assert board.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"hello"]


def test_each_key_is_averaged_over_the_steps_that_gave_it():
    history = make(Talkative, max_steps=600, log_every="600 steps", micro_batch=3).fit().history
    assert (history[0]["train/odd"], history[0]["train/step"]) == pytest.approx((300, 299.5))


def test_logged_tensor_is_taken_at_its_value_then():
    trainer = make(Talkative, max_steps=1)
    before = trainer.model[2].bias.item()
    assert trainer.fit().metrics["train/bias"] == before


def test_jsonl_stays_valid_json_with_nan():
    class Nan(Regression):
        def valid_step(self, batch):
            return float("nan")

    assert rows(make(Nan, valid=loader()).fit().run_dir)[0]["valid/loss"] is None


def test_names_never_become_paths(tmp_path):
    draw = hook(
        on_epoch_end=lambda t: [
            t.log_images(n, torch.rand(3, 3)) for n in ("../../x", "/x", "a b", "a_b")
        ]
    )
    result = make(
        valid={"../a b": loader()}, callbacks=[draw], run_dir="deep/run", max_epochs=1
    ).fit()
    assert "../a b/loss" in result.metrics
    assert [p.parent for p in tmp_path.rglob("*.png")] == [tmp_path / "deep/run/images"] * 4


def test_own_logger_plugs_in_and_its_failure_only_warns(caplog):
    steps = []

    def log_scalars(step, values):
        steps.append(step)
        raise ConnectionError("down")

    assert make(loggers=[hook(log_scalars=log_scalars)], log_every="5 steps").fit().steps == 10
    assert steps == [5, 10] and caplog.text.count("log_scalars failed") == 1


SCRIPT = (
    "from tests.support import *; make(valid=loader(), progress='auto', log_every='5 steps').fit()"
)


def test_redirected_output_is_plain_lines():
    done = succeed("-c", SCRIPT)
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", done.stderr) and not done.stdout
    assert "49 of 49 parameters" in done.stderr
    assert re.search(r"step 5/10 .*train/loss .*valid/loss .*samples/s .*left", done.stderr)


def test_terminal_gets_a_bar():
    import fcntl
    import pty
    import struct
    import termios

    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    succeed("-c", SCRIPT, capture_output=False, stderr=terminal)
    assert re.search(r"100%.*10/10.*loss", os.read(screen, 9999).decode())


def test_waiting_for_data_is_warned_about_once(monkeypatch, caplog):
    class Slow:
        def __iter__(self):
            for batch in loader():
                time.sleep(0.05)
                yield batch

    monkeypatch.setattr(progress, "_SECONDS_BEFORE_JUDGING", 0.1)
    make(train=Slow(), log_every="1 step").fit()
    assert caplog.text.count("waiting for data") == 1


def test_profile_labels_the_phases():
    make(profile={"start": 2, "stop": 4}, run_dir="run").fit()
    names = [
        event["name"] for event in json.loads(Path("run/trace-2-4.json").read_text())["traceEvents"]
    ]
    assert [
        names.count(label) for label in ("data", "train/forward", "train/backward", "train/update")
    ] == [2] * 4


def test_wandb_gets_everything_and_continues_one_run(caplog, monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    settings = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    for epochs in (1, 2):
        make(
            Talkative,
            loggers=["wandb"],
            wandb={"mode": "offline", "settings": settings},
            run_dir="run",
            max_epochs=epochs,
        ).fit()
    wandb.teardown()
    assert "failed" not in caplog.text
    records = list(Path("run/wandb").glob("offline-run-*/run-*.wandb"))
    assert {path.name for path in records} == {f"run-{Path('run/wandb-id.txt').read_text()}.wandb"}
    written = b"".join(path.read_bytes() for path in records)
    assert all(
        word in written for word in (b"train/loss", b"max_epochs", b"pictures", b"histogram")
    )
    assert list(Path("run/wandb").rglob("*.png"))


def test_disk_that_is_full_for_a_while_leaves_both_logs_whole():
    script = """
import resource
from tests.support import *

def fill(trainer):
    limits = {20: 9000, 40: resource.RLIM_INFINITY}
    if trainer.state.step in limits:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits[trainer.state.step], -1))

options = {"loggers": ["jsonl", "tensorboard"], "log_every": "1 step", "max_steps": 60}
make(callbacks=[hook(on_step_end=fill)], run_dir="run", **options).fit()
"""
    assert "File too large" in succeed("-c", script).stderr
    steps = [event.step for event in events("run").Scalars("train/loss")]
    assert steps == [row["step"] for row in rows("run")] == list(range(1, 61))


def test_resume_restores_a_row_that_a_full_disk_and_a_kill_have_cost():
    script = """
import resource, sys, time
from tests.support import *

def fill(trainer):
    limit = 10 if trainer.state.step == 10 else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    if trainer.state.step == 13:
        while not list(Path("run/checkpoints").glob("step-*.pt")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

options = {"log_every": "5 steps", "save_every": "12 steps", "max_steps": 14}
make(callbacks=[hook(on_step_end=fill)] * len(sys.argv[1:]), run_dir="run", **options).fit()
"""
    assert python("-c", script, "faulty").returncode == -signal.SIGKILL
    assert [row["step"] for row in rows("run")] == [5]
    succeed("-c", script)
    assert [row["step"] for row in rows("run")] == [5, 10, 14]


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [],
        lambda lines: lines[1:],
        lambda lines: lines[:2] + lines[3:],
        lambda lines: [*lines[:2], lines[2][:20]],
        lambda lines: [lines[0], "\0" * 40, *lines[2:]],
        lambda lines: [*lines[:-1], '{"step": 6}\n'],
    ],
    ids=["empty", "first row", "middle row", "torn end", "unwritten block", "half of a row"],
)
def test_resume_completes_the_log_from_the_checkpoint(damage):
    class Nan(Regression):
        def on_step_end(self):
            self.log("undefined", float("nan"))

    make(Nan, run_dir="whole", log_every="1 step").fit()
    make(Nan, run_dir="run", log_every="1 step", callbacks=[stop_at(6)]).fit()
    log = Path("run/metrics.jsonl")
    log.write_text("".join(damage(log.read_text().splitlines(keepends=True))))
    make(Nan, run_dir="run", log_every="1 step").fit()
    assert rows("run") == rows("whole")


def test_completed_log_keeps_the_scores_of_test_and_the_users_lines():
    trainer = make(run_dir="run", log_every="1 step")
    trainer.fit()
    trainer.test(loader())
    log = Path("run/metrics.jsonl").rename("elsewhere.jsonl")
    Path("run/metrics.jsonl").symlink_to(log.absolute())
    lines = ['{"note": "mine"}\n', *log.read_text().splitlines(True), '{"step": 10, "bleu": 1}\n']
    log.write_text("".join(lines[:3] + lines[4:]))
    log.chmod(0o600)
    make(run_dir="run", log_every="1 step").fit()
    assert log.read_text() == "".join(lines) and "test/loss" in lines[-2]
    assert log.stat().st_mode & 0o777 == 0o600


def test_log_of_a_branch_is_completed_with_its_own_rows_only():
    first = make(run_dir="first", log_every="1 step", max_steps=3).fit().last_checkpoint
    make(run_dir="run", log_every="1 step", max_steps=6, resume=str(first)).fit()
    Path("run/metrics.jsonl").unlink()
    make(run_dir="run", log_every="1 step", max_steps=8).fit()
    assert [row["step"] for row in rows("run")] == [4, 5, 6, 7, 8]


def test_bar_whose_terminal_has_gone_does_not_end_the_run(monkeypatch):
    class Gone(io.StringIO):
        def write(self, text):
            if broken:
                raise BrokenPipeError
            return super().write(text)

    broken = []
    monkeypatch.setattr("sys.stderr", Gone())
    cut = hook(on_step_end=lambda trainer: broken.append(time.sleep(0.02)))
    assert make(valid=loader(), callbacks=[cut], progress="bar").fit().steps == 10
