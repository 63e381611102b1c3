"""Imports point down only."""

import ast
import graphlib

from tests.support import ROOT, succeed

SOURCE = ROOT / "src/treadle"
# A module may import from its own package and from earlier lines.
LAYERS = """
errors state values
plugins
config system
distributed
data losses metrics samplers
compute
checkpoint reporting
optim
update
loop
trainer
trainers callbacks
testing cli
__init__ __main__
"""
HEIGHT = {name: n for n, line in enumerate(LAYERS.strip().splitlines()) for name in line.split()}
MODULES = {".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in SOURCE.rglob("*.py")}


def imports(module):
    """Those that are made at run time. The builder's annotations may name the trainer."""
    tree = ast.parse(MODULES[module].read_text(encoding="utf-8"))
    tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    for imported in imports(module):
        if imported.startswith("treadle.") and imported != "treadle.__version__":
            name = imported.removeprefix("treadle.")
            yield name if name in MODULES else name.rpartition(".")[0]


def package(module):
    return module.partition(".")[0]


def test_imports_point_down():
    upward = [
        (module, imported)
        for module in MODULES
        for imported in own_imports(module)
        if package(imported) != package(module)
        and HEIGHT[package(imported)] >= HEIGHT[package(module)]
    ]
    assert upward == []


def test_no_package_has_an_import_cycle():
    order = graphlib.TopologicalSorter({name: set(own_imports(name)) for name in MODULES})
    assert set(order.static_order()) >= set(MODULES)


def test_one_package_imports_torch_distributed():
    users = [m for m in MODULES if any(i.startswith("torch.distributed") for i in imports(m))]
    assert set(map(package, users)) == {"distributed"}


def test_import_loads_no_slow_or_optional_package_and_leaves_cuda_alone():
    script = "import sys, torch; from treadle import *;"
    script += "assert not torch.cuda.is_initialized(); print(*sys.modules)"
    slow = {"tensorboard", "omegaconf", "matplotlib", "wandb", "optuna", "scipy", "torch._dynamo"}
    assert not slow & set(succeed("-c", script).stdout.split())
