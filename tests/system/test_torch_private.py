"""A later torch may drop any private name."""

import ast
import re

import pytest
import torch

from tests.support import ROOT, distance, loader, make, mlp
from tests.trainers.test_operator import Spectral, fields, operator
from treadle.system import torch_private

SOURCE = ROOT / "src/treadle"


class Without:
    """Stands for a module or an object that has lost its private names."""

    def __init__(self, wrapped):
        self.__dict__["wrapped"] = wrapped

    def __getattr__(self, name):
        if re.match("_[a-zA-Z]", name):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


def supervised():
    train = loader(dtype=torch.float32)
    return make(model=mlp(dtype=torch.float32), train=train, ema=True, grad_clip=0.1, seed=0)


def with_complex_weights():
    return operator(Spectral(torch.float32), fields(dtype=torch.float32), config={"seed": 0})


@pytest.mark.parametrize("build", [supervised, with_complex_weights])
def test_public_calls_take_over_with_the_same_result(build, monkeypatch):
    (fast := build()).fit()
    for name in ("torch", "_OPTIMIZER_MODULE"):
        monkeypatch.setattr(torch_private, name, Without(getattr(torch_private, name)))
    (slow := build()).fit()
    assert distance(fast.model, slow.model) < 1e-6 < distance(fast.model, build().model)


def test_buffers_are_found_without_private_names():
    norm = torch.nn.BatchNorm1d(1)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    expected = ["running_mean", "running_var", "num_batches_tracked"]
    assert torch_private.buffer_names(norm) == torch_private.buffer_names(Without(norm)) == expected


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
            text = ast.unparse(node).split(" as ")[0]
            if re.match(r"(from |import )?(torch|nn|dist)\b", text):
                yield from re.findall(r"\.(_[a-zA-Z]\w*)", text.partition("(")[0])


def test_no_other_file_names_a_private_part_of_torch():
    users = {path.name for path in SOURCE.rglob("*.py") if any(private_names(path))}
    assert users == {"torch_private.py"}
