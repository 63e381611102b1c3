"""The two promises to users: programs keep working, and stored runs keep opening."""

import dataclasses
import importlib
import inspect
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import treadle
from tests.support import distance, hook, make, newest, rows
from tests.test_docs import CONFIGS, option_paths
from treadle.distributed.world import World
from treadle.state import State

HERE = Path(__file__).parent


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    named = [
        p.replace(default=p.default.__name__)
        if callable(p.default) and p.default is not p.empty
        else p
        for p in bare
    ]
    return str(inspect.Signature(named))


def public_api():
    found = {f"treadle.{name}": getattr(treadle, name) for name in treadle.__all__}
    for name in ("callbacks", "losses", "metrics", "samplers", "testing"):
        module = importlib.import_module(f"treadle.{name}")
        found |= {f"treadle.{name}.{key}": getattr(module, key) for key in module.__all__}
    for name, value in found.items():
        if value in CONFIGS:
            yield from (
                f"{name}: {path}"
                for path in option_paths(value)
                if path.split(".")[0] in value.__annotations__
            )
        elif isinstance(value, type) and issubclass(value, Exception):
            yield f"{name} < {value.__base__.__name__}"
        else:
            yield name + signature(value)
            yield from methods(name, value)
    yield from methods("self.world", World)
    yield from (f"self.state.{field.name}" for field in dataclasses.fields(State))


def methods(name, cls):
    for key, member in vars(cls).items():
        if inspect.isfunction(member) and not key.startswith("_"):
            yield f"{name}.{key}{signature(member)}"


def test_public_names_signatures_and_config_keys_are_pinned():
    assert list(public_api()) == (HERE / "api.txt").read_text().splitlines()


def fixture_run(run_dir, steps):
    """What made tests/fixtures/format-1, with 7 steps. Nothing in it depends on random draws."""
    x = torch.arange(80.0, dtype=torch.float64).view(20, 4).sin()
    data = DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True).cos()), 4)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)
    ).double()
    torch.nn.utils.vector_to_parameters(
        torch.arange(17.0, dtype=torch.float64).cos(), model.parameters()
    )
    config = {
        "max_steps": steps,
        "run_dir": run_dir,
        "seed": 0,
        "ema": {"decay": 0.5},
        "patience": 9,
    }
    config |= {
        "scheduler": {"class": "StepLR", "step_size": 3},
        "optimizer": {"class": "SGD", "lr": 0.1, "momentum": 0.9},
    }
    count = hook(
        on_step_end=lambda t: t.state.extra.update(count=t.state.extra.get("count", 0) + 1)
    )
    return make(
        model=model, train=data, valid=data, callbacks=[count], log_every="4 steps", **config
    )


def test_format_1_run_opens_and_continues(caplog):
    shutil.copytree(HERE / "fixtures/format-1", "old")
    assert newest("old")["format"] == 1
    treadle.load_weights(fixture_run("unused", 1).model, "old", ema=True)
    treadle.load_config("old/config.yaml")
    continued, unbroken = fixture_run("old", 12), fixture_run("new", 12)
    started = []
    continued.callbacks.append(hook(on_fit_start=lambda t: started.append(t.state.step)))
    ours, theirs = continued.fit(), unbroken.fit()
    assert started == [7]
    assert "scheduler" not in caplog.text and continued.state.extra == {"count": 12}
    for key in ("model", "ema"):
        assert distance(newest("old")[key], newest("new")[key]) < 1e-9
    assert [row["step"] for row in rows("old")] == [4, 5, 7, 8, 10, 12]
    assert ours.history[3]["train/loss"] == pytest.approx(theirs.history[2]["train/loss"], abs=1e-9)
