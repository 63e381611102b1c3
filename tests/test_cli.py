from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support import distance, loader, make, mlp, newest, succeed
from treadle.cli import main


@pytest.fixture
def result():
    return make(valid=loader(), ema={"decay": 0.5}, run_dir="run", channels_last=True).fit()


def test_help_needs_no_torch():
    done = succeed("-X", "importtime", "-m", "treadle", "--help")
    assert "export" in done.stdout and "torch" not in done.stderr


def test_show(result, capsys):
    assert main(["show", "run"]) == 0
    shown = capsys.readouterr().out
    assert "finished (max_epochs), saved at step 10" in shown
    assert (
        f"step-00000010.pt  valid/loss {result.best_metric:.6g}" in shown
        and "train/grad_norm" in shown
    )


def test_plot_overlays_runs_with_or_without_jsonl(result):
    make(run_dir="other", loggers=[]).fit()
    assert main(["plot", "run", "other", "-o", "both.png"]) == 0
    assert Path("both.png").read_bytes().startswith(b"\x89PNG")


def test_export(result):
    saved = newest("run")
    assert (
        main(["export", "run", "best.pt", "--no-ema"])
        == main(["export", "run", "ema.safetensors"])
        == 0
    )
    assert distance(torch.load("best.pt", weights_only=True), saved["model"]) == 0
    assert distance(safetensors.torch.load_file("ema.safetensors"), saved["ema"]) == 0
    assert main(["export", "run", "head.pt", "--ema", "--part", "2"]) == 0
    assert torch.equal(torch.load("head.pt")["bias"], saved["ema"]["2.bias"])


def test_export_says_what_it_took_and_what_it_left(capsys):
    (trainer := make(run_dir="run", ema=True)).teacher = mlp().requires_grad_(False)
    trainer.fit()
    assert main(["export", "run", "out.pt"]) == 0
    said = capsys.readouterr().out
    assert "of step 10 from the EMA" in said and "Left out: teacher" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "nowhere"], "not a run folder"),
        (["show", "."], "holds these: run"),
        (["export", "run", "out.pt", "--part", "head"], "no part 'head'. Choose from: 0, 2"),
        (["plot", "run", "-m", "valid/acc"], "valid/loss"),
        (["export", "run", "run/checkpoints/step-00000010.pt"], "would overwrite"),
        (["export", "run", "absent/out.pt"], "no folder absent"),
    ],
)
def test_errors_are_one_line(result, arguments, message, capsys):
    assert main(arguments) == 1
    assert message in (error := capsys.readouterr().err) and error.count("\n") == 1
