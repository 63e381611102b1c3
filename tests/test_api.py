"""Programs keep working: api.txt may only grow."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import treadle
from tests.support import mlp
from tests.test_docs import CONFIGS, option_paths
from tests.trainers.test_gan import gan
from treadle.cli import make_parser
from treadle.distributed.world import World
from treadle.state import State
from treadle.task import Task
from treadle.tools.trials import RangeTest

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
    for name in ("callbacks", "losses", "metrics", "plugins", "samplers", "testing"):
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
    yield from (f"self.world.{name}" for name in vars(World()) if not name.startswith("_"))
    yield f"find_lr() -> {signature(RangeTest)}"
    yield from methods("find_lr()", RangeTest)
    yield from attributes()
    yield from flags()


def attributes():
    base = set(vars(treadle.Trainer(mlp())))
    yield from (f"self.{name}" for name in sorted(base) if not name.startswith("_"))
    for trainer in (treadle.SupervisedTrainer(mlp()), treadle.OperatorTrainer(mlp()), gan()):
        own = sorted(set(vars(trainer)) - base)
        yield from (f"{type(trainer).__name__}.{name}" for name in own if not name.startswith("_"))


def flags():
    *_, commands = make_parser()._actions
    for name, command in commands.choices.items():
        for action in command._actions[1:]:
            yield f"treadle {name} {' '.join(action.option_strings) or action.metavar}"


def methods(name, cls):
    for key, member in (vars(cls) | (vars(Task) if cls is treadle.Trainer else {})).items():
        if inspect.isfunction(member) and not key.startswith("_"):
            yield f"{name}.{key}{signature(member)}"


def documented():
    """Each public class, function and method, with the arguments that its docstring must name."""
    named = [getattr(treadle, name) for name in treadle.__all__] + [Task, State, World]
    for module in map(treadle.__getattr__, treadle._PUBLIC_MODULES):
        named += [getattr(module, name) for name in module.__all__]
    for value in named:
        has_arguments = value not in (*CONFIGS, World) and not (
            isinstance(value, type) and issubclass(value, Exception)
        )
        parameters = inspect.signature(value).parameters.values() if has_arguments else ()
        yield value, [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for name, member in vars(value).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                arguments = list(inspect.signature(member).parameters)[1:]
                if value in (Task, treadle.Trainer, World):
                    yield member, arguments
                elif not hasattr(Task, name):
                    yield member, []


def test_public_names_have_docstrings_that_name_their_arguments():
    for value, arguments in documented():
        assert value.__doc__ and not value.__doc__.startswith(value.__name__ + "("), value
        assert not [x for x in arguments if not re.search(f"`{x}`|{x}:", value.__doc__)], value


def test_public_names_signatures_and_config_keys_are_pinned():
    assert sorted(public_api()) == sorted((HERE / "api.txt").read_text().splitlines())
