"""A skipped step is named, kept and replayed; and what watches a run."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options
from tests.support import Regression, distance, hook, loader, make, mlp, points, rows, weights
from treadle.cli import main


def poisoned(index=13, column=0, model=None, **options):
    data = points(40)
    data.tensors[column][index] = math.nan
    options = {"run_dir": "run", "seed": 0, "log_every": "1 step", "max_epochs": 3} | options
    model = nn.Sequential(mlp(), nn.Dropout(0.2)) if model is None else model
    return make(model=model, train=DataLoader(data, 4, shuffle=True), **options)


def skips(caplog):
    return [message for message in caplog.messages if message.startswith("Skipped")]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("save_every", ["never", "1 step"])
def test_warning_leads_to_the_sample(save_every, caplog):
    (trainer := poisoned(save_every=save_every, top_k=0, progress="lines")).fit()
    warning, before, trained = skips(caplog)[0], contents(), weights(trainer.model)
    assert re.search(r"rank 0, dataset indices[\d, ]* 13\b.* is model\.0\.0\.weight", warning)
    assert caplog.messages[-1].endswith("Skipped steps: 3.")
    for replaying in (trainer, poisoned()):
        report = replaying.replay(int(re.search(r"replay\((\d+)\)", warning)[1]))
        assert report.nonfinite_samples == [13] and report.first_nonfinite == "0.0"
        assert report.batch[0][report.indices.index(13)].isnan().all() and math.isnan(report.loss)
    assert "Samples that are not finite: 13" in str(report)
    assert contents() == before and distance(trainer.model, trained) == 0


@pytest.mark.parametrize("step", [0, 7, 12, 29])
def test_replayed_loss_is_the_logged_one(step):
    options = {"index": slice(0), "keep_every": "10 steps", "schedules": {"lr": {}}, "ema": True}
    poisoned(**options).fit()
    report = poisoned(**options).replay(step)
    assert report.loss == rows("run")[step]["train/loss"] and report.first_nonfinite is None


def test_replay_refuses_what_it_cannot_repeat():
    (trainer := poisoned(slice(0), top_k=0)).fit()
    with pytest.raises(treadle.CheckpointError, match="Build the model and the trainer again"):
        trainer.replay(3)
    with pytest.raises(treadle.CheckpointError, match="same seed"):
        poisoned(slice(0), model=nn.Sequential(mlp(seed=1), nn.Dropout(0.2))).replay(3)
    with pytest.raises(treadle.ConfigError, match="no step 30"):
        trainer.replay(30)


class Root(nn.Module):
    def forward(self, x):
        return (x * 0).sqrt() + x


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"index": slice(0), "model": nn.Sequential(mlp(), Root(), nn.Tanh())}, "1"),
        ({"index": slice(None), "column": 1, "model": mlp()}, "2"),
    ],
)
def test_gradient_that_is_not_finite_names_its_module(options, name):
    (trainer := poisoned(max_steps=2, **options)).fit()
    assert trainer.replay(0).first_nonfinite == name


def test_debugger_stops_once_before_the_step(monkeypatch):
    stops, trainer = [], poisoned(keep_last="all", save_every="5 steps")
    trainer.fit()
    monkeypatch.setattr("sys.breakpointhook", lambda: stops.append(trainer.state.step))
    trainer.replay(8, debug=True)
    assert stops == [8]


@pytest.mark.parametrize(("steps", "good_every"), [(80, 3), (24, 3), (80, 1.5)])
def test_run_that_skips_most_steps_has_diverged(steps, good_every):
    def spoil(trainer):
        if trainer.state.step % good_every >= 1:
            trainer.model[0].bias.grad.fill_(math.nan)

    trainer = make(callbacks=[hook(before_update=spoil)], max_steps=steps)
    if good_every == 3:
        with pytest.raises(treadle.DivergedError, match="skipped"):
            trainer.fit()
    else:
        assert trainer.fit().skipped_steps == 27


def watched(strategy=None, **options):
    options |= strategy_options(strategy) if strategy else {}
    options |= {"optimizer": {"class": "SGD", "lr": 0.1}, "grad_clip": 0.01, "max_steps": 2}
    dtype = torch.float32 if "precision" in options else torch.float64
    trainer = make(
        model=mlp(dtype=dtype), train=loader(dtype=dtype), global_batch=8, watch=["*"], **options
    )
    return {k: x for k, x in trainer.fit().metrics.items() if k.startswith("watch/")}


def by_hand():
    model, found = mlp(), {}
    for batch in list(loader(16, 8)):
        model.zero_grad()
        Regression.train_step(type("", (), {"model": model}), batch).backward()
        factor = 0.01 / (nn.utils.get_total_norm([p.grad for p in model.parameters()]) + 1e-6)
        for name in ("0", "2"):
            params = list(model.get_submodule(name).parameters())
            grad = nn.utils.get_total_norm([p.grad for p in params]).item()
            for param in params:
                param.data -= 0.1 * factor * param.grad
            weight = nn.utils.get_total_norm(params).item()
            own = {
                "grad_norm": grad,
                "weight_norm": weight,
                "update_ratio": 0.1 * factor.item() * grad / weight,
            }
            found |= {f"watch/{name}/{key}": value for key, value in own.items()}
    return found


def test_watch_gives_the_figures_of_the_logged_step():
    assert watched() == pytest.approx(by_hand(), rel=1e-9)
    assert watched(precision="fp16", grad_scaler={"init_scale": 64}) == pytest.approx(
        by_hand(), rel=2e-2
    )


def replayed_on_ranks():
    import logging.handlers

    logging.getLogger("treadle").addHandler(said := logging.handlers.BufferingHandler(99))
    (trainer := poisoned(max_epochs=1, global_batch=8)).fit()
    warning = trainer.world.broadcast([record.getMessage() for record in said.buffer])[0]
    return warning, trainer.replay(int(re.search(r"replay\((\d+)\)", warning)[1]))


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    cases = {name: (watched, name) for name in STRATEGIES} | {"replay": (replayed_on_ranks,)}
    found = run_cases(2, cases, tmp_path)
    for name in STRATEGIES:
        assert found[name][0] == pytest.approx(by_hand(), rel=1e-9)
    warning, report = found["replay"][0]
    rank = report.indices.index(13) // 4
    assert f"rank {rank}, " in warning and f"rank {1 - rank}" not in warning
    assert report.first_nonfinite == "0.0"
    assert poisoned(max_epochs=1, global_batch=8).replay(report.step).indices == report.indices


def test_diff(capsys):
    def late(trainer):
        trainer.model[0].bias.data += trainer.state.step == 4

    for run_dir, options in {
        "a": {},
        "b": {},
        "c": {"grad_clip": 99, "callbacks": [hook(on_step_end=late)]},
    }.items():
        make(run_dir=run_dir, seed=0, log_every="1 step", **options).fit()
    assert main(["diff", "a", "b"]) == 0 and "the same" in capsys.readouterr().out
    assert main(["diff", "a", "c"]) == 1
    assert re.search(
        r"(?s)grad_clip: None -> 99.*at step 5:\n  train/loss", capsys.readouterr().out
    )
    assert main(["diff", "a", "nowhere"]) == 2


def test_a_step_after_a_rewind_needs_a_checkpoint_after_that():
    def trainer():
        batches = list(loader(40))
        batches[2][0][0] = float("nan")
        options = {"on_diverge": "rewind", "max_bad_steps": 1, "max_epochs": 1, "seed": 0}
        return make(train=batches, run_dir="run", **options)

    trainer().fit()
    for path in Path("run/checkpoints").glob("step-00000000.pt"):
        path.unlink()
    with pytest.raises(treadle.CheckpointError, match=r"diverges at step 2.*keep_every"):
        trainer().replay(5)
