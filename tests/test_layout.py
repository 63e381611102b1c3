"""Imports point down only."""

import ast
import graphlib

from tests.support import ROOT, succeed

SOURCE = ROOT / "src/treadle"
# A module may import from its own package and from earlier lines.
LAYERS = """
secrets wrong_names
errors state values
config system
distributed
data losses metrics samplers
model
optim loggers
task
plugins
engine evaluation checkpoint weights features
tools
trainer
trainers callbacks
testing cli
__init__ __main__
"""
#: These packages make up a run together, so they may import each other's modules.
OF_A_RUN = {"engine", "evaluation", "checkpoint", "weights", "features"}
#: Only these two pick the features that a run has.
SET_UP = {"engine.setup", "engine.session"}
HEIGHT = {name: n for n, line in enumerate(LAYERS.strip().splitlines()) for name in line.split()}
MODULES = {".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in SOURCE.rglob("*.py")}


def imports(module):
    """All of them: within functions too, and those that are only for annotations."""
    tree = ast.parse(MODULES[module].read_text(encoding="utf-8"))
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
        and not {package(imported), package(module)} <= OF_A_RUN
        and HEIGHT[package(imported)] >= HEIGHT[package(module)]
    ]
    assert upward == []


def test_the_core_imports_no_feature_or_tool():
    def reached(module, seen):
        for imported in set(own_imports(module)) & MODULES.keys() - seen:
            seen.add(imported)
            reached(imported, seen)
        return {package(name) for name in seen}

    core = [name for name in MODULES if package(name) == "engine" and name not in SET_UP]
    for module in [*core, "data.stream"]:
        assert not reached(module, set()) & {"features", "tools"}, module
    assert "features" in reached("engine.setup", set())


def test_no_two_files_have_one_name():
    names = [path.stem for path in MODULES.values() if path.stem != "__init__"]
    assert len(names) == len(set(names))


def test_no_package_has_an_import_cycle():
    order = graphlib.TopologicalSorter({name: set(own_imports(name)) for name in MODULES})
    assert set(order.static_order()) >= set(MODULES)


def test_nothing_takes_the_trainer_without_saying_what_it_needs_of_it():
    untyped = [
        f"{module}: {node.arg}"
        for module, path in MODULES.items()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.arg) and node.arg in ("trainer", "task", "session")
        if ast.unparse(node.annotation) in ("Any", "object")
    ]
    assert untyped == []


def test_a_plain_run_imports_none_of_the_optional_pieces():
    script = "import sys; from tests.support import make; make().fit(); print(*sys.modules)"
    loaded = set(succeed("-c", script).stdout.split())
    assert "treadle.engine.step" in loaded and "treadle.checkpoint.migrations" not in loaded
    features = {name for name in loaded if name.startswith("treadle.features.")}
    assert features == {"treadle.features.split_check"}


def test_one_package_imports_torch_distributed():
    users = [m for m in MODULES if any(i.startswith("torch.distributed") for i in imports(m))]
    assert set(map(package, users)) == {"distributed"}


def test_import_loads_no_slow_or_optional_package_and_leaves_cuda_alone():
    script = "import sys, torch; from treadle import *;"
    script += "assert not torch.cuda.is_initialized(); print(*sys.modules)"
    slow = {"tensorboard", "omegaconf", "matplotlib", "wandb", "optuna", "scipy", "torch._dynamo"}
    assert not slow & set(succeed("-c", script).stdout.split())
