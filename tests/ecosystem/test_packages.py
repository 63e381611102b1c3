"""Other libraries' models, optimisers and schedulers. `make test-ecosystem` runs these."""

# ruff: noqa: RUF012

import argparse
import math
import re
from functools import partial
from pathlib import Path

import datasets
import lightning
import peft
import pyarrow
import pytest
import schedulefree
import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F
import torchvision.transforms.v2
import transformers
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric import data as graph_data
from torch_geometric import loader as graph_loader
from torch_geometric import nn as graph_nn

from tests.plain_loops import EPOCHS, STEPS, Recipe, backward, check_alone, check_on_ranks
from tests.support import ROOT, distance, loader, make, mlp, points, succeed
from treadle import SupervisedTrainer, Trainer, load_weights


class ScheduleFree(Recipe):
    options = {"optimizer": {"class": "schedulefree.AdamWScheduleFree", "lr": 0.05}}

    @staticmethod
    def plain(model, batches):
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.05)
        optimizer.train()
        for batch in list(batches) * EPOCHS:
            backward(model, batch)
            optimizer.step()
        optimizer.eval()


class TimmByEpoch(Recipe):
    options = {"optimizer": {"class": "SGD", "lr": 0.1}}
    scheduler_of = partial(timm.scheduler.CosineLRScheduler, t_initial=EPOCHS, warmup_t=1)

    @classmethod
    def given(cls, model):
        return {"scheduler": cls.scheduler_of}

    @classmethod
    def plain(cls, model, batches):
        optimizer = optim.SGD(model.parameters(), 0.1)
        scheduler = cls.scheduler_of(optimizer)
        for epoch in range(EPOCHS):
            for index, batch in enumerate(batches, 1):
                backward(model, batch)
                optimizer.step()
                scheduler.step_update(epoch * len(batches) + index)
            scheduler.step(epoch + 1)


class TimmByUpdate(TimmByEpoch):
    scheduler_of = partial(
        timm.scheduler.CosineLRScheduler, t_initial=STEPS, warmup_t=3, t_in_epochs=False
    )


class LayerDecay(Recipe):
    options = {"schedules": {"lr": {}}}

    @staticmethod
    def new_model():
        torch.manual_seed(0)
        sizes = {"img_size": 4, "patch_size": 2, "embed_dim": 8, "depth": 2, "num_heads": 1}
        return timm.models.VisionTransformer(**sizes, num_classes=1).double()

    @staticmethod
    def data():
        x, y = points(24).tensors
        return TensorDataset(x.repeat(1, 12).view(-1, 3, 4, 4), y)

    @staticmethod
    def given(model):
        return {"optimizer": timm.optim.create_optimizer_v2(model, "sgd", 0.05, layer_decay=0.5)}

    @classmethod
    def plain(cls, model, batches):
        optimizer = cls.given(model)["optimizer"]
        assert len({group["lr_scale"] for group in optimizer.param_groups}) > 2
        for step, batch in enumerate(list(batches) * EPOCHS):
            for group in optimizer.param_groups:
                group["lr"] = 0.025 * (1 + math.cos(math.pi * step / STEPS)) * group["lr_scale"]
            backward(model, batch)
            optimizer.step()


class Lora(TimmByEpoch):
    @staticmethod
    def new_model():
        return peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0"]))


class Torchvision(TimmByUpdate):
    @staticmethod
    def new_model():
        torch.manual_seed(0)
        sizes = {"num_layers": 1, "num_heads": 1, "hidden_dim": 8, "mlp_dim": 8}
        return torchvision.models.VisionTransformer(4, 2, **sizes, num_classes=1).double()

    data = staticmethod(LayerDecay.data)


RECIPES = [ScheduleFree, TimmByEpoch, TimmByUpdate, LayerDecay, Lora, Torchvision]


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_equals_the_plain_loop(recipe):
    check_alone(recipe)


def test_they_do_so_on_two_ranks(tmp_path):
    check_on_ranks(RECIPES, tmp_path)


def test_schedule_free_scores_and_saves_its_evaluation_weights_without_a_trace():
    seldom, often = (
        make(valid=loader(), validate_every=every, save_every=every, seed=0, **ScheduleFree.options)
        for every in ("never", "1 step")
    )
    seldom.fit()
    result = often.fit()
    assert distance(seldom.model, often.model) == 0
    load_weights(best := mlp(), result.run_dir)
    x, y = points().tensors
    assert F.mse_loss(best(x), y).item() == pytest.approx(result.best_metric, abs=1e-12)


def test_the_pretrained_base_of_an_adapter_trains_in_training_mode():
    shape = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(shape).save_pretrained("tiny")
    base = transformers.GPT2LMHeadModel.from_pretrained("tiny")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    tokens = torch.randint(9, (2, 5))
    batches = [{"input_ids": tokens, "labels": tokens}]
    modes = []
    base.transformer.drop.register_forward_hook(lambda module, *_: modes.append(module.training))
    make(SupervisedTrainer, model, batches).fit()
    assert modes == [True, True]


def test_a_detector_of_torchvisions_trains_on_its_own_terms():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        num_classes=2, weights_backbone=None
    )
    target = {"boxes": torch.tensor([[2.0, 2, 20, 20]]), "labels": torch.tensor([1])}
    samples = [(torch.rand(3, 32, 32 + n), target) for n in range(2)]
    data = DataLoader(samples, 2, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True)))
    given = {"metrics": {"boxes": lambda found, _: len(found[0]["boxes"])}}
    options = {"loss_weights": {"bbox_regression": 2}, "monitor": "valid/boxes", "mode": "max"}
    found = make(SupervisedTrainer, model, data, data, given=given, **options).fit().metrics
    terms = 2 * found["train/bbox_regression"] + found["train/classification"]
    assert found["train/loss"] == pytest.approx(terms) and found["valid/boxes"] > 0


def test_torchvisions_transforms_resume_exactly():
    def run(folder, steps):
        steps_of = torchvision.transforms.v2
        augment = [steps_of.ToImage(), steps_of.RandomCrop(6), steps_of.ToDtype(torch.float32)]
        data = torchvision.datasets.FakeData(12, (3, 8, 8), 2, steps_of.Compose(augment))
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(108, 2))
        options = {"given": {"loss": F.cross_entropy}, "max_steps": steps, "run_dir": folder}
        make(SupervisedTrainer, model, DataLoader(data, 4, shuffle=True), **options).fit()
        return model

    unbroken = run("a", 7)
    assert distance(run("b", 4), unbroken) > 0 == distance(run("b", 7), unbroken)


def test_graphs_packed_by_a_dynamic_sampler_equal_the_plain_loop():
    def loss_of(model, batch):
        nodes = model(batch.x, batch.edge_index)
        return F.mse_loss(graph_nn.global_mean_pool(nodes, batch.batch), batch.y)

    class Graphs(Trainer):
        def train_step(self, batch):
            return loss_of(self.model, batch)

    def network():
        torch.manual_seed(0)
        return graph_nn.GCNConv(4, 1).double()

    graphs = [
        graph_data.Data(x.repeat(n, 1), torch.randint(n, (2, 5)), y=y[None])
        for n, (x, y) in enumerate(points(9), 2)
    ]
    sampler = graph_loader.DynamicBatchSampler(graphs, max_num=20)
    packed = graph_loader.DataLoader(graphs, batch_sampler=sampler)
    options = {"accumulate": 9, "optimizer": {"class": "SGD", "lr": 0.1}}
    make(Graphs, trained := network(), packed, **options).fit()
    optimizer = optim.SGD((model := network()).parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, graph_data.Batch.from_data_list(graphs)).backward()
        optimizer.step()
    assert distance(trained, model) < 1e-9 < distance(network(), model)


def test_the_timm_example_learns():
    options = "extra.model=test_resnet", "extra.pretrained=false", "extra.size=28", "device=cpu"
    done = succeed(ROOT / "examples/finetune_timm.py", *options, "extra.lr=1e-2")
    assert float(re.search(r"accuracy (\S+)", done.stdout)[1]) > 0.5


@pytest.mark.usefixtures("toys_are_left_out")
def test_a_lora_checkpoint_is_little_more_than_the_adapter_and_its_moments():
    def adapted():
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 1))
        return peft.get_peft_model(base.double(), peft.LoraConfig(target_modules=["1"]))

    make(model=adapted(), save_frozen=False, run_dir="run", max_steps=2).fit()
    result = (resumed := make(model=adapted(), save_frozen=False, run_dir="run", max_steps=4)).fit()
    (plain := make(model=adapted(), max_steps=4)).fit()
    assert distance(resumed.model, plain.model) == 0
    adapter = sum(p.nbytes for p in plain.model.parameters() if p.requires_grad)
    assert result.last_checkpoint.stat().st_size < 3 * adapter + 30_000


class Lit(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()
        self.net = mlp()

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_checkpoint_that_lightning_wrote():
    theirs = lightning.Trainer(max_steps=3, logger=False, accelerator="cpu", precision=64)
    theirs.fit(source := Lit(argparse.Namespace(data=Path("x"))), DataLoader(points(), 4))
    load_weights(model := mlp(seed=1), theirs.checkpoint_callback.best_model_path)
    assert distance(model, source.net) == 0 < distance(model, mlp())


@pytest.mark.parametrize("cls", [SupervisedTrainer, Trainer])
@pytest.mark.parametrize("virtual_tokens", [0, 2])
def test_labels_are_counted_as_the_model_shifts_them(cls, virtual_tokens):
    def fitted(batch_size):
        torch.manual_seed(0)
        quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
        shape = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, **quiet)
        model = transformers.GPT2LMHeadModel(shape)
        if virtual_tokens:
            tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            model = peft.get_peft_model(model, tuning)
        rows = [
            {"input_ids": ids, "labels": ids.masked_fill(torch.arange(9) >= length, -100)}
            for ids, length in zip(torch.randint(9, (3, 9)), (1, 3, 9), strict=True)
        ]
        data = DataLoader(rows, batch_size)
        trainer = make(cls, model, data, data, max_steps=1, accumulate=3)
        if cls is Trainer:
            trainer.train_step = lambda batch: model(**batch).loss
        found = trainer.fit().metrics
        return [found[f] for f in ("train/grad_norm", "train/loss", "valid/loss", "train/tokens")]

    assert fitted(1) == pytest.approx(fitted(3), rel=1e-5)


def test_shuffled_stream_of_datasets_resumes_exactly():
    def run(folder, steps):
        table = datasets.Dataset(pyarrow.table({"row": range(60)}), fingerprint="rows")
        data = DataLoader(table.to_iterable_dataset(4).shuffle(seed=0, buffer_size=20), 5)
        trainer = make(Trainer, mlp(), data, run_dir=folder, max_steps=steps)
        trainer.train_step = lambda b: trainer.model(b["row"].expand(4, -1).T.double()).mean()
        trainer.fit()
        return trainer.model

    unbroken = run("a", 15)
    assert distance(run("b", 5), unbroken) > 0 == distance(run("b", 15), unbroken)


def test_batch_of_graphs_is_sliced_by_graph():
    class Pooling(Trainer):
        def train_step(self, batch):
            return graph_nn.global_add_pool(self.model(batch.x), batch.batch).square().mean()

    def fitted(**options):
        graphs = [graph_data.Data(x) for x in points(21).tensors[0].split([1, 2, 3, 4, 5, 6])]
        (trainer := make(Pooling, train=graph_loader.DataLoader(graphs, 6), **options)).fit()
        return trainer.model

    assert distance(fitted(micro_batch=4), fitted()) < 1e-12
