"""The contenders of `make gpu`. Each trains with AdamW and clipping, and tells a stopwatch."""

import gc
import importlib.util
import time

import torch
import torch.nn.functional as F
from torch import nn

from treadle import Trainer
from treadle.system import backends, devices


class Stopwatch:
    """Times the steps after the warm-up, and notes the peak memory."""

    def __init__(self, job, device):
        self.job, self.device, self.times = job, device, []
        gc.collect()
        backends.call(device, "reset_peak_memory_stats", device)

    def count(self, steps):
        if steps in (self.job.warmup, self.job.warmup + self.job.steps):
            devices.synchronize(self.device)
            self.times.append(time.perf_counter())

    def result(self):
        peak = devices.memory_metrics(self.device).get("device_memory_mb")
        return (self.times[1] - self.times[0]) / self.job.steps, peak


def loss_of(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def by_hand(job, watch, folder, tuned=False):
    """A plain loop reads its loss at each step. A tuned one is fused, and never waits."""
    device = watch.device
    layout = torch.channels_last if job.channels_last else torch.preserve_format
    model = job.build(device).to(memory_format=layout)
    optimizer = torch.optim.AdamW(params := trainable(model), fused=tuned or None)
    for step, (x, y) in enumerate(job.loader(device), 1):
        x = x.to(device, non_blocking=tuned).to(memory_format=layout)
        with torch.autocast(device.type, torch.bfloat16, enabled=job.bf16):
            loss = loss_of(model, x, y.to(device, non_blocking=tuned))
        loss.backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not tuned:
            loss.item()
        watch.count(step)


class Timed(Trainer):
    def train_step(self, batch):
        return loss_of(self.model, *batch)

    def on_step_end(self):
        self._watch.count(self.state.step)


def with_treadle(job, watch, folder, **options):
    config = {"run_dir": folder, "max_epochs": 1, "device": str(watch.device), "progress": "off"}
    config |= {"grad_clip": 1.0, "channels_last": job.channels_last, "keep_last": 0}
    config["precision"] = "bf16" if job.bf16 else "fp32"
    trainer = Timed(job.build(watch.device), job.loader(watch.device), config=config | options)
    trainer._watch = watch
    trainer.fit()


def with_accelerate(job, watch, folder):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)
    precision = "bf16" if job.bf16 else "no"
    accelerator = accelerate.Accelerator(cpu=watch.device.type == "cpu", mixed_precision=precision)
    model = job.build(watch.device)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(trainable(model)), job.loader(watch.device)
    )
    for step, batch in enumerate(loader, 1):
        accelerator.backward(loss_of(model, *batch))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        watch.count(step)


def with_lightning(job, watch, folder):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.model, *batch)

        def on_train_batch_end(self, *_):
            watch.count(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(trainable(self))

    (module := Module()).model = job.build(watch.device)
    options = {"accelerator": watch.device.type, "devices": 1, "barebones": True, "max_epochs": 1}
    options |= {"precision": "bf16-mixed" if job.bf16 else 32, "gradient_clip_val": 1.0}
    lightning.Trainer(default_root_dir=folder, **options).fit(module, job.loader(watch.device))


def with_transformers(job, watch, folder):
    import transformers

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return job.loader(watch.device)

        def compute_loss(self, model, inputs, **_):
            return loss_of(model, *inputs)

        def floating_point_ops(self, inputs):
            return 0

        def _get_num_items_in_batch(self, *_):
            return None

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            watch.count(state.global_step)

    options = {"num_train_epochs": 1, "bf16": job.bf16, "use_cpu": watch.device.type == "cpu"}
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **options)
    Own(job.build(watch.device), arguments, callbacks=[Counting()]).train()


def peers():
    found = {"lightning": with_lightning, "accelerate": with_accelerate}
    if importlib.util.find_spec("accelerate"):  # Which its Trainer needs.
        found["transformers"] = with_transformers
    return {name: run for name, run in found.items() if importlib.util.find_spec(name)}


def first_checkpoint(job, device, folder):
    """The seconds that a step with the run's first checkpoint takes beyond one without."""

    class Times(list):
        def count(self, step):
            devices.synchronize(self.device)
            self.append(time.perf_counter())

    (times := Times()).device, step = device, job.warmup + job.steps - 1
    with_treadle(job, times, folder, keep_last=1, save_every=f"{step} steps")
    before, at, after = times[step - 2 : step + 1]
    return (after - at) - (at - before)
