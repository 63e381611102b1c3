from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import Regression, distance, hook, loader, make, mlp, newest
from treadle import CheckpointError, ConfigError, load_weights


class Worsening(Regression):
    def valid_step(self, batch):
        return self.state.step


def test_best_last_and_a_file():
    result = make(Worsening, valid=loader()).fit()
    Path(result.run_dir, "checkpoints/index.json").unlink()
    best, last = (torch.load(p)["model"] for p in (result.best_checkpoint, result.last_checkpoint))
    torch.save(last, "plain.pt")
    cases = [
        ((result.run_dir,), best),
        ((result.run_dir, "last"), last),
        ((result.run_dir, "valid"), best),
    ]
    for arguments, expected in [*cases, ((result.best_checkpoint,), best), (("plain.pt",), last)]:
        load_weights(model := mlp(seed=5), *arguments)
        assert distance(model, expected) == 0
    assert distance(best, last) > 0
    with pytest.raises(ConfigError, match="best, last, average, valid/loss"):
        load_weights(mlp(), result.run_dir, "worst")


def test_partial_load_reports_what_did_not_fit(caplog):
    result = make().fit()
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1, bias=False)).double()
    with pytest.raises(CheckpointError, match="strict=False"):
        load_weights(model, result.run_dir)
    report = load_weights(model, result.run_dir, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["1.weight", "1.bias"], ["2.bias"])
    caplog.clear()
    make(model=model, init_from=result.run_dir, init_strict=False).fit()
    assert "missing: 1.weight, 1.bias; unexpected: 2.bias" in caplog.text


def test_init_from_gives_weights_only_and_yields_to_the_runs_own_checkpoint():
    source = make().fit().last_checkpoint
    seen = []
    watch = hook(on_fit_start=lambda t: seen.append((t.state.step, distance(t.model, wanted))))
    wanted = torch.load(source)["model"]
    make(init_from=source, run_dir="run", callbacks=[watch]).fit()
    source.unlink()
    wanted = newest("run")["model"]
    make(init_from=source, run_dir="run", callbacks=[watch]).fit()
    assert seen == [(0, 0), (10, 0)]


def taught(teacher, **config):
    (trainer := make(ema=True, **config)).teacher = teacher.requires_grad_(False)
    return trainer


def test_part_names_an_attribute_or_a_submodule():
    run_dir = (trainer := taught(mlp(seed=3))).fit().run_dir
    load_weights(teacher := mlp(), run_dir, part="teacher")
    assert distance(teacher, mlp(seed=3)) == 0 < distance(teacher, trainer.model)
    load_weights(head := mlp()[2], run_dir, part="2")
    with trainer.eval_weights():
        assert distance(head, trainer.model[2]) == 0
    with pytest.raises(CheckpointError, match="Did you mean 'teacher'"):
        load_weights(teacher, run_dir, part="techer")
    with pytest.raises(CheckpointError, match="'teacher' is not averaged"):
        load_weights(teacher, run_dir, ema=True, part="teacher")


def test_init_from_leaves_a_module_alone_that_the_run_did_not_train():
    source = taught(mlp(seed=3)).fit().last_checkpoint
    (trainer := taught(mlp(4), init_from=source)).fit()
    assert distance(trainer.teacher, mlp(4)) == 0


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)).double()
    model[1].weight = model[0].weight
    saved = newest(make(model=model, ema=True).fit().run_dir)
    for key in ("model", "ema"):
        assert saved[key]["0.weight"].data_ptr() == saved[key]["1.weight"].data_ptr()


def test_weights_loaded_after_the_trainer_is_made_win_over_init_from():
    source = make(ema={"decay": 0.9}).fit().last_checkpoint
    saved = torch.load(source)
    load_weights(model := mlp(), source, ema=False)
    trainer = make(model=model, init_from=source)
    load_weights(model[2], source, ema=False, part="2")
    trainer.validate(loader())
    assert torch.equal(model[0].bias, saved["ema"]["0.bias"])
    assert torch.equal(model[2].bias, saved["model"]["2.bias"])
