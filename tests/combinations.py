"""Random jobs, each a trainer with a combination of options that follows from a seed."""

import copy
import dataclasses
import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import treadle
from tests.distributed.ranks import STRATEGIES
from tests.support import QUIET, hook, points, token_loss, token_points

STEP_SAMPLES = 8
ADAM = {"class": "AdamW", "lr": 0.02, "eps": 1e-3}
#: One entry of each list is drawn.
REQUIRED = [
    [{"max_epochs": 3}, {"max_steps": 8}, {"max_samples": 60}, {"max_steps": 8, "max_tokens": 90}],
    [
        {"optimizer": ADAM},
        {"optimizer": ADAM | {"groups": [{"match": "*bias", "lr": 0.05, "weight_decay": 0}]}},
        {"optimizer": ADAM | {"groups": [{"match": "*bias", "class": "SGD", "lr": 0.01}]}},
        {"optimizer": {"class": "SGD", "lr": 0.02, "momentum": 0.9}},
        {"optimizer": {"class": "RMSprop", "lr": 0.005, "eps": 1e-2}},
        {"optimizer": {"class": "LBFGS", "lr": 0.1, "max_iter": 2}},
    ],
]
#: Each list has one of its entries drawn in about a third of the jobs.
OPTIONAL = [
    [{"schedules": {"lr": {"warmup": "2 steps"}}}, {"schedules": {"lr": {"cooldown": "50%"}}}],
    [
        {"scheduler": {"class": "StepLR", "step_size": 2, "gamma": 0.5, "frequency": "step"}},
        {"scheduler": {"class": "ExponentialLR", "gamma": 0.5, "frequency": "epoch"}},
        {"scheduler": {"class": "ReduceLROnPlateau", "patience": 0, "threshold": 0.5}},
    ],
    [
        {"ema": {"decay": 0.8}},
        {"ema": {"half_life": 20, "rampup": 0.5}},
        {"ema": {"decay": 0.8, "start": 2, "every": 2, "copy_back_every": "3 steps"}},
    ],
    [{"grad_clip": 0.3}],
    [{"spike_guard": {"window": 3, "factor": 3}}],
    [{"on_oom": "split"}, {"on_oom": "skip"}],
    [{"on_diverge": "rewind"}, {"on_diverge": "rewind", "max_bad_steps": 1, "max_rewinds": 9}],
    [{"activation_checkpointing": ["Linear"]}],
    [{"watch": ["Linear"]}],
    [{"read_ahead": False}],
    [{"drop_last_step": True}],
    [{"steps_per_epoch": 4}],
    [{"save_frozen": False}],
    [{"keep_every": "3 steps"}, {"keep_last": 2, "top_k": 2}],
    [{"validate_every": "2 steps"}, {"validate_every": "20 samples", "patience": 3}],
]
#: Each gives the loader's batch size, and the options that make a step of 8 samples on `n` ranks.
SPLITS = [
    lambda n: (2, {"accumulate": 4 // n}),
    lambda n: (8 // n, {"micro_batch": 3}),
    lambda n: (1, {"global_batch": 8}),
    lambda n: (4, {"global_batch": 8, "micro_batch": 3}),
]
TRAITS = [
    "frozen",
    "partly_frozen",
    "nan",
    "shuffled",
    "meta",
    "edits_gradient",
    "thaws",
    "two_sets",
    "replayed",
]
LOADERS = ["plain", "plain", "list", "stream", "dict"]


class Tokens(treadle.Trainer):
    def train_step(self, batch):
        return token_loss(self.model, *batch)

    def batch_weight(self, batch):
        return batch[2].sum()


class Terms(Tokens):
    def train_step(self, batch):
        return {"fit": super().train_step(batch), "size": self.model(batch[0]).square().mean()}

    def batch_weight(self, batch):
        return {"fit": batch[2].sum(), "size": len(batch[0])}


class Counted(treadle.Trainer):
    def train_step(self, batch):
        x, y, tokens = batch
        total = ((self.model(x) - y).square().sum(1) * tokens).sum()
        return treadle.Mean(total / tokens.sum().clamp(min=1), tokens.sum())


class Summed(treadle.Trainer):
    def train_step(self, batch):
        return treadle.Sum((self.model(batch[0]) - batch[1]).square().sum() / 8)


class Labels(treadle.Trainer):
    def train_step(self, batch):
        labels = torch.stack([batch[2].long() % 3, batch[2].long() % 4 - 1], 1)
        logits = self.model(batch[0])[:, :, None].expand(-1, -1, 2)
        return F.cross_entropy(logits, labels, ignore_index=-1)


class Student(treadle.Trainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.start, self.teacher = treadle.Frozen(self.model), treadle.Averaged(self.model, 0.7)

    def train_step(self, batch):
        x, y = batch
        return F.mse_loss(self.model(x), y + self.start(x) - 0.5 * self.teacher(x))


class Policy(treadle.OnPolicyTrainer):
    def collect(self, batch):
        return {"x": batch[0], "aim": batch[1] + 0.5 * self.model(batch[0])}

    def train_step(self, batch):
        return F.mse_loss(self.model(batch["x"]), batch["aim"])


class Matcher(treadle.ContrastiveTrainer):
    def embed(self, batch):
        return self.model(batch[0]), self.model(batch[0].flip(1))

    def joint_loss(self, first, second):
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device=self.device))


class Translator(treadle.GANTrainer):
    def real(self, batch):
        return batch[1]

    def generate(self, batch):
        return self.generator(batch[0])


KINDS = [Tokens, Terms, treadle.SupervisedTrainer, treadle.OperatorTrainer, Matcher, Translator]
KINDS += [Counted, Summed, Labels, Student, Policy]


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def from_a_dict(kind):
    def train_step(self, batch):
        return kind.train_step(self, batch["main"] if isinstance(batch, dict) else batch)

    return type(kind.__name__, (kind,), {"train_step": train_step})


@dataclasses.dataclass
class Job:
    seed: int
    kind: type
    options: dict
    traits: list
    loader: str
    batch_size: int
    #: The options that split its steps, which must not change the result.
    layout: dict
    #: How it is interrupted, after which step, and in what precision.
    interruption: tuple

    def conflicts(self, ranks):
        """A word for each reason to refuse it."""
        options, is_sharded = self.options, self.layout.get("strategy") == "fsdp" and ranks > 1
        found = {
            "scheduler": "scheduler" in options and "schedules" in options,
            "on_oom": "on_oom" in options and self.layout.get("strategy") in ("ddp", "fsdp"),
            "LBFGS": is_sharded and options["optimizer"]["class"] == "LBFGS",
            "double backward": is_sharded and "r1_gamma" in options,
        }
        return [word for word, applies in found.items() if applies]

    def may_lack(self):
        """A word for each thing that its data cannot tell, and some options need."""
        found = {
            "batch_size, which is unknown": self.loader == "list",
            "micro_batch cannot slice": self.loader == "dict",
            "lengths that this run cannot": self.loader == "stream" or "minibatch" in self.options,
            "validate_every": self.loader == "stream",
        }
        return [word for word, applies in found.items() if applies]

    def trainer(self, run_dir, split=True, precision=None, callbacks=()):
        """With a `precision`, it is in float32 and has dropout."""
        dtype = torch.float32 if precision else torch.float64
        config = QUIET | copy.deepcopy(self.options | (self.layout if split else {}))
        config |= {"run_dir": run_dir, "seed": self.seed, "precision": precision or "fp32"}
        config |= {"log_every": "2 steps", "save_every": "2 steps"}
        config["grad_scaler"] = {"init_scale": 64, "growth_interval": 3}
        size, shuffle = self.batch_size if split else STEP_SAMPLES, "shuffled" in self.traits
        data = self._data(22, dtype, "nan" in self.traits)
        kind, train = self.kind, DataLoader(data, size, shuffle=shuffle)
        if self.loader == "list":
            train = list(DataLoader(data, size))
        elif self.loader == "stream":
            train = DataLoader(Stream(data), size)
        elif self.loader == "dict":
            kind, train = from_a_dict(kind), {"other": DataLoader(torch.ones(4), 2), "main": train}
        if "replayed" in self.traits:
            config["log_every"] = "1 step"
        valid = {"valid": DataLoader(self._data(9, dtype), 4)}
        if "two_sets" in self.traits:
            valid["other"] = DataLoader(self._data(3, dtype), 4)
        model = self._network(4, 3 if self.kind in (Matcher, Labels) else 1, dtype, bool(precision))
        models, given = [model], {"callbacks": [*self._callbacks(model), *callbacks]}
        if self.kind is Translator:
            models.append(self._network(1, 1, dtype, False))
        if self.kind is treadle.SupervisedTrainer:
            given["loss"] = {"mse": F.mse_loss, "huber": (F.huber_loss, 0.5)}
        return kind(*models, train, valid, config, **given)

    def _data(self, count, dtype, with_nan=False):
        x, y = points(count, dtype=dtype).tensors
        x[0] *= math.nan if with_nan else 1
        if self.kind is treadle.OperatorTrainer:
            return TensorDataset(x[:, None], 2 + y[:, None])
        has_tokens = self.kind in (Tokens, Terms, Counted, Labels)
        tokens = [token_points(22).tensors[2][:count]] if has_tokens else []
        return TensorDataset(x, y, *tokens)

    def _network(self, inputs, outputs, dtype, noisy):
        torch.manual_seed(inputs)
        with torch.device("meta" if "meta" in self.traits else "cpu"):
            layers = [nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, 6), nn.Dropout(0.2 * noisy)]
            network = nn.Sequential(*layers, nn.Tanh(), nn.Linear(6, outputs)).to(dtype)
        network[0].requires_grad_("frozen" not in self.traits)
        network[-1].weight.requires_grad = "partly_frozen" not in self.traits
        return network

    def _callbacks(self, model):
        def halve(trainer):
            if model[-1].bias.grad is not None:
                model[-1].bias.grad.mul_(0.5)

        if "edits_gradient" in self.traits:
            yield hook(before_update=halve)
        if "thaws" in self.traits:
            yield hook(on_epoch_start=lambda t: model[2].requires_grad_(t.state.epoch > 0))


def draw(seed, ranks, compiles):
    rng = random.Random(f"{seed} on {ranks}")
    kind, options = rng.choice(KINDS), {}
    for choices in REQUIRED + [choices for choices in OPTIONAL if rng.random() < 0.3]:
        options |= rng.choice(choices)
    if kind is Translator:
        options |= rng.choice([{}, {"d_steps": 2}, {"r1_gamma": 1, "r1_every": 2}])
        options["monitor"] = "valid/generator_loss"
    if kind is Policy:  # Its aim runs away from it, and LBFGS makes much of rounding then.
        options["optimizer"] = ADAM
        options |= rng.choice([{}, {"passes": 2}, {"passes": 2, "minibatch": 5}])
    loader = rng.choice(LOADERS[: 4 + (kind in (Counted, Summed, Labels, Student))])
    if loader == "list":  # It has no batch size to tell a short batch by.
        options.pop("drop_last_step", None)
    traits = [trait for trait in TRAITS if rng.random() < 0.3]
    if "max_bad_steps" in options:
        traits = [trait for trait in traits if trait != "replayed"]
        # A rewind might go to either side of an epoch's end, or never get to a new checkpoint.
        for name in ("read_ahead", "drop_last_step", "spike_guard"):
            options.pop(name, None)
    if kind is treadle.OperatorTrainer and "nan" not in traits:
        options["normalize"] = rng.choice([[], ["x", "y"]])
    batch_size, layout = rng.choice(SPLITS)(ranks)
    layout |= {name: True for name in ("deterministic", "cuda_graph") if rng.random() < 0.3}
    if ranks > 1:
        layout["strategy"] = rng.choice(["auto", *STRATEGIES])
        layout["distributed"] = {"timeout": "60 s"}
    if layout.get("strategy") == "fsdp":
        switches = {name: rng.random() < 0.5 for name in ("same_blocks", "reduce_each_batch")}
        layout["distributed"] |= switches | {"blocks": ["Linear"], "replicate": rng.choice([1, 2])}
    if rng.random() < compiles:
        layout["compile"] = "step"
    way = rng.choice(["stop", "signal", "crash"])
    # A rewind goes to the latest checkpoint, so an interruption must not add one.
    step = rng.choice([2, 4, 6]) if "max_bad_steps" in options else rng.randint(1, 6)
    interruption = way, step, rng.choice(["fp32", "fp32", "bf16", "fp16"])
    return Job(seed, kind, options, traits, loader, batch_size, layout, interruption)
