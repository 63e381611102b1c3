"""What one phase keeps for the next is right under accumulation, or is refused."""

import pytest
import torch
from torch import nn

from tests.support import QUIET, distance
from treadle import ConfigError, Mean, Phase, Trainer


class Keeping(Trainer):
    def phases(self):
        return [Phase(k, torch.optim.SGD(x.parameters(), 0.1)) for k, x in self.model.items()]

    def train_step(self, batch):
        if self.state.phase == "encoder":
            code = self.model["encoder"](batch[0])
            self.keep(code.detach())
            return Mean((code - 1).square().mean(), len(code))
        return (self.model["critic"](self.take(batch)) - batch[1]).square().mean()

    def keep(self, code):
        self.code = code

    def take(self, batch):
        return self.code


class Recomputing(Keeping):
    def take(self, batch):
        return self.model["encoder"](batch[0])


class Queueing(Keeping):
    def on_step_start(self):
        self.codes = []

    def keep(self, code):
        self.codes.append(code)

    def take(self, batch):
        return self.codes.pop(0)

    def train_step(self, batch):
        loss = super().train_step(batch)
        return loss if isinstance(loss, Mean) else Mean(loss, len(batch[0]))


def fit(cls, pieces, **options):
    torch.manual_seed(0)
    model = nn.ModuleDict({"encoder": nn.Linear(2, 2), "critic": nn.Linear(2, 1)}).double()
    x, y = torch.randn(32, 3, dtype=torch.float64).split(2, 1)
    batches = list(zip(x.split(8 // pieces), y.split(8 // pieces), strict=True))
    cls(model, batches, None, QUIET | {"max_epochs": 2, "accumulate": pieces} | options).fit()
    return model


def test_rows_that_another_phase_has_kept_are_refused():
    with pytest.raises(ConfigError, match=r"'critic' uses self\.code.*accumulate=2"):
        fit(Keeping, 2)
    assert distance(fit(Keeping, 2, check_split=False), fit(Keeping, 1)) > 1e-3


def test_running_state_as_wide_as_a_batch_is_not_refused():
    class Centred(Recomputing):
        def on_fit_start(self):
            self.centre = torch.zeros(2, dtype=torch.float64)

        def keep(self, code):
            self.centre = 0.9 * self.centre + 0.1 * code.mean(0)

        def take(self, batch):
            return super().take(batch) - self.centre

    assert distance(fit(Centred, 4), fit(Recomputing, 4)) > 0


class Drifting(Keeping):
    code = 0

    def keep(self, code):
        self.log("drift", (code - self.code).abs().mean())
        self.code = code


class TimeMajor(Keeping):
    def keep(self, code):
        self.code = code[None]


class Compiled(Keeping):
    def take(self, batch):
        return torch.compile(torch.sin, backend="eager", fullgraph=True)(self.code)


class Pasted(Keeping):
    def take(self, batch):
        mixed = batch[0].clone()
        mixed[:, :1] = self.code[:, :1]
        return mixed


class AddedToASlice(Keeping):
    def take(self, batch):
        mixed = batch[0].clone()
        mixed[:, :1].add_(self.code[:, :1])
        return mixed


class Wrapped(Keeping):
    def take(self, batch):
        return torch.autograd.Variable(self.code.data)


class WithAView(Keeping):
    def keep(self, code):
        self.code, self.example = code, code[0, 0]


STALE = [Drifting, TimeMajor, Compiled, Pasted, AddedToASlice, Wrapped, WithAView]


@pytest.mark.parametrize("cls", STALE)
def test_rows_are_found_in_any_layout_and_after_any_reading(cls):
    with pytest.raises(ConfigError, match=r"'critic' uses self\.code"):
        fit(cls, 2)


class AskingForDevice(Recomputing):
    def take(self, batch):
        return super().take(batch).to(self.code.device)


class SharingOnes(Recomputing):
    def keep(self, code):
        self.ones = torch.ones_like(code)

    def take(self, batch):
        return super().take(batch) * self.ones


class Logging(Recomputing):
    def keep(self, code):
        self.code, self.sparse = code, code.to_sparse()

    def take(self, batch):
        self.log("size", self.code.norm())
        return super().take(batch)


class AskingForShape(Recomputing):
    def take(self, batch):
        ones = torch.ones_like(self.code) * self.code.new_ones(2)
        return super().take(batch).type_as(self.code).to(self.code) * ones


class Scoring(Recomputing):
    def train_step(self, batch):
        return {"loss": super().train_step(batch), "score": self.model["critic"](self.code).mean()}


SOUND = [Recomputing, Queueing, AskingForDevice, AskingForShape, SharingOnes, Logging, Scoring]


@pytest.mark.parametrize("cls", SOUND)
def test_phase_that_needs_no_stale_rows_gives_one_big_batch(cls):
    assert distance(fit(cls, 2), fit(cls, 1)) < 1e-12
