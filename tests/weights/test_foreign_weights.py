import argparse
import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from tests.support import assert_identical, distance, loader, make, mlp, weights
from treadle import CheckpointError, load_weights
from treadle.cli import main


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class Settings(dict):
    pass


def make_folder(name):
    Path(name).mkdir()


class Trap:
    def __reduce__(self):
        return make_folder, ("ran",)


FILES = {
    "ddp": lambda s: prefixed("module.", s),
    "ddp and compile": lambda s: prefixed("_orig_mod.module.", s),
    "in the middle": lambda s: {k.replace("0.", "0._orig_mod."): v for k, v in s.items()},
    "model": lambda s: {"model": s, "epoch": 3, "loss": torch.ones(())},
    "own key": lambda s: {"student": prefixed("module.", s), "optimizer": {"state": {0: s}}},
    "beside another": lambda s: {"g": s, "d": nn.Linear(2, 2).state_dict()},
    "lightning": lambda s: {
        "state_dict": prefixed("net.", s) | {"loss.weight": torch.ones(3)},
        "hyper_parameters": Settings(args=argparse.Namespace(lr=np.float64(1)), trap=Trap()),
    },
}


@pytest.mark.parametrize("kind", FILES)
def test_files_as_people_save_them(kind):
    torch.save(FILES[kind](mlp().state_dict()), "file.ckpt")
    load_weights(model := mlp(seed=1), "file.ckpt")
    assert distance(model, mlp()) == 0
    (trainer := make(model=mlp(seed=1), init_from="file.ckpt")).validate(loader())
    assert distance(trainer.model, mlp()) == 0
    assert not Path("ran").exists()


def test_a_pickled_module_is_never_loaded():
    torch.save(mlp(), "whole.pt")
    with pytest.raises(CheckpointError, match="never unpickled"):
        load_weights(mlp(), "whole.pt")


def test_two_networks_that_fit_are_told_apart_by_part():
    torch.save({"params": mlp().state_dict(), "params_ema": mlp(2).state_dict()}, "both.pt")
    with pytest.raises(CheckpointError, match="part="):
        load_weights(mlp(1), "both.pt", strict=False)
    load_weights(model := mlp(1), "both.pt", part="params_ema")
    assert distance(model, mlp(2)) == 0


def test_wrappers_of_the_model_itself_and_a_submodule_named_module():
    torch.save(mlp().state_dict(), "plain.pt")
    model = mlp(seed=1)
    model[0] = torch.compile(inner := model[0], backend="eager")
    load_weights(model, "plain.pt")
    assert distance(inner, mlp()[0]) == 0

    def named(seed):
        (outer := mlp(seed)[0]).module = mlp(seed + 1)[0]
        return outer

    torch.save(named(0).state_dict(), "named.pt")
    load_weights(model := named(5), "named.pt")
    assert distance(model, named(0)) == 0


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_what_torch_accepts():
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)), nn.BatchNorm1d(3), nn.Linear(3, 2))
    torch.save({k: v for k, v in old.state_dict().items() if "tracked" not in k}, "old.pt")
    first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    load_weights(new := nn.Sequential(first, nn.BatchNorm1d(3), nn.LazyLinear(2)), "old.pt")
    torch.testing.assert_close(new(x := torch.randn(5, 4)), old(x))


def test_a_refusal_changes_nothing_and_a_load_of_nothing_is_one():
    torch.save(mlp().state_dict(), "plain.pt")
    before = weights(model := nn.Sequential(*mlp(1)[:2], nn.Linear(8, 3).double()))
    with pytest.raises(CheckpointError, match=r"2.weight \(saved \(1, 8\), now \(3, 8\)\)"):
        load_weights(model, "plain.pt")
    assert distance(model, before) == 0
    assert load_weights(model, "plain.pt", strict=False).missing_keys == ["2.weight", "2.bias"]
    assert distance(model[0], mlp()[0]) == 0
    for other in (nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))):
        with pytest.raises(CheckpointError, match="Not one tensor fits"):
            load_weights(other, "plain.pt", strict=False)


def test_safetensors_tied_and_damaged():
    def tied():
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
        model[1].weight = model[0].weight
        return model

    save_model(source := tied(), "tied.safetensors")
    load_weights(model := tied(), "tied.safetensors")
    assert distance(model, source) == 0
    os.truncate("tied.safetensors", 100)
    with pytest.raises(CheckpointError, match="damaged"):
        load_weights(model, "tied.safetensors")
    save_file(mlp().state_dict(), "other.safetensors")
    with pytest.raises(CheckpointError, match=r"Name one of: other\.safetensors, tied"):
        load_weights(model, ".")


def gpt(cls=transformers.GPT2LMHeadModel):
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 11}
    return cls(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize("shard", ["1GB", "2KB"])
def test_hugging_face_folders_with_and_without_the_head(shard):
    (source := gpt()).save_pretrained("headed", max_shard_size=shard)
    source.transformer.save_pretrained("base", max_shard_size=shard)
    assert Path("headed/model.safetensors.index.json").exists() == (shard == "2KB")
    for folder in ("headed", "base", Path("headed").absolute().as_uri()):
        load_weights(model := gpt(), folder)
        load_weights(base := gpt(transformers.GPT2Model), folder)
        assert distance(model, source) == distance(base, source.transformer) == 0


def test_an_export_and_the_evaluation_weights_load_with_from_pretrained():
    ids = torch.randint(11, (4, 8))
    trainer = make(model=gpt(), train=[ids], ema={"decay": 0.5}, run_dir="run")
    trainer.train_step = lambda batch: trainer.model(batch, labels=batch).loss
    trainer.fit()
    with trainer.eval_weights():
        trainer.model.save_pretrained("folder")
        average = copy.deepcopy(trainer.model)
    assert distance(average, trainer.model) > 0
    assert distance(type(average).from_pretrained("folder"), average) == 0

    assert main(["export", "run", "folder/model.safetensors", "--ema", "--dtype", "bf16"]) == 0
    assert {x.dtype for x in load_file("folder/model.safetensors").values()} == {torch.bfloat16}
    loaded = type(average).from_pretrained("folder", dtype=torch.bfloat16)
    assert_identical(loaded.state_dict(), average.bfloat16().state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_an_export_that_would_overflow_is_refused(capsys):
    torch.save({"big": torch.tensor([1e6]), "count": torch.tensor(7)}, "file.pt")
    assert main(["export", "file.pt", "out.pt", "--dtype", "fp16"]) == 1
    assert "'big'" in capsys.readouterr().err
    assert main(["export", "file.pt", "out.pt", "--dtype", "bf16"]) == 0
    assert torch.load("out.pt")["count"].dtype == torch.int64
