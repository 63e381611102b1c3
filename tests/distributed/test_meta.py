"""A model that is built on the meta device."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.distributed.language import Language, model, trainer
from tests.distributed.ranks import needs_fsdp, run_cases, strategy_options, whole
from tests.support import Regression, distance, make, mlp, stop_at, weights
from treadle import CheckpointError, ConfigError, load_weights


def hollow_mlp():
    with torch.device("meta"):
        return mlp(noisy=True)


def first_weights(fitted):
    """Those that the optimiser is built on, with the buffer that is never saved."""
    usual, seen = fitted.build_optimizer, []

    def build():
        places = getattr(fitted.model, "places", torch.zeros(1))
        seen.append(whole(fitted.model) | {"places": places.clone()})
        return usual()

    fitted.build_optimizer = build
    fitted.fit()
    return seen[0]


def real_model():
    torch.manual_seed(5)
    return model("cpu")


def real_weights():
    return weights(real := real_model()) | {"places": real.places}


def test_it_is_filled_as_its_constructor_would_and_keeps_its_ties_and_its_optimiser():
    optimizer = torch.optim.SGD((net := model()).parameters(), 0.1)
    fitted = make(Language, net, trainer().train_loader, given={"optimizer": optimizer}, seed=3)
    first = first_weights(fitted)
    assert net.head.weight is net.embed.weight and not first["embed.weight"][0].any()
    assert first["gain"] == 0.5 != net.gain and first["blocks.0.norm.weight"].eq(1).all()
    assert distance(first, first_weights(trainer())) == 0
    assert distance(first, first_weights(trainer(seed=4))) > 0.1


def test_a_checkpoint_or_init_from_takes_the_place_of_init_weights():
    class Loaded(Regression):
        def init_weights(self):
            raise AssertionError("not needed")

    (stopped := make(model=hollow_mlp(), run_dir="run", callbacks=[stop_at(3)])).fit()
    for source in ({"init_from": "run"}, {"run_dir": "run"}):
        first = first_weights(make(Loaded, hollow_mlp(), **source))
        assert distance(first, weights(stopped.model) | {"places": torch.zeros(1)}) == 0


def test_real_parts_keep_their_values():
    (net := hollow_mlp())[0] = (real := mlp()[0])
    before = real.weight.clone()
    assert torch.equal(first_weights(make(model=net))["0.weight"], before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.int64, torch.bool])
def test_a_tensor_that_nothing_filled_is_named_again_and_again(dtype):
    net = hollow_mlp()
    net.register_buffer("table", torch.empty(3, dtype=dtype, device="meta"), persistent=False)
    fitted = make(model=net, init_from=make(model=hollow_mlp()).fit().run_dir)
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"nothing has filled model\.table,"):
            fitted.fit()
    fitted.init_weights = net.table.zero_
    assert fitted.fit().steps == 10


def test_the_models_own_init_weights_is_all_that_runs():
    net = hollow_mlp()
    net.init_weights = lambda: [net[0].reset_parameters(), net[1].reset_parameters()]
    with pytest.raises(ConfigError, match=r"model\.4\.weight, model\.4\.bias"):
        make(model=net).fit()


def test_a_failed_load_leaves_no_bare_memory_to_train_on():
    torch.save({"other": torch.ones(1)}, "other.pt")
    with pytest.raises(CheckpointError, match="Not one tensor"):
        make(model=(net := hollow_mlp()), init_from="other.pt").fit()
    assert all(param.is_meta for param in net.parameters())


def test_weights_that_a_meta_model_could_not_keep_are_not_silently_replaced():
    run_dir = make(model=hollow_mlp()).fit().run_dir
    with pytest.raises(ConfigError, match="Name the file in init_from"):
        load_weights(hollow_mlp(), run_dir)


def test_a_real_model_never_meets_a_subclasss_methods_of_these_names():
    class Released(Regression):
        def init_weights(self, gain): ...
        def parallelize(self): ...

    assert make(Released).fit().steps == 10


def sharded_folder():
    """As transformers writes one, with the tied weight stored once."""
    state = {k: v for k, v in weights(real_model()).items() if k != "head.weight"}
    files = {key: f"model-{n % 2}.safetensors" for n, key in enumerate(state)}
    Path("folder").mkdir()
    for name in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == name}, f"folder/{name}")
    Path("folder/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def from_file(mesh, source):
    return first_weights(trainer(mesh, init_from=source, max_steps=1, run_dir=f"{mesh} {source}"))


def from_rank_0(mesh):
    net = real_model() if os.environ["RANK"] == "0" else model()
    return first_weights(trainer(mesh, net=net, max_steps=1))


def all_real(mesh):
    net = real_model()
    net.places += int(os.environ["RANK"])
    net.register_buffer("cache", torch.ones(int(os.environ["RANK"])), persistent=False)
    return first_weights(trainer(mesh, net=net, max_steps=1))


class Elaborate(Language):
    def init_weights(self):
        super().init_weights()
        for block in self.model.blocks:
            nn.init.orthogonal_(block.up.weight)
            nn.init.trunc_normal_(block.down.weight, std=0.1)
            rows = block.down.weight[1:5]
            block.down.weight.mul_(2)
            rows += block.up.weight.T[:4]
            block.up.bias.data = torch.arange(8.0).double()
        self.model.places = torch.rand(5, 1)


def elaborate(mesh):
    return first_weights(trainer(mesh, Elaborate, max_steps=1))


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    fitted = make(**strategy_options("ddp"))
    fitted.build_optimizer = lambda: ZeroRedundancyOptimizer(
        fitted.model.parameters(), torch.optim.Adam
    )
    fitted.fit()


@needs_fsdp
@pytest.mark.slow
def test_ranks_get_the_same_weights_from_every_source(subtests):
    sharded_folder()
    functions = [(from_file, "folder"), (from_rank_0,), (all_real,), (elaborate,)]
    meshes = (None, "sharded", "tensor")
    cases = {(f, mesh): (f, mesh, *rest) for f, *rest in functions for mesh in meshes}
    cases |= {"run": (from_file, "tensor", "sharded folder"), "zero": (zero_redundancy,)}
    outcomes = run_cases(2, cases, Path.cwd())
    assert all("ZeroRedundancyOptimizer is not" in said for _, said, _ in outcomes.pop("zero"))
    trained = from_file(None, "sharded folder")
    assert distance(outcomes.pop("run")[1], trained) == 0 < distance(trained, real_weights())
    for (function, mesh), firsts in outcomes.items():
        with subtests.test(f"{function.__name__}, {mesh}"):
            expected = elaborate(None) if function is elaborate else real_weights()
            assert [distance(first, expected) for first in firsts] == [0, 0]
