import pytest
import torch

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import distance, hook, make, mlp, newest, stop_at
from treadle import CheckpointError, load_weights
from treadle.cli import main
from treadle.weights import frozen

pytestmark = pytest.mark.usefixtures("toys_are_left_out")


def tuned(seed=0, callbacks=(), **config):
    (model := mlp(seed))[0].requires_grad_(False)
    config = {"save_frozen": False, "ema": {"decay": 0.5}, "run_dir": "run", "seed": 0} | config
    trainer = make(model=model, callbacks=callbacks, **config)
    trainer.teacher = mlp(7).requires_grad_(False)
    return trainer


def test_what_never_trained_is_left_out_and_the_run_resumes_exactly(capsys):
    thaw = hook(on_epoch_start=lambda t: t.model[0].bias.requires_grad_(t.state.epoch == 1))
    (plain := tuned(0, [thaw], save_frozen=True, run_dir="plain", max_epochs=3)).fit()
    tuned(0, [thaw, stop_at(3)], max_epochs=3).fit()
    saved = newest("run")
    assert list(saved["model"]) == list(saved["ema"]) == ["2.weight", "2.bias"]
    assert not saved["self.teacher"]
    (trainer := tuned(0, [thaw, stop_at(12)], max_epochs=3)).fit()
    trainer.callbacks.pop()
    trainer.fit()
    assert list(newest("run")["frozen"]["model"]) == ["0.weight"]
    for ema in (False, True):
        load_weights(got := mlp(), "run", "last", ema)
        load_weights(wanted := mlp(), "plain", "last", ema)
        assert distance(got, wanted) == 0
    assert distance(trainer.model, plain.model) == 0
    assert main(["export", "run", "adapter.pt"]) == 1 and "1 frozen" in capsys.readouterr().err
    assert main(["export", "run", "adapter.pt", "--partial"]) == 0
    assert len(torch.load("adapter.pt")) == 3


def test_another_base_is_refused_by_name_unless_init_from_brings_the_right_one():
    torch.save(mlp().state_dict(), "base.pt")
    tuned(1, init_from="base.pt", max_steps=2).fit()
    with pytest.raises(CheckpointError, match=r"other values for 0\.weight, 0\.bias"):
        tuned(1, max_steps=4).fit()
    with pytest.raises(CheckpointError, match="same base"):
        load_weights(mlp(1), "run")
    assert tuned(2, init_from="base.pt", max_steps=4).fit().steps == 4


def on_ranks(strategy):
    frozen.FEWEST_LEFT_OUT = 0
    (trainer := tuned(run_dir=strategy, **strategy_options(strategy))).fit()
    return whole(trainer.model)


@pytest.mark.slow
def test_a_checksum_from_ranks_holds_on_one_process(tmp_path):
    for strategy, (got, _) in run_cases(
        2, {s: (on_ranks, s) for s in STRATEGIES}, tmp_path
    ).items():
        assert list(newest(strategy)["frozen"]["model"]) == ["0.weight", "0.bias"]
        load_weights(model := mlp(), strategy, ema=False)
        assert distance(model, got) == 0
