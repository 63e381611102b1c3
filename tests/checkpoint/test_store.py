import collections
import errno
import json
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import (
    assert_identical,
    checkpoints,
    distance,
    final_state,
    hook,
    loader,
    make,
    newest,
    succeed,
    weights,
)
from treadle import CheckpointError
from treadle.checkpoint import files
from treadle.checkpoint.storage import Local, staged_name

OPTIONS = {"run_dir": "run", "save_every": "2 steps", "keep_last": 2, "seed": 0}


def path_of(step):
    return Path("run/checkpoints") / files.name_for(step)


def unbroken():
    return final_state(make(**OPTIONS | {"run_dir": "whole"}).fit().run_dir)


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def test_checkpoint_opens_without_treadle_and_has_plain_keys():
    trainer = make(valid=loader(), ema=True, **OPTIONS)
    path = trainer.fit().last_checkpoint
    script = "import sys, torch; c = torch.load(sys.argv[1], weights_only=True);"
    script += "assert 'treadle' not in sys.modules; print(c['format'], *c['model'])"
    assert succeed("-c", script, path).stdout.split() == ["4", *trainer.model.state_dict()]
    index = json.loads(Path("run/checkpoints/index.json").read_text())
    assert index["newest"] == ["step-00000010.pt", "step-00000008.pt"]
    assert index["best"]["valid/loss"][0]["score"] == trainer.validate()["valid/loss"]


def test_write_is_in_the_background_and_from_a_snapshot(monkeypatch):
    release, save, seen = threading.Event(), torch.save, {}

    def slow(*arguments):
        assert release.wait(30)
        save(*arguments)

    def watch(trainer):
        seen[trainer.state.step] = weights(trainer.model)
        if trainer.state.step == 4:
            assert checkpoints("run") == []
            release.set()

    monkeypatch.setattr(torch, "save", slow)
    make(callbacks=[hook(on_step_end=watch)], max_steps=4, **OPTIONS).fit()
    assert distance(torch.load(path_of(2))["model"], seen[2]) == 0


STAGES = {
    "write": (torch, "save", 1),
    "sync": (os, "fsync", 1),
    "rename": (Path, "replace", 1),
    "sync folder": (os, "fsync", 2),
    "index": (Path, "replace", 2),
    "prune": (Path, "unlink", 1),
}


@pytest.mark.parametrize("stage", STAGES)
def test_fault_at_any_stage_of_a_write_is_loud_and_loses_nothing(stage, monkeypatch):
    make(max_steps=4, **OPTIONS).fit()
    earlier = path_of(4).read_bytes()
    owner, name, failing_call = STAGES[stage]
    real, calls = getattr(owner, name), []

    def faulty(*arguments, **options):
        if threading.current_thread().name == "treadle-save":
            calls.append(name)
            if len(calls) == failing_call:
                raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, faulty)
        with pytest.raises(CheckpointError, match="No space left"):
            make(**OPTIONS).fit()
    assert path_of(4).read_bytes() == earlier and path_of(2).exists()
    make(**OPTIONS).fit()
    assert_identical(final_state("run"), unbroken())
    assert {p.name for p in path_of(0).parent.iterdir()} == {
        "index.json",
        "history.jsonl",
        path_of(8).name,
        path_of(10).name,
    }


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_really_full_device():
    def fill(trainer):
        if trainer.state.step == 6:
            path_of(6).with_name(staged_name(path_of(6).name)).symlink_to("/dev/full")

    with pytest.raises(CheckpointError, match="No space left"):
        make(callbacks=[hook(on_step_end=fill)], **OPTIONS).fit()
    assert checkpoints("run") == [2, 4]


@pytest.mark.parametrize("damage", ["truncate", "flip", "empty"])
def test_damaged_newest_is_passed_over(damage, caplog):
    make(max_steps=6, **OPTIONS).fit()
    data = path_of(6).read_bytes()
    if damage == "flip":
        flip(path_of(6), data.index(newest("run")["model"]["0.weight"].numpy().tobytes()))
    else:
        path_of(6).write_bytes(data[: len(data) // 2 if damage == "truncate" else 0])
    make(**OPTIONS).fit()
    assert "step-00000006.pt is damaged" in caplog.text
    assert_identical(final_state("run"), unbroken())


def test_no_flipped_bit_loads_as_other_values():
    path, good = Path("small.pt"), {"format": files.FORMAT, "model": {"w": torch.arange(9.0)}}
    files.write_checkpoint(Local(path), good)
    chooser = random.Random(0)
    for offset in range(path.stat().st_size):
        for bit in {4, chooser.randrange(8)}:
            flip(path, offset, bit)
            try:
                assert_identical(files.read_checkpoint(Local(path)), good)
            except files.DamagedError:
                pass
            finally:
                flip(path, offset, bit)


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"junk"), Path.unlink])
def test_run_with_no_good_checkpoint_is_never_started_afresh(harm):
    make(**OPTIONS).fit()
    for step in (8, 10):
        harm(path_of(step))
    with pytest.raises(CheckpointError, match="every checkpoint"):
        make(**OPTIONS).fit()


@pytest.mark.parametrize("harm", [lambda path: path.write_text('{"newest": 3'), Path.unlink])
def test_lost_index_is_rebuilt(harm):
    make(valid=loader(), **OPTIONS).fit()
    before = (index := Path("run/checkpoints/index.json")).read_text()
    harm(index)
    make(valid=loader(), **OPTIONS).fit()
    assert index.read_text() == before


def test_newer_format_is_refused_by_name():
    make(**OPTIONS).fit()
    torch.save(newest("run") | {"format": 99}, path_of(10))
    with pytest.raises(CheckpointError, match="format 99"):
        make(**OPTIONS).fit()


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_objects_are_never_unpickled():
    torch.save({"format": 1, "model": Touches()}, "other.pt")
    for option in ("resume", "init_from"):
        with pytest.raises(CheckpointError, match="never unpickled"):
            make(**{option: "other.pt"}).fit()
    assert not Path("touched").exists()


@pytest.mark.parametrize("value", [np.array([None]), Path(), collections.defaultdict(int)])
def test_state_that_would_need_unpickling_is_named(value):
    trainer = make()
    trainer.memory = hook(state_dict=lambda: {"last": [value]}, load_state_dict=print)
    with pytest.raises(CheckpointError, match=r"'self\.memory\.last\.0'"):
        trainer.fit()
    late = hook(on_step_end=lambda trainer: trainer.state.extra.update(last=value))
    with pytest.raises(CheckpointError, match=r"'extra\.last'"):
        make(callbacks=[late]).fit()


def test_optimiser_that_cannot_be_saved_is_refused_after_one_step():
    class Projecting(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["projector"] = Path()

    with pytest.raises(CheckpointError, match="projector"):
        (trainer := make(optimizer={"class": Projecting})).fit()
    assert trainer.state.step == 1
    assert make(optimizer={"class": Projecting}, keep_last=0).fit().steps == 10
