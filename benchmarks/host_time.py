"""The host's time in a step, on torch's own CUDA code over a runtime that launches no kernel.

make bench-host. "Idle" is the part between a step's wait and the next replay, in which a GPU has
nothing to do. All figures are shares of a plain loop's step, with bf16, AdamW and clipping.
"""

import logging
import statistics
import tempfile
import time

import peft
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

from benchmarks.frozen_memory import SIZES
from benchmarks.gpu import verdict
from tests.null_cuda import runtime
from treadle import Trainer
from treadle.system.trees import map_tensors

WARMUP, STEPS, ROUNDS = 10, 30, 7
IDLE_GOAL, EAGER_GOAL = 0.05, 1.0
books = runtime.prepare()


def resnet18():
    batch = torch.randn(128, 3, 32, 32), torch.randint(10, (128,))
    return lambda: torchvision.models.resnet18(num_classes=10), batch


def text(rows, length, labels):
    ids = torch.randint(1000, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids[:, labels] % 2}


def bert():
    return lambda: hf.BertForSequenceClassification(hf.BertConfig()), text(16, 128, 0)


def lora():
    def model():
        base = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, use_cache=False))
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))

    return model, text(4, 256, slice(None))


def loss_of(model, batch):
    if isinstance(batch, dict):
        return model(**batch).loss
    return F.cross_entropy(model(batch[0]), batch[1])


def now():
    return time.perf_counter(), books.idle_ns / 1e9


def plain(model, batch):
    params, marks = [param for param in model.parameters() if param.requires_grad], []
    optimizer = torch.optim.AdamW(params)
    for _ in range(WARMUP + STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model, map_tensors(torch.Tensor.cuda, batch))
        loss.backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        marks.append(now())
    return marks


def with_treadle(model, batch, cuda_graph):
    marks = []

    class Timed(Trainer):
        def train_step(self, batch):
            return loss_of(self.model, batch)

        def on_step_end(self):
            marks.append(now())

    with tempfile.TemporaryDirectory() as folder:
        config = {"run_dir": folder, "max_epochs": 1, "precision": "bf16", "grad_clip": 1.0}
        config |= {"keep_last": 0, "progress": "off", "cuda_graph": cuda_graph}
        Timed(model, [batch] * (WARMUP + STEPS + 1), None, config).fit()
    return marks


def per_step(marks):
    """The host's seconds, and the idle ones."""
    first, last = marks[WARMUP - 1], marks[WARMUP + STEPS - 1]
    return [(b - a) / STEPS for a, b in zip(first, last, strict=True)]


def main():
    logging.disable(logging.INFO)
    print(f"\nThe host's time as a share of a plain loop's, on torch {torch.__version__}")
    for job in (resnet18, bert, lora):
        build, batch = job()
        with torch.device("cuda"):
            model, rounds = build(), []
        batch = map_tensors(torch.Tensor.pin_memory, batch)
        for _ in range(ROUNDS):
            base, _ = per_step(plain(model, batch))
            eager, _ = per_step(with_treadle(model, batch, cuda_graph=False))
            host, idle = per_step(with_treadle(model, batch, cuda_graph=True))
            rounds.append((base, eager / base, host / base, idle / base))
        base, eager, host, idle = map(statistics.median, zip(*rounds, strict=True))
        goal = verdict(eager, EAGER_GOAL) if job is resnet18 else ""
        print(f"  {job.__name__:9} plain {1000 * base:.1f} ms\n    eager {eager:.2f}{goal}")
        print(f"    recorded {host:.2f}, of which idle {idle:.3f}{verdict(idle, IDLE_GOAL)}")


if __name__ == "__main__":
    main()
