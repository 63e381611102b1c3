"""What the built-in trainers do through plugins, a trainer of the user's can do too."""

import ast

import torch

from tests.support import ROOT, Regression, hook, loader, make, mlp, newest
from treadle.plugins import Plugin


class Everything(Plugin):
    def __init__(self):
        self.calls = []

    def ema_module(self, trainer):
        return trainer.model[0]

    def on_init_from(self, trainer, checkpoint):
        self.calls.append(sorted(checkpoint["model"]))

    def prepare(self, trainer, batches):
        self.calls.append([(number, len(x)) for number, (x, _) in batches])

    def score_set(self, trainer, batches):
        return {"rows": sum(len(x) for x, _ in batches)}

    def on_fit_end(self, trainer):
        self.calls.append("plugin")


class Overriding(Regression):
    def on_fit_end(self):
        self._plugin.calls.append("trainer")


def test_plugin_is_called_at_each_of_its_places_and_before_the_trainers_hooks():
    torch.save(mlp().state_dict(), "start.pt")
    last = hook(on_fit_end=lambda trainer: trainer._plugin.calls.append("callback"))
    options = {"ema": True, "init_from": "start.pt", "run_dir": "run"}
    trainer = make(Overriding, train=loader(6), valid=loader(7), callbacks=[last], **options)
    trainer._plugin = Everything()
    assert trainer.fit().metrics["valid/rows"] == 7
    keys, numbered = sorted(mlp().state_dict()), [(0, 4), (1, 2)]
    assert trainer._plugin.calls == [keys, numbered, "plugin", "trainer", "callback"]
    assert list(newest("run")["ema"]) == ["0.weight", "0.bias"]
    assert trainer.validate(loader(3))["valid/rows"] == 3 and trainer._plugin.calls[-1] == numbered


def test_built_in_trainers_never_reach_into_the_base_class():
    for path in (ROOT / "src/treadle/trainers").glob("*.py"):
        names = [getattr(node, "attr", "") for node in ast.walk(ast.parse(path.read_text()))]
        assert not [name for name in names if name.startswith(("_treadle", "_Trainer"))], path
