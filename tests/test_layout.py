"""Imports point down only."""

import ast

import pytest

from tests.support import ROOT, succeed

SOURCE = ROOT / "src/treadle"
# A module may import from its own package and from earlier lines.
LAYERS = """
errors state seeding signals
config devices steps calling
distributed
length decisions hooks modules data losses metrics samplers
runtime checkpoint
reporting monitor
optim
training evaluation preflight
validation persistence trials
run session
trainer
trainers callbacks testing cli
__init__ __main__
"""
HEIGHT = {name: n for n, line in enumerate(LAYERS.strip().splitlines()) for name in line.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "part", sorted({p.relative_to(SOURCE).parts[0] for p in SOURCE.rglob("*.py")})
)
def test_imports_point_down(part):
    name = part.removesuffix(".py")
    for path in [SOURCE / part] if part.endswith(".py") else (SOURCE / part).glob("*.py"):
        for imported in imports(path):
            package, _, rest = imported.partition(".")
            target = rest.partition(".")[0]
            if package == "treadle" and target not in (name, "", "__version__", "cli"):
                assert HEIGHT[target] < HEIGHT[name], f"{path.name} imports {imported}"
            assert name == "distributed" or not imported.startswith("torch.distributed"), path


def test_import_loads_no_slow_or_optional_package_and_leaves_cuda_alone():
    script = "import sys, torch; from treadle import *;"
    script += "assert not torch.cuda.is_initialized(); print(*sys.modules)"
    slow = {"tensorboard", "omegaconf", "matplotlib", "wandb", "optuna", "scipy", "torch._dynamo"}
    assert not slow & set(succeed("-c", script).stdout.split())
