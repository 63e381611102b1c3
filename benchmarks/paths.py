"""Each path that users call, against a hand-written equivalent and the peers that have it.

Each function takes a size, and gives the contenders. `paths` prints one table of their times, and
`scaling` how Treadle's time and memory grow when the work is ten times as large.
"""

import compileall
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from benchmarks import networks, tasks
from benchmarks.harness import take_turns, timed
from benchmarks.tasks import Classifier

QUIET = {"device": "cpu", "progress": "off"}


def mlp(norm=False):
    middle = [nn.BatchNorm1d(128)] * norm
    return nn.Sequential(nn.Linear(64, 128), *middle, nn.ReLU(), nn.Linear(128, 10))


def batches(count):
    return [[torch.randn(32, 64), torch.randint(10, (32,))] for _ in range(count)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def loop(model, data, step=classify, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for batch in data:
        optimizer.zero_grad()
        step(model, batch).backward()
        optimizer.step()


def fit(cls, model, data, folder, valid=None, **config):
    """With the optimiser that the hand-written loop has."""
    config = QUIET | {"run_dir": folder, "max_epochs": 1} | config
    return cls(model, data, valid, config, optimizer=torch.optim.AdamW(model.parameters())).fit()


def from_peers(name, *arguments):
    if not all(map(importlib.util.find_spec, ("ignite", "lightning", "accelerate"))):
        return {}
    from benchmarks import peers

    return {key: partial(run, *arguments) for key, run in peers.PATHS[name].items()}


def show(size):
    compileall.compile_dir(Path(treadle.__file__).parent, quiet=2)  # As pip does.
    kept = tempfile.TemporaryDirectory()
    fit(Classifier, mlp(), batches(100 * size), kept.name, log_every="10 steps")

    def python(*arguments):
        return lambda _: (
            kept and subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
        )

    return {"by hand": python("-c", "pass"), "Treadle": python("-m", "treadle", "show", kept.name)}


def _predicting(data, calls, output=lambda x: x):
    model = mlp()

    class Predictor(treadle.Trainer):
        def predict_step(self, batch):
            return output(self.model(batch[0]))

    @torch.no_grad()
    def by_hand(_):
        for _ in range(calls):
            model.eval()
            found = [output(model(x)) for x, _ in data]
            torch.cat(found) if torch.is_tensor(found[0]) else [row for x in found for row in x]
            model.train()

    trainer = Predictor(model, config=QUIET)
    found = {"by hand": by_hand, "Treadle": lambda _: [trainer.predict(data) for _ in range(calls)]}
    return found | from_peers("predict", model, data, output, calls)


def predict_one_batch(size):
    return _predicting(batches(1), 30 * size)


def predict(size):
    return _predicting(batches(1000 * size), 1)


def predict_lists(size):
    return _predicting(batches(1000 * size), 1, lambda x: x.argmax(1).tolist())


def _validating(model, samples, calls):
    data = DataLoader(tasks.labelled(torch.randn(samples, 64), tasks.Rows), 32)

    @torch.no_grad()
    def by_hand(_):
        for _ in range(calls):
            model.eval()
            sum(classify(model, batch).item() * len(batch[0]) for batch in data)
            model.train()

    trainer = Classifier(model, config=QUIET)
    found = {
        "by hand": by_hand,
        "Treadle": lambda _: [trainer.validate(data) for _ in range(calls)],
    }
    return found | from_peers("validate", model, data, calls)


def validate(size):
    return _validating(mlp(), 3200 * size, 1)


def validate_with_batchnorm(size):
    return _validating(mlp(norm=True), 3200 * size, 1)


def validate_five_batches_with_batchnorm(size):
    return _validating(mlp(norm=True), 160, 20 * size)


def _training(data, step=classify, model=mlp):
    class Own(treadle.Trainer):
        def train_step(self, batch):
            return step(self.model, batch)

    found = {
        "by hand": lambda _: loop(model(), data, step),
        "Treadle": lambda f: fit(Own, model(), data, f),
    }
    return found | from_peers("fit", model, data, step)


def own_optimizer_and_dataset(size):
    return _training(tasks.mlp("cpu", tasks.Rows, 32_000 * size).loader())


def nested_batches(size):
    def nested(x, y):
        return {"inputs": {"x": x, "more": {str(n): y for n in range(12)}}, "labels": [y, y, y]}

    data = [nested(*batch) for batch in batches(1000 * size)]
    return _training(data, lambda model, x: classify(model, (x["inputs"]["x"], x["labels"][0])))


def tiny_gpt(size):
    def step(model, tokens):
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return _training(
        list(torch.randint(99, (100 * size, 8, 16))), step, partial(networks.GPT, 99, 16, 32, 2, 2)
    )


def fifty_logged_values(size):
    data = batches(500 * size)

    def values(model, batch):
        loss = classify(model, batch)
        return {"loss": loss} | {f"value{n}": loss.detach() * n for n in range(50)}

    def step(model, batch):
        for name, value in (found := values(model, batch)).items():
            sums[name] = sums.get(name, 0) + value.item()
        return found["loss"]

    sums, cls = (
        {},
        type("Logging", (treadle.Trainer,), {"train_step": lambda t, x: values(t.model, x)}),
    )
    return {
        "by hand": lambda _: loop(mlp(), data, step),
        "Treadle": lambda f: fit(cls, mlp(), data, f),
    }


def short_epochs_with_workers_and_a_hook(size):
    class Hooked(Classifier):
        def on_epoch_end(self):
            self.log("epoch", 1)

    def loader():
        data = tasks.labelled(torch.randn(640, 64), tasks.Rows)
        return DataLoader(
            data, 32, True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )

    def by_hand(_):
        data = loader()
        loop(mlp(), (batch for _ in range(20 * size) for batch in data))

    return {
        "by hand": by_hand,
        "Treadle": lambda f: fit(Hooked, mlp(), loader(), f, max_epochs=20 * size),
    }


def short_epochs_with_top_k(size):
    data, valid = batches(20), batches(5)

    def by_hand(folder):
        optimizer, best = torch.optim.AdamW((model := mlp()).parameters()), []
        for epoch in range(20 * size):
            loop(model.train(), data, optimizer=optimizer)
            with torch.no_grad():
                best.append((sum(classify(model.eval(), batch).item() for batch in valid), epoch))
            torch.save([model.state_dict(), optimizer.state_dict()], f"{folder}/{epoch}.pt")
            best.sort()
            for _, worse in best[3:]:
                Path(folder, f"{worse}.pt").unlink()
            del best[3:]

    options = {"max_epochs": 20 * size, "top_k": 3, "save_every": "1 epoch"}
    return {
        "by hand": by_hand,
        "Treadle": lambda f: fit(Classifier, mlp(), data, f, valid, **options),
    }


def resume_and_one_step(size):
    data, kept, steps = batches(10), tempfile.TemporaryDirectory(), iter(range(2, 10**6))

    def model():
        return nn.Sequential(nn.Linear(64, 128 * size), nn.ReLU(), nn.Linear(128 * size, 10))

    def by_hand(_):
        optimizer, path = (
            torch.optim.AdamW((own := model()).parameters()),
            Path(kept.name, "own.pt"),
        )
        for part, state in zip(
            (own, optimizer), torch.load(path) if path.exists() else (), strict=False
        ):
            part.load_state_dict(state)
        loop(own, data[:1], optimizer=optimizer)
        torch.save([own.state_dict(), optimizer.state_dict()], path)

    def ours(_):
        fit(Classifier, model(), data, f"{kept.name}/run", max_epochs=None, max_steps=next(steps))

    return {"by hand": by_hand, "Treadle": ours}


def operator_trainer(size):
    x = torch.randn(8000 * size, 1, 64)
    data = DataLoader(TensorDataset(x, x.roll(1, -1)), 16, shuffle=True)

    def model():
        return nn.Sequential(
            nn.Conv1d(1, 16, 3, padding=1), nn.GELU(), nn.Conv1d(16, 1, 3, padding=1)
        )

    def step(own, batch):
        error, truth = (own(batch[0]) - batch[1]).flatten(1), batch[1].flatten(1)
        return (error.norm(dim=1) / truth.norm(dim=1)).mean()

    def ours(folder):
        fit(treadle.OperatorTrainer, model(), data, folder, pictures={"train_every": "never"})

    return {"by hand": lambda _: loop(model(), data, step), "Treadle": ours}


def on_policy(size):
    prompts = list(torch.randn(60 * size, 128, 64))

    def collect(model, x):
        return [x, torch.multinomial(model(x).softmax(1), 1)[:, 0]]

    class Own(treadle.OnPolicyTrainer, Classifier):
        def collect(self, x):
            return collect(self.model, x)

    def minibatches(model):
        for x in prompts:
            with torch.no_grad():
                x, actions = collect(model, x)
            for rows in torch.cat([torch.randperm(128), torch.randperm(128)]).split(32):
                yield x[rows], actions[rows]

    def by_hand(_):
        loop(model := mlp(), minibatches(model))

    return {
        "by hand": by_hand,
        "Treadle": lambda f: fit(Own, mlp(), prompts, f, passes=2, minibatch=32),
    }


def averaged_teacher(size):
    data = batches(500 * size)

    class Own(treadle.Trainer):
        def on_fit_start(self):
            self.teacher = treadle.Averaged(self.model)

        def train_step(self, batch):
            return classify(self.model, batch) + self.teacher(batch[0]).mean()

    def step(model, batch):
        with torch.no_grad():
            for own, live in zip(teacher.parameters(), model.parameters(), strict=True):
                own.lerp_(live, 0.004)
        return classify(model, batch) + teacher(batch[0]).mean()

    teacher = mlp().requires_grad_(False)
    return {
        "by hand": lambda _: loop(mlp(), data, step),
        "Treadle": lambda f: fit(Own, mlp(), data, f),
    }


PATHS = [show, predict_one_batch, predict, predict_lists, validate, validate_with_batchnorm]
PATHS += [validate_five_batches_with_batchnorm]
PATHS += [own_optimizer_and_dataset, nested_batches, tiny_gpt, fifty_logged_values]
PATHS += [short_epochs_with_workers_and_a_hook, short_epochs_with_top_k, resume_and_one_step]
PATHS += [operator_trainer, on_policy, averaged_teacher]
COLUMNS = ("Treadle", "Ignite", "Lightning", "Accelerate")


def paths(options, chosen=PATHS):
    print(
        f"\n{'Ratios to a hand-written equivalent':38}{'by hand':>10}",
        *(f"{x:>10}" for x in COLUMNS),
    )
    for path in chosen:
        measures = {name: partial(timed, run, "cpu") for name, run in path(1).items()}
        found = take_turns(measures, options.repeats)
        base = found.pop("by hand")
        ratios = {
            k: statistics.median(a / b for a, b in zip(x, base, strict=True))
            for k, x in found.items()
        }
        cells = [f"{ratios[name]:10.2f}" if name in ratios else " " * 10 for name in COLUMNS]
        print(
            f"{path.__name__.replace('_', ' '):38}{1000 * statistics.median(base):7.1f} ms",
            *cells,
            flush=True,
        )


def scaling(options):
    print(f"\n{'Ten times the work takes':38}{'time':>8}{'memory':>8}  (Python's own, at its peak)")
    for path in PATHS:
        found = []
        for size in (1, 10):
            run = path(size)["Treadle"]
            seconds = min(timed(run, "cpu") for _ in range(3 if size == 1 else 1))
            tracemalloc.start()
            timed(run, "cpu")
            found.append((seconds, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
        ratios = [f"{large / small:8.1f}" for small, large in zip(*found, strict=True)]
        print(f"{path.__name__.replace('_', ' '):38}", *ratios, sep="", flush=True)
