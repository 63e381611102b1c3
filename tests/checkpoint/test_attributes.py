"""Which of a trainer's modules are found, moved and saved."""

import collections
import types
from collections.abc import Mapping

import pytest
import torch
from omegaconf import OmegaConf

from tests.support import Regression, assert_identical, final_state, loader, make, mlp, newest

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
Pair = collections.namedtuple("Pair", "first second")


class Lazy(Mapping):
    """Like an archive on disk, which must not be read just to be searched."""

    def __init__(self, **held):
        self.held = held

    def __len__(self):
        return 1

    def __iter__(self):
        raise AssertionError

    def __getitem__(self, key):
        raise AssertionError


def holding_itself(module):
    found = [module]
    found.append(found)
    return found


CONTAINERS = {
    "heads.a": lambda module: collections.OrderedDict(a=module),
    "heads.b": lambda module: collections.defaultdict(list, b=module),
    "heads.c": lambda module: types.MappingProxyType({"c": module}),
    "heads.1": lambda module: Pair(None, module),
    "heads.2": lambda module: collections.deque([0, "text", module]),
    "heads.data.a": lambda module: collections.UserDict(a=module),
    "heads.held.a": lambda module: Lazy(a=module),
    "heads.a.0": lambda module: {"a": [module], "options": OmegaConf.create({"x": "???"})},
    "heads.0": holding_itself,
    "heads.2000": lambda module: [*[(0, 1)] * 2000, module],
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_module_in_any_container_is_saved_and_restored(name):
    heads = [mlp(seed) for seed in (1, 2)]
    for head in heads:
        trainer = make(run_dir="run")
        trainer.heads = CONTAINERS[name](head.requires_grad_(False))
        trainer.fit()
    assert [key for key in newest("run") if key.startswith("self.")] == [f"self.{name}"]
    assert_identical(heads[1].state_dict(), mlp(1).state_dict())


def traced(model):
    return torch.jit.trace(model.eval(), torch.zeros(2, 4).double())


class Distilling(Regression):
    def train_step(self, batch):
        return super().train_step((batch[0], self.teacher(batch[0]).detach()))


@pytest.mark.parametrize(
    "convert", [torch.jit.script, traced, lambda m: torch.jit.freeze(torch.jit.script(m))]
)
def test_torchscript_model_and_teacher_train_and_resume_like_plain_ones(convert):
    def run(run_dir, steps, model, teacher):
        options = {"ema": {"decay": 0.5}, "seed": 0, "max_steps": steps, "run_dir": run_dir}
        trainer = make(Distilling, model(mlp(noisy=True)), valid=loader(), **options)
        trainer.teacher = teacher(mlp(1, noisy=True).eval().requires_grad_(False))
        trainer.fit()
        assert trainer.model.training and trainer.predict(loader()).shape == (20, 1)
        return final_state(run_dir)

    run("run", 3, torch.jit.script, convert)
    scripted = run("run", 8, torch.jit.script, convert)
    plain = run("plain", 8, lambda model: model, lambda model: model)
    for key in ("model", "ema"):
        torch.testing.assert_close(scripted[key], plain[key], rtol=0, atol=1e-9)
