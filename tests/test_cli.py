import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support import ROOT, distance, loader, make, mlp, newest, succeed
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


@pytest.fixture
def sweep():
    for name, rate, ema in [("slow", 1e-4, None), ("fast", 1e-2, None), ("usual", 1e-3, True)]:
        extra = {"api_key": name}
        make(
            valid=loader(),
            run_dir=f"runs/{name}",
            optimizer={"lr": rate},
            ema=ema,
            seed=0,
            extra=extra,
        ).fit()


def rows_of(capsys, *runs):
    assert main(["show", "--json", *runs]) == 0
    return json.loads(capsys.readouterr().out)


def test_table_has_the_best_run_first_and_the_options_that_differ(sweep, capsys):
    assert main(["show", "runs/slow", "runs/usual", "runs/fast"]) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert header.split() == ["run", "state", "step", "best", "valid/loss", "optimizer.lr", "ema"]
    rows = rows_of(capsys, "runs")
    assert [row["run"] for row in rows] == ["runs/fast", "runs/usual", "runs/slow"]
    assert rows[1]["options"] == {"optimizer.lr": 1e-3, "ema": "on"}
    for line, row in zip(lines, rows, strict=True):
        assert row["best"] == newest(row["run"])["monitor"]["best"]
        assert line.split()[:5] == [
            row["run"],
            "finished",
            "(max_epochs)",
            "10",
            f"{row['best']:.6g}",
        ]


def test_table_follows_the_mode(capsys):
    for name, rate in [("slow", 1e-4), ("fast", 1e-2)]:
        make(valid=loader(), run_dir=name, optimizer={"lr": rate}, mode="max", top_k=0).fit()
    assert [row["run"] for row in rows_of(capsys, "fast", "slow")] == ["slow", "fast"]


def test_damaged_run_is_a_row_that_says_so(sweep, capsys):
    Path("runs/fast/checkpoints/step-00000010.pt").write_bytes(b"PK")
    Path("runs/slow/checkpoints/step-00000011.pt").write_bytes(b"PK")
    Path("runs/new/checkpoints").mkdir(parents=True)
    assert {row["run"]: row["state"] for row in rows_of(capsys, "runs", "nowhere")} == {
        "runs/usual": "finished (max_epochs)",
        "runs/slow": "finished (max_epochs), newest checkpoint damaged",
        "runs/fast": "damaged",
        "runs/new": "no checkpoint yet",
        "nowhere": "not a run",
    }


def test_table_of_every_format_needs_no_torch():
    names = ["format-1", "format-2", "format-3/ema", "format-4/ema"]
    runs = [shutil.copytree(ROOT / "tests/fixtures" / name, name) for name in names]
    done = succeed("-X", "importtime", "-m", "treadle", "show", "--json", *runs)
    assert "torch" not in done.stderr and all(row["best"] for row in json.loads(done.stdout))


def test_panels_keep_their_width_with_many_long_names(monkeypatch):
    from matplotlib.figure import Figure

    from treadle.tools.plots import plot_runs

    names = [f"watch/{'a_long_layer_name.' * 4}{n}/grad_norm" for n in range(2)] + ["valid/loss"]
    rows = [{"step": step} | dict.fromkeys(names, 1.0) for step in range(3)]
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, path: figures.append(self) or save(self, path)
    )
    plot_runs({f"runs/{n}-{'long-name-' * 9}": rows for n in range(30)}, Path("curves.png"))
    (figure,) = figures
    assert all(axes.get_position().width > 0.4 for axes in figure.axes)
    assert figure.legends[0].get_window_extent().width < figure.bbox.width
    assert figure.legends[0].get_texts()[-1].get_text() == "10 more"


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
        (["diff", ".", "run"], "holds these: run"),
        (["export", "run", "out.pt", "--part", "head"], "no part 'head'. Choose from: 0, 2"),
        (["plot", "run", "-m", "valid/acc"], "valid/loss"),
        (["export", "run", "run/checkpoints/step-00000010.pt"], "would overwrite"),
        (["export", "run", "absent/out.pt"], "no folder absent"),
    ],
)
def test_errors_are_one_line(result, arguments, message, capsys):
    assert main(arguments) == (2 if arguments[0] == "diff" else 1)
    assert message in (error := capsys.readouterr().err) and error.count("\n") == 1
