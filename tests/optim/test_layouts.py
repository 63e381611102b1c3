import pytest
import torch
from torch import nn

from tests.distributed.ranks import run_cases, strategy_options
from tests.support import distance, hook, make, mlp, weights
from treadle.optim import optimizer


def by_columns(tensor):
    return tensor.t().contiguous().t()


def with_gaps(tensor):
    return tensor.repeat_interleave(2, 1)[:, ::2]


def assign(name, layout):
    def change(trainer):
        weight = trainer.model[0].weight
        setattr(weight, name, layout(getattr(weight, name)))

    return change


def in_torchs_hook(register):
    return {"on_fit_start": lambda t: register(t)(lambda *_: assign("grad", by_columns)(t))}


EDITS = {
    "backward hook": in_torchs_hook(lambda t: t.model[0].weight.register_post_accumulate_grad_hook),
    "step hook": in_torchs_hook(lambda t: t.optimizer.register_step_pre_hook),
    "gradient": {"before_update": assign("grad", by_columns)},
    "weight": {"on_epoch_end": assign("data", by_columns)},
    "slice": {"on_step_end": assign("data", with_gaps)},
}


def error_of_fusing(edit, name="AdamW", **config):
    def run(**options):
        section = {"class": name, "lr": 0.1, **options}
        trainer = make(callbacks=[hook(**EDITS[edit])], optimizer=section, **config)
        trainer.fit()
        return weights(trainer.model)

    return distance(run(), run(fused=False))


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("edit", EDITS)
def test_assigning_a_tensor_of_another_layout_changes_no_update(edit, name):
    assert error_of_fusing(edit, name) < 1e-12


@pytest.mark.parametrize("edit", ["gradient", "weight"])
def test_the_kernels_alone_get_it_wrong(edit, monkeypatch):
    monkeypatch.setattr(optimizer, "lay_out_like_parameters", lambda optimizer: None)
    assert error_of_fusing(edit) > 1e-3


def test_parameter_that_is_a_slice_trains_in_place():
    def run(layout):
        model = mlp()
        memory = layout(model[0].weight.detach())
        model[0].weight = nn.Parameter(memory)
        make(model=model).fit()
        return memory

    torch.testing.assert_close(run(with_gaps), run(torch.clone), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_ranks_follow_a_change_of_layout(tmp_path):
    cases = {name: (on_ranks, name) for name in ("ddp", "allreduce")}
    assert all(max(errors) < 1e-12 for errors in run_cases(2, cases, tmp_path).values())


def on_ranks(strategy):
    return error_of_fusing("weight", **strategy_options(strategy))
