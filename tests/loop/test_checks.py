import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from tests.support import Regression, hook, loader, make, points
from treadle.testing import check_trainer


def own_optimizer(*more):
    return {"build_optimizer": lambda self: torch.optim.SGD([*self.model.parameters(), *more], 0.1)}


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"validation_step": print}, "Name it valid_step"),
        ({"train_step": lambda self, batch: None}, "Does train_step return one"),
        (own_optimizer(), "optimizer.lr is 0.5"),
    ],
)
def test_likely_mistakes_are_warned_about(methods, words, caplog):
    make(type("Careless", (Regression,), methods), optimizer={"lr": 0.5}, max_bad_steps=3).fit()
    assert words in caplog.text


def with_attributes(**make_each):
    trainer = make()
    for name, function in make_each.items():
        setattr(trainer, name, function(trainer))
    return trainer


def sgd(trainer):
    return torch.optim.SGD(trainer.model.parameters(), 0.1)


def cosine(**more):
    return make(scheduler={"class": "CosineAnnealingLR", "T_max": 2, **more})


class Accurate(Regression):
    def valid_step(self, batch):
        return {"top1_acc": 1.0}


def accurate(**more):
    return make(Accurate, valid=loader(), monitor="valid/top1_acc", **more)


def sampling(**more):
    return make(callbacks=[hook(on_epoch_end=lambda trainer: trainer.model.eval(), **more)])


def packed_sets():
    x, y = points(24).tensors
    sets = TensorDataset(x.view(8, 3, 4), y.view(8, 3, 1))
    return DataLoader(
        sets, 4, collate_fn=lambda sets: [torch.cat(c) for c in zip(*sets, strict=True)]
    )


class BySets(Regression):
    def batch_weight(self, batch):
        return len(batch[0]) / 3


def regrouped(**config):
    regroup = hook(on_fit_start=lambda trainer: setattr(trainer, "train_loader", loader(20, 2)))
    return make(callbacks=[regroup], scheduler="CosineAnnealingLR", **config)


def misspelt(**more):
    return make(type("Mine", (Regression,), {"val_step": Regression.train_step, **more}))


@pytest.mark.parametrize(
    ("careless", "sound", "words"),
    [
        (lambda: with_attributes(opt=sgd), lambda: with_attributes(optimizer=sgd), "self.opt is"),
        (
            lambda: with_attributes(optimizer=sgd, decay=lambda t: StepLR(t.optimizer, 1)),
            lambda: with_attributes(optimizer=sgd, scheduler=lambda t: StepLR(t.optimizer, 9)),
            "does not step self.decay",
        ),
        (cosine, lambda: cosine(frequency="epoch"), "T_max equals max_epochs"),
        (cosine, lambda: make(train=loader(4), scheduler="CosineAnnealingLR"), "T_max equals"),
        (regrouped, lambda: regrouped(max_steps=9), "another length"),
        (accurate, lambda: accurate(mode="max"), "Set mode: max"),
        (sampling, lambda: sampling(on_epoch_start=lambda t: t.model.train()), "in eval mode"),
        (lambda: make(train=packed_sets()), lambda: make(BySets, train=packed_sets()), "12 rows"),
        (lambda: make(BySets, train=packed_sets(), micro_batch=5), make, "12 rows"),
        (misspelt, lambda: misspelt(valid_step=Regression.train_step), "Name it valid_step"),
        (lambda: misspelt(train_step=lambda self, batch: None), make, "Every step was skipped"),
    ],
)
def test_warning_comes_once_and_only_for_the_careless(careless, sound, words, caplog):
    sound().fit()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    careless().fit()
    assert caplog.text.count(words) == 1


def test_packed_batch_is_not_sliced_by_the_check():
    assert check_trainer(lambda: make(BySets, train=packed_sets())).split_exact is None


@pytest.mark.parametrize("shuffle", [False, True])
def test_output_that_cannot_be_put_in_order(shuffle, caplog):
    trainer = make(type("Nodes", (Regression,), {"predict_step": lambda self, b: b[0].flatten()}))
    make().predict(loader(shuffle=shuffle))
    assert not caplog.text
    trainer.predict(loader(shuffle=shuffle))
    assert ("dataset order" in caplog.text) == shuffle
