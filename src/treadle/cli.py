"""The `treadle` command. Torch is imported only by the commands that read weights."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle import __version__
from treadle.checkpoint import files
from treadle.checkpoint.history import earlier_rows, logged_rows
from treadle.checkpoint.storage import Local, Location, locate
from treadle.errors import CheckpointError, ConfigError, TreadleError, listing
from treadle.loggers import jsonl
from treadle.secrets import masked
from treadle.tools.run_tables import Row, as_json, as_text, compare_rows, row_of


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="treadle", description="Look into Treadle's run folders.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    show = commands.add_parser("show", help="a run's state and metrics, or a table of several runs")
    show.add_argument("runs", type=str, nargs="+", metavar="RUN", help="a run or a folder of runs")
    show.add_argument("--json", action="store_true", help="print the table's rows as JSON")
    show.set_defaults(action=_show)

    plot = commands.add_parser("plot", help="draw the curves of one or more runs to a PNG file")
    plot.add_argument("runs", type=str, nargs="+", metavar="RUN")
    plot.add_argument(
        "-o", "--out", type=Path, default=Path("curves.png"), help="default: curves.png"
    )
    plot.add_argument(
        "-m", "--metric", action="append", default=[], help="only this; may be repeated"
    )
    plot.set_defaults(action=_plot)

    diff = commands.add_parser("diff", help="where two runs differ; exits with 1 if they do")
    diff.add_argument("runs", type=str, nargs=2, metavar="RUN")
    diff.set_defaults(action=_diff)

    export = commands.add_parser("export", help="write weights as a plain state dict")
    export.add_argument("run", type=str, metavar="RUN", help="a run folder or a checkpoint")
    export.add_argument("out", type=str, metavar="OUT", help="a .pt or a .safetensors file")
    export.add_argument(
        "--which", default="best", help="best (default), last, average, a set or a metric"
    )
    either = argparse.BooleanOptionalAction
    export.add_argument("--ema", action=either, help="the averaged weights; default: if it has any")
    export.add_argument("--partial", action="store_true", help="without what it did not save")
    export.add_argument("--part", help="an attribute of the trainer, or a submodule of the model")
    export.add_argument(
        "--dtype",
        choices=["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"],
        help="convert the floating-point parameters",
    )
    export.set_defaults(action=_export)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        return options.action(options) or 0
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        return 0
    except (TreadleError, OSError) as error:
        print(f"treadle: {error}", file=sys.stderr)
        return 2 if options.action is _diff else 1


def _is_run(path: Location) -> bool:
    return not {files.CHECKPOINTS, jsonl.NAME}.isdisjoint(path.list())


def _runs_within(folder: Location) -> list[Location]:
    return sorted(filter(_is_run, folder.matching("*")), key=str)


def _check_run(run: Location) -> Location:
    if _is_run(run):
        return run
    if inside := [str(inner) for inner in _runs_within(run)]:
        raise CheckpointError(f"{run} is not a run, but holds these: {listing(inside, 20)}.")
    raise CheckpointError(f"{run} is not a run folder: it has no checkpoints or {jsonl.NAME}.")


def _newest(run: Location) -> tuple[Location, dict[str, Any]] | None:
    summaries = (
        (path, files.read_summary(path)) for path in files.newest_first(run / files.CHECKPOINTS)
    )
    return next(((path, saved) for path, saved in summaries if saved), None)


def _rows(run: Location) -> list[dict[str, Any]]:
    if (rows := logged_rows(_check_run(run))) or not (newest := _newest(run)):
        return rows
    logged = newest[1]["reporter"]
    lines = (earlier_rows(newest[0], logged) or []) + logged["history"].splitlines()
    return [json.loads(line) for line in lines]


def _show(options: argparse.Namespace) -> None:
    named = [locate(run) for run in options.runs]
    runs = [run for place in named for run in _runs_in(place)]
    if len(named) == 1 and runs == named and not options.json:
        return _show_one(named[0])
    rows = compare_rows([_row(run) for run in runs])
    print(as_json(rows) if options.json else as_text(rows))


def _runs_in(place: Location) -> list[Location]:
    """The runs in a folder of runs. Any other place stands for itself."""
    with contextlib.suppress(OSError):
        if not _is_run(place):
            return _runs_within(place) or [place]
    return [place]


def _row(run: Location) -> Row:
    """Nothing that is wrong with one run keeps the others from being shown."""
    folder = run / files.CHECKPOINTS
    try:
        paths = files.newest_first(folder)
        for path in paths:
            if saved := files.summary_as_stored(path):
                state = _ending(saved) + ", newest checkpoint damaged" * (path is not paths[0])
                return row_of(str(run), state, saved | {"config": masked(saved["config"])})
        if paths or (folder / files.INDEX).kind():
            return Row(str(run), "damaged")
        return Row(str(run), "no checkpoint yet" if _is_run(run) else "not a run")
    except (TreadleError, OSError):
        return Row(str(run), "unreadable")
    except (KeyError, TypeError, AttributeError):  # Entries have been taken out of it.
        return Row(str(run), "damaged")


def _ending(saved: dict[str, Any]) -> str:
    return f"finished ({saved['stop_reason']})" if saved["stop_reason"] else "not finished"


def _show_one(run: Location) -> None:
    rows, folder = _rows(run), run / files.CHECKPOINTS
    print(f"run      {run}")
    if newest := _newest(run):
        saved = newest[1]
        print(f"state    {_ending(saved)}, saved at step {saved['step']}, epoch {saved['epoch']}")
        work = f"{saved['samples']} samples in {saved['seconds']:.0f} s"
        print(f"         {work}, {saved['skipped_steps']} skipped steps")
        for name in saved["ledger"]["newest"][:1]:
            print(f"newest   {folder / name}")
        for name in set(saved["ledger"]["healthy"][:1]) - {newest[0].name}:
            print(f"healthy  {folder / name}")
        for metric, top in saved["ledger"]["best"].items():
            for entry in top:
                print(f"best     {folder / entry['name']}  {metric} {entry['score']:.6g}")
    else:
        lost = "its checkpoints are missing or damaged"
        print(f"state    {lost if (folder / files.INDEX).kind() else 'no checkpoint yet'}")
    for path in folder.matching(files.RESCUES):
        print(f"rescue   {path}")
    latest = {name: (row["step"], value) for row in rows for name, value in row.items()}
    latest.pop("step", None)
    print("metrics" if latest else "metrics  none yet")
    for name, (step, value) in sorted(latest.items()):
        shown = "nan" if value is None else f"{value:.6g}"
        print(f"  {name:{max(map(len, latest))}}  {shown:>12}  at step {step}")


def _plot(options: argparse.Namespace) -> None:
    from treadle.tools.plots import plot_runs

    places = [run for name in options.runs for run in _runs_in(locate(name))]
    runs = {str(run): _rows(run) for run in places}
    index = files.read_index(places[0] / files.CHECKPOINTS) or {}
    left_out = plot_runs(runs, options.out, options.metric, index.get("monitor"))
    print(f"Wrote {options.out}")
    if left_out:
        print(f"Left out: {listing(left_out)}. Name any with --metric.")


def _described(run: Location, kind: str) -> dict[str, Any]:
    import yaml

    for path in (run / f"{kind}.treadle.yaml", run / f"{kind}.yaml"):
        if path.kind():
            try:
                return dict(yaml.safe_load(path.read_bytes()))
            except (yaml.YAMLError, TypeError, ValueError) as error:
                raise CheckpointError(f"{path} is damaged: {error}") from None
    return {}


def _diff(options: argparse.Namespace) -> int:
    from treadle.tools.run_tables import differing_logs, differing_settings

    runs = [_check_run(locate(run)) for run in options.runs]
    differences = {
        title: list(differing_settings(_described(runs[0], kind), _described(runs[1], kind)))
        for title, kind in (("Options", "config"), ("Environment", "environment"))
    }
    if logged := differing_logs(*map(_rows, runs)):
        differences[f"Logged values first differ at step {logged[0]}"] = logged[1]
    for title, lines in differences.items():
        if lines:
            print(f"{title}:", *lines, sep="\n  ")
    if not any(differences.values()):
        print("The runs are the same.")
    return int(any(differences.values()))


def _export(options: argparse.Namespace) -> None:
    from treadle.distributed.stand_ins import Omitted
    from treadle.weights import export
    from treadle.weights.sources import describe_weights, read_source, saved_modules, select_weights

    out = locate(options.out)
    if out.is_same(locate(options.run)) or (out.kind() and files.step_of(out.name) is not None):
        raise ConfigError(
            f"{out} is a checkpoint, which exporting would overwrite. Choose another name."
        )
    if isinstance(out, Local) and out.parent.kind() != "folder":
        raise ConfigError(f"there is no folder {out.parent} to write to.")
    content = read_source(options.run, options.which)
    weights = select_weights(content, str(options.run), options.ema, options.part)
    has_adapter = any(key.startswith("base_model.") and ".lora_" in key for key in weights)
    advice = "For from_pretrained, call trainer.save_pretrained(folder), perhaps with merge=True."
    if has_adapter and out.name.partition(".")[0] in ("model", "pytorch_model", "adapter_model"):
        raise ConfigError(f"the run has a LoRA adapter, so no key would fit there. {advice}")
    omitted = sum(isinstance(value, Omitted) for value in weights.values())
    if omitted and not options.partial:
        raise ConfigError(
            f"the run did not save its {omitted} frozen parameters (save_frozen: false). For a "
            "whole model, call load_weights on its base and save that. For the rest alone, add "
            "--partial."
        )
    start = f"{options.part or 'model'}."
    names = [
        name.removeprefix("model.") if options.part else name for name in content.get("buffers", ())
    ]
    buffers = {name.removeprefix(start) for name in names if name.startswith(start)}
    widened = {
        (name.removeprefix("model.") if options.part else name).removeprefix(start): precision
        for name, precision in content.get("widened", {}).items()
    }
    if options.part is None:  # The EMA is wider than a 16-bit model.
        widened = export.narrow_dtypes(content.get("model", {})) | widened
    count = export.write(weights, out, options.dtype, buffers, widened)
    step = f" of {describe_weights(content)}" if "step" in content else ""
    averaged = (
        " from the EMA"
        if content.get("ema") and options.ema is not False and not options.part
        else ""
    )
    print(f"Wrote {count} tensors{step}{averaged} to {out}")
    if has_adapter:
        print(f"Its keys are those of the PEFT model. {advice}")
    if options.part is None and (others := saved_modules(content)):
        print(f"Left out: {listing(others)}. Export each with --part.")
