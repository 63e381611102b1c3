"""The same training with other frameworks, each as its own quick start shows."""

import contextlib
import io
import logging
import warnings

import accelerate
import ignite.engine
import lightning
import torch
import torch.nn.functional as F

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
