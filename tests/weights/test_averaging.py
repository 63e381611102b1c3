"""`weights="average"` is the even average of the best checkpoints."""

import weakref

import pytest
import torch
from torch import nn

import treadle
from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options
from tests.support import Regression, distance, loader, make, mlp
from treadle.cli import main
from treadle.weights import sources


def normed():
    model = nn.Sequential(*mlp(), nn.BatchNorm1d(1)).double()
    model.register_buffer("bias_of_attention", torch.tensor([0, -torch.inf]))
    return model


def fitted(cls=Regression, model=None, **config):
    config = {"top_k": 3, "max_epochs": 5, "run_dir": "run", "optimizer": {"lr": 0.03}} | config
    trainer = make(cls, normed() if model is None else model, valid=loader(), **config)
    return trainer, [torch.load(path) for path in trainer.fit().best_checkpoints]


def by_hand(states):
    return {
        key: sum(one[key] for one in states) / len(states) if best.is_floating_point() else best
        for key, best in states[0].items()
    }


@pytest.mark.parametrize("part", ["model", "ema"])
def test_every_call_takes_the_average(part):
    trainer, best = fitted(ema={"decay": 0.5} if part == "ema" else None)
    live = {key: x.clone() for key, x in trainer.model.state_dict().items()}
    wanted = by_hand([one[part] for one in best])
    (model := normed()).load_state_dict(wanted)
    with trainer.eval_weights("average"):
        torch.testing.assert_close(trainer.model.state_dict(), wanted)
    treadle.load_weights(loaded := normed(), "run", "average")
    assert main(["export", "run", "out.pt", "--which", "average"]) == 0
    torch.testing.assert_close([loaded.state_dict(), torch.load("out.pt")], [wanted] * 2)

    loss = make(model=model).validate(loader())["valid/loss"]
    assert trainer.validate(weights="average")["valid/loss"] == pytest.approx(loss)
    assert trainer.test(loader(), "valid", weights="average")["test/loss"] == pytest.approx(loss)
    assert trainer.test(loader())["test/loss"] != pytest.approx(loss)
    torch.testing.assert_close(trainer.model.state_dict(), live, rtol=0, atol=0)


def test_module_beside_the_model_is_averaged_too():
    class WithHead(Regression):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.head = nn.Linear(1, 1).double()

        def build_optimizer(self):
            return torch.optim.SGD(
                [*self.model.parameters(), *self.head.parameters()], self.config.optimizer["lr"]
            )

        def train_step(self, batch):
            return (self.head(self.model(batch[0])) - batch[1]).square().mean()

    trainer, best = fitted(WithHead)
    with trainer.eval_weights("average"):
        assert distance(trainer.head, by_hand([one["self.head"] for one in best])) < 1e-12


def test_fewer_than_two_are_refused(capsys):
    trainer, _ = fitted(top_k=1)
    with pytest.raises(treadle.ConfigError, match=r"two or more .* has 1\. Train with a top_k"):
        trainer.predict(loader(), weights="average")
    assert main(["export", "run/checkpoints/step-00000025.pt", "o.pt", "--which", "average"]) == 1
    assert "is no folder" in capsys.readouterr().err


def test_one_checkpoint_is_in_memory_at_a_time():
    earlier = []

    def read(step):
        assert not any(weights() is not None for weights in earlier)
        weights = torch.full((2,), float(step), dtype=torch.bfloat16)
        earlier.append(weakref.ref(weights))
        return {"step": step, "model": {"weights": weights, "count": torch.tensor(step)}}

    found = sources.average_checkpoints([1, 2, 6], read)["model"]
    assert found["weights"].tolist() == [3, 3] and found["weights"].dtype == torch.bfloat16
    assert found["count"] == 1


def test_only_the_mask_of_a_pruned_weight_is_the_best_ones():
    def read(n):
        names = ("weight_orig", "weight_mask", "learned_mask")
        return {"step": n, "model": {name: torch.tensor(float(n)) for name in names}}

    assert list(sources.average_checkpoints([1, 3], read)["model"].values()) == [2, 1, 2]


def test_checkpoints_of_two_shapes_are_refused():
    with pytest.raises(treadle.CheckpointError, match="do not all hold weights alike"):
        sources.average_checkpoints(
            [1, 2], lambda n: {"step": n, "model": {"weights": torch.ones(n)}}
        )


def on_ranks(strategy):
    options = {"top_k": 3, "max_epochs": 5, "run_dir": strategy, **strategy_options(strategy)}
    (trainer := make(valid=loader(), **options)).fit()
    return trainer.validate(weights="average")["valid/loss"]


@pytest.mark.slow
def test_ranks_average_alike(tmp_path):
    found = run_cases(2, {name: (on_ranks, name) for name in STRATEGIES}, tmp_path)
    for name, losses in found.items():
        treadle.load_weights(model := mlp(), tmp_path / name, "average")
        assert losses == pytest.approx([make(model=model).validate(loader())["valid/loss"]] * 2)
        assert losses[0] == pytest.approx(found["ddp"][0])
