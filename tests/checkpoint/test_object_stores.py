"""Runs that live in an object store: real s3fs, against moto's server on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import treadle
from benchmarks import object_store
from tests.distributed.ranks import needs_fsdp, strategy_options, whole
from tests.engine.test_divergence import rewinding, spoilt
from tests.support import (
    assert_identical,
    checkpoints,
    child_environment,
    distance,
    events,
    final_state,
    hook,
    loader,
    make,
    mlp,
    rows,
    signal_at,
)
from treadle import CheckpointError, ConfigError
from treadle.cli import main


@pytest.fixture(scope="module")
def server():
    with object_store.serving() as relay:
        yield relay


@pytest.fixture
def url(server, tmp_path, monkeypatch):
    server.down, server.stall_after = False, None
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    return f"{object_store.BUCKET}/{uuid.uuid4().hex}"


def fetched(url):
    """A local copy of what the store holds."""
    store, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
    store.get(path, target := f"fetched-{uuid.uuid4().hex}", recursive=True)
    return Path(target)


def job(run_dir, steps=10, model=None, **options):
    usual = {"save_every": "2 steps", "log_every": "1 step", "ema": True, "seed": 0}
    usual["upload_timeout"] = "20 s"
    loaders = loader(shuffle=True), loader(8)
    model = model or mlp(noisy=True)
    return make(
        model=model,
        train=loaders[0],
        valid=loaders[1],
        max_steps=steps,
        run_dir=run_dir,
        **usual | options,
    )


def assert_like_a_local_run(url, **options):
    job("whole", **options).fit()
    stored = fetched(url)
    assert_identical(final_state(stored), final_state("whole"))
    assert rows(stored) == rows("whole") and checkpoints(stored) == checkpoints("whole")
    return stored


def test_new_machine_with_an_empty_disk_continues_bit_for_bit(url):
    options = {"loggers": ["jsonl", "tensorboard"]}
    with pytest.raises(SystemExit):
        job(url, local_dir="first", callbacks=[signal_at(7)], **options).fit()
    assert checkpoints(fetched(url))[-1] == 7
    shutil.rmtree("first")
    result = job(url, **options).fit()
    stored = assert_like_a_local_run(url, **options)
    assert [row["step"] for row in result.history] == list(range(1, 11))
    assert [event.step for event in events(stored).Scalars("train/loss")] == list(range(1, 11))
    assert result.run_dir == url and result.last_checkpoint == f"{url}/checkpoints/step-00000010.pt"
    assert not Path("s3:").exists() and not list(Path("temp").rglob("*.*"))


@pytest.mark.parametrize("prefix", ["memory://runs", "file://{}"])
def test_any_url_of_fsspecs_will_do(prefix, url):
    url = f"{prefix.format(Path.cwd())}/{uuid.uuid4().hex}"
    with pytest.raises(SystemExit):
        job(url, callbacks=[signal_at(3)]).fit()
    job(url).fit()
    assert_like_a_local_run(url)


def test_everything_that_reads_a_run_takes_a_url(url, capsys):
    (trainer := job(url, keep_last="all", loggers=[])).fit()
    treadle.load_weights(model := mlp(1, noisy=True), url, "last")
    with trainer.eval_weights():
        assert distance(model, trainer.model) == 0
    last = f"{url}/checkpoints/step-00000010.pt"
    (taught := make(model=mlp(2, noisy=True), init_from=last)).validate(loader())
    assert distance(taught.model, model) == 0
    branch = job("branch", resume=f"{url}/checkpoints/step-00000004.pt")
    assert len(branch.fit().history) == 10 and distance(branch.model, trainer.model) == 0
    assert main(["show", url]) == main(["plot", url]) == main(["export", url, f"{url}/w.pt"]) == 0
    assert "saved at step 10" in capsys.readouterr().out and (fetched(url) / "w.pt").exists()
    job(url, 6, resume=f"{url}/checkpoints/step-00000004.pt").fit()
    assert checkpoints(stored := fetched(url))[-1] == 6
    assert (stored / "checkpoints/set-aside-0/step-00000010.pt").exists()


def test_training_goes_on_through_an_outage_and_nothing_is_deleted_meanwhile(url, server, caplog):
    stored = []

    def outage(trainer):
        if trainer.state.step == 3:
            wait_until(lambda: checkpoints(fetched(url)) == [2])
            server.down = True
        if trainer.state.step == 9:
            wait_until(lambda: "will try again" in caplog.text)
            assert stored == [2]
            server.down = False

    note = hook(on_checkpoint=lambda trainer, path: stored.append(int(path[-11:-3])))
    job(url, callbacks=[hook(on_step_end=outage), note]).fit()
    assert stored[-1] == 10 and 4 not in stored
    assert_like_a_local_run(url)


def wait_until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_lasting_outage_stops_the_run_and_its_local_copy_continues_it(url, server):
    cut = hook(on_step_end=lambda t: t.state.step == 1 and setattr(server, "down", True))
    with pytest.raises(CheckpointError, match=r"local copy is in .*temp") as caught:
        job(url, callbacks=[cut], upload_timeout="0.5 s").fit()
    assert checkpoints(str(caught.value).split("is in ")[1].split(". ")[0])[-1] == 10
    server.down, steps = False, []
    job(url, callbacks=[hook(on_step_end=steps.append)]).fit()
    assert steps == []
    assert_like_a_local_run(url)


def test_checkpoints_that_a_failed_job_could_not_delete_go_on_resume(url, server):
    def cut_off(trainer):
        if trainer.state.step == 3:
            wait_until(lambda: checkpoints(fetched(url)) == [2])
            server.down = True

    with pytest.raises(CheckpointError):
        job(url, 12, upload_timeout="2 s", callbacks=[hook(on_step_end=cut_off)]).fit()
    server.down = False
    job(url, 12).fit()
    assert checkpoints(fetched(url)) == checkpoints(job("local", 12).fit().run_dir)


def test_signal_waits_for_the_upload(url, server):
    def cut(trainer):
        if trainer.state.step == 3:
            server.down = True
            threading.Timer(1.5, setattr, (server, "down", False)).start()

    with pytest.raises(SystemExit):
        job(url, callbacks=[hook(on_step_end=cut), signal_at(3)]).fit()
    assert checkpoints(fetched(url))[-1] == 3


def heavy():
    (model := mlp(noisy=True)).ballast = nn.Parameter(torch.zeros(2**19), requires_grad=False)
    return model


@pytest.mark.slow
def test_kill_in_the_middle_of_an_upload_leaves_the_earlier_checkpoint(url, server):
    with pytest.raises(SystemExit):
        job(url, model=heavy(), callbacks=[signal_at(2)]).fit()
    server.stall_after = 2**20
    script = f"from {__name__} import *; job({url!r}, model=heavy(), local_dir='lost').fit()"
    with subprocess.Popen([sys.executable, "-c", script], env=child_environment()) as process:
        try:
            assert server.stalled.wait(120)
        finally:
            process.kill()
    server.stall_after = None
    assert checkpoints(fetched(url)) == [2]
    job(url, model=heavy()).fit()
    assert_like_a_local_run(url, model=heavy())


def test_missing_bucket_and_missing_package_are_named_before_the_first_step(url, monkeypatch):
    with pytest.raises(CheckpointError, match=r"s3://absent/run.*bucket exists"):
        (trainer := job("s3://absent/run")).fit()
    assert trainer.state.step == 0
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ConfigError, match=r"treadle\[gcsfs\]"):
        job("gs://bucket/run").fit()
    with pytest.raises(ConfigError, match="cannot open abacus://run"):
        job("abacus://run").fit()


def test_missing_credentials_fail_before_the_first_step(url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(CheckpointError, match="credentials"):
        job(url).fit()


def test_second_job_takes_the_run_over_and_the_first_stops_writing(url):
    def second(trainer):
        if trainer.state.step == 1:
            job(url, local_dir="second").fit()

    with pytest.raises(CheckpointError, match="another job has taken over"):
        job(url, 20, callbacks=[hook(on_step_end=second)]).fit()
    assert_like_a_local_run(url)


@needs_fsdp
def test_shards_are_fetched_once_to_be_checked_and_once_to_be_read(url, monkeypatch):
    from treadle.checkpoint.storage import Remote

    stored = Path(__file__).parents[1] / "fixtures/format-2-sharded"
    fsspec.filesystem("s3").put(str(stored), url, recursive=True)
    opened, fetched, open_, read = [], [], Remote.open, Remote.read_range
    monkeypatch.setattr(Remote, "open", lambda self: opened.append(self.name) or open_(self))
    monkeypatch.setattr(Remote, "read_range", lambda *x: fetched.append(x[2] - x[1]) or read(*x))
    models = [nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1)).double() for _ in range(2)]
    for model, source in zip(models, (url, stored), strict=True):
        treadle.load_weights(model, source, "last")
    assert distance(*models) == 0 and opened.count("__0_0.distcp") == 1
    assert 0 < sum(fetched) < sum(path.stat().st_size for path in stored.rglob("*.distcp"))


def sharded(url):
    """No rank sees another's disk, and the second fit starts on empty ones."""
    options = strategy_options("fsdp")
    for attempt, stop in enumerate([[signal_at(5, signal.SIGTERM)], []]):
        local_dir = f"disk-{attempt}-{os.environ['RANK']}"
        trainer = job(url, local_dir=local_dir, callbacks=stop, **options)
        try:
            trainer.fit()
        except SystemExit:
            assert stop
    (unbroken := job("whole", **options)).fit()
    return whole(trainer.model), whole(unbroken.model)


@needs_fsdp
@pytest.mark.slow
def test_sharded_run_needs_no_shared_file_system(url):
    resumed, unbroken = treadle.launch(sharded, 2, url)
    assert distance(resumed, unbroken) == 0
    treadle.load_weights(model := mlp(noisy=True), url, "last", ema=False)
    assert distance(model, unbroken) == 0
    stored = fetched(url)
    assert len(list(stored.glob("checkpoints/*.shards"))) == len(checkpoints(stored))


def test_name_with_brackets_touches_no_other_run(url):
    for name in ("seed1", "seed[1]"):
        job(f"{url}/{name}", keep_last="all").fit()
    job(f"{url}/seed[1]", 6, resume=f"{url}/seed[1]/checkpoints/step-00000004.pt").fit()
    assert checkpoints(fetched(f"{url}/seed1")) == [2, 4, 5, 6, 8, 10]


def test_users_edit_in_the_store_is_not_overwritten_by_the_local_copy(url):
    store = fsspec.core.url_to_fs(url, use_listings_cache=False)[0]
    store.pipe(f"{url}/config.yaml", b"max_steps: 4\n")
    job(url, 4, local_dir="disk").fit()
    store.pipe(f"{url}/config.yaml", b"max_steps: 6\n")
    job(url, 6, local_dir="disk").fit()
    assert store.cat(f"{url}/config.yaml") == b"max_steps: 6\n"


def test_rewind_outlasts_a_brief_outage(url, server):
    def cut_off(trainer):
        if trainer.state.step == 11:
            trainer._treadle_session.finish_saving()
            server.down, trainer.callbacks[0].on_step_end = True, id
            threading.Timer(0.5, setattr, (server, "down", False)).start()

    trainer = rewinding(spoilt([10, 11]), run_dir=url, callbacks=[hook(on_step_end=cut_off)])
    assert trainer.fit().steps == 26


def test_url_that_has_been_through_pathlib_is_still_a_url(url):
    job(Path(url), 2).fit()
    assert checkpoints(fetched(url)) == [2] and not Path("s3:").exists()
