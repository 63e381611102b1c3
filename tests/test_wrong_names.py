"""A likely wrong guess gets a pointer to the right name."""

import operator
import re

import pytest

from tests.support import Regression, hook, make
from treadle import ConfigError, load_config, wrong_names


@pytest.mark.parametrize(("guess", "ours"), wrong_names.ATTRIBUTES.items())
def test_attribute_points_to_one_that_exists(guess, ours):
    trainer = make(callbacks=[hook(on_step_end=lambda t: getattr(t, guess))])
    with pytest.raises(AttributeError, match=re.escape(f"'{guess}'. Write self.{ours}.")):
        trainer.fit()
    assert operator.attrgetter(ours)(trainer) is not None


def test_attribute_in_a_step_is_pointed_out_and_other_objects_are_left_alone():
    class Warming(Regression):
        def train_step(self, batch):
            return super().train_step(batch) * self.step

        def valid_step(self, batch):
            return self.model.step

    trainer = make(Warming)
    with pytest.raises(AttributeError, match=r"Write self\.state\.step"):
        trainer.fit()
    with pytest.raises(AttributeError) as raised:
        trainer.validate(trainer.train_loader)
    assert "Write" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "pointer"),
    [
        ({"clip_grad_norm": 1.0}, "Did you mean 'grad_clip'"),
        ({"lr": 0.1}, "Did you mean 'optimizer.lr'"),
        ({"batch_size": 32}, "DataLoader"),
        ({"ema": 0.999}, "such as {decay: ...}"),
        ({"ema": {"lr": 1}}, "Choose from: decay"),
    ],
)
def test_option_gets_a_pointer(options, pointer):
    with pytest.raises(ConfigError, match=re.escape(pointer)):
        load_config(options)


def test_unknown_hook_is_named_and_the_run_goes_on(caplog):
    class Printer:
        on_gpu = False

        def on_step_end(self, trainer):
            pass

        def on_finish(self, trainer):
            pass

    class Guessing(Regression):
        def on_epoch_done(self):
            pass

    assert make(Guessing, callbacks=[Printer()], max_steps=2).fit().steps == 2
    named = re.findall(r"(\S+) is none of Treadle's hooks.*on_epoch_end", caplog.text)
    assert named == ["Guessing.on_epoch_done", "Printer.on_finish"]
