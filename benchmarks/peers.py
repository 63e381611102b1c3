"""The same training with other frameworks, each as its own quick start shows."""

import contextlib
import io
import logging
import warnings

import accelerate
import ignite.engine
import ignite.handlers
import ignite.metrics
import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


def with_ignite(task, folder):
    model = task.model().to(task.device)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = ignite.engine.create_supervised_trainer(model, optimizer, F.cross_entropy, task.device)
    engine.run(task.loader(), task.epochs)


def with_accelerate(task, folder):
    accelerator, model = accelerate.Accelerator(cpu=task.device == "cpu"), task.model()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), task.loader()
    )
    for _ in range(task.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()


class Module(lightning.LightningModule):
    def __init__(self, model, logs):
        super().__init__()
        self.model, self.logs = model, logs

    def training_step(self, batch):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        if self.logs:
            self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(task, folder, barebones=False):
    options = {"accelerator": task.device.partition(":")[0], "devices": 1, "barebones": barebones}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(max_epochs=task.epochs, default_root_dir=folder, **options)
        trainer.fit(Module(task.model(), logs=not barebones), task.loader())


# Their forms of the paths in paths.py


@contextlib.contextmanager
def _lightning(folder, **options):
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield lightning.Trainer(
            accelerator="cpu", barebones=True, default_root_dir=folder, **options
        )


class Stepping(Module):
    def __init__(self, model, step):
        super().__init__(model, logs=False)
        self.step = step

    def training_step(self, batch):
        return self.step(self.model, batch)

    def validation_step(self, batch):
        self.log("loss", F.cross_entropy(self.model(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self.step(self.model(batch[0]))


def _as_loader(data):
    """Lightning takes a list for several loaders."""
    is_loader = isinstance(data, DataLoader)
    return data if is_loader else DataLoader(data, None, collate_fn=lambda batch: batch)


def _fit_ignite(build, data, step, folder):
    optimizer = torch.optim.AdamW((model := build()).parameters())

    def update(engine, batch):
        optimizer.zero_grad()
        (loss := step(model.train(), batch)).backward()
        optimizer.step()
        return loss.item()

    ignite.engine.Engine(update).run(data)


def _fit_lightning(build, data, step, folder):
    with _lightning(folder, max_epochs=1) as trainer:
        trainer.fit(Stepping(build(), step), _as_loader(data))


def _fit_accelerate(build, data, step, folder):
    accelerator, model = accelerate.Accelerator(cpu=True), build()
    model, optimizer, data = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), _as_loader(data)
    )
    for batch in data:
        optimizer.zero_grad()
        accelerator.backward(step(model, batch))
        optimizer.step()


def _validate_ignite(model, data, calls, folder):
    metrics = {"loss": ignite.metrics.Loss(F.cross_entropy)}
    engine = ignite.engine.create_supervised_evaluator(model, metrics)
    for _ in range(calls):
        engine.run(data)


def _validate_lightning(model, data, calls, folder):
    with _lightning(folder) as trainer:
        for _ in range(calls):
            trainer.validate(Stepping(model, None), data, verbose=False)


def _predict_ignite(model, data, output, calls, folder):
    engine = ignite.engine.create_supervised_evaluator(
        model, output_transform=lambda x, y, guess: output(guess)
    )
    ignite.handlers.EpochOutputStore().attach(engine)
    for _ in range(calls):
        engine.run(data)


def _predict_lightning(model, data, output, calls, folder):
    with _lightning(folder) as trainer:
        for _ in range(calls):
            trainer.predict(Stepping(model, output), _as_loader(data))


PATHS = {
    "fit": {"Ignite": _fit_ignite, "Lightning": _fit_lightning, "Accelerate": _fit_accelerate},
    "validate": {"Ignite": _validate_ignite, "Lightning": _validate_lightning},
    "predict": {"Ignite": _predict_ignite, "Lightning": _predict_lightning},
}
