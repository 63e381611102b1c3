"""Configs that were written for OmegaConf and Hydra."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.config.test_loading import load
from tests.support import checkpoints, distance, make, newest, succeed
from treadle import ConfigError, SupervisedConfig, load_config

WORDS = "no No OFF on yes y n true False null ~ .inf -.inf .nan 0x1F 0b11 10k 2024-01-31 1.2.3 none"
SCALARS = st.one_of(
    st.sampled_from([*WORDS.split(), "!!float 2e-4", "!!str 12", "!!int '7'", "'no'", "${seed}"]),
    st.from_regex(r"[-+]?[1-9][0-9_]{0,3}(\.[0-9_]{0,3})?([eE][-+]?[0-9]{1,2})?", fullmatch=True),
    st.from_regex(r"0{1,2}\.[0-9]{1,3}|[a-z][a-z0-9/.]{0,5}", fullmatch=True),
)
KEYS = st.sampled_from(["a", "B", "0", "17", "'5'", "2.5", "on", "1e3"])
TREES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda xs: "".join(f"\n- {_indent(x)}" for x in xs))
        | st.dictionaries(KEYS, inner, max_size=3).map(
            lambda xs: "".join(f"\n{key}: {_indent(x)}" for key, x in xs.items())
        )
    ),
)


def _indent(text):
    return text.replace("\n", "\n  ")


@settings(max_examples=300)
@given(KEYS, TREES)
def test_a_file_gives_omegaconfs_values(key, tree):
    ours = load(f"seed: 3\nextra:\n  {key}: {_indent(_indent(tree))}\n").extra
    theirs = OmegaConf.to_container(OmegaConf.load("train.yaml"), resolve=True)["extra"]
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("reference", ["", "seed: ${extra.n}\n"])
def test_options_read_their_own_spellings_from_omegaconfs_values(reference):
    Path("c.yaml").write_text(
        f"{reference}progress: off\nmax_steps: 10k\ninput_keys: [x, 'on']\nlog_every: 2 Epochs\n"
        "validation: {16: {}}\nextra: {n: 1, a: 010, b: 10k}"
    )
    config = load_config("c.yaml", config_class=SupervisedConfig)
    assert (config.progress, config.max_steps, config.log_every) == ("off", 10_000, "2 epochs")
    assert (config.input_keys, list(config.validation)) == (["x", "on"], ["16"])
    assert config.extra == {"n": 1, "a": 8, "b": "10k"}


def test_overrides_reach_into_lists_and_fill_what_is_missing():
    text = "extra: {dims: [32, {a: 1}, 128], path: '???'}"
    overrides = ["extra.dims.0=16", "extra.dims[1].a=off", "extra.path=p"]
    assert load(text, *overrides).extra == {
        "dims": [16, {"a": False}, 128],
        "path": "p",
    }
    with pytest.raises(ConfigError, match=r"'extra\.path' is still \?\?\?"):
        load(text)
    with pytest.raises(ConfigError, match=r"extra\.dims\.3=1.*out of range"):
        load(text, "extra.dims.3=1")
    with pytest.raises(ConfigError, match=r"'scheduler\.milestones'.*\[2, 3\]"):
        load("scheduler:\n  class: MultiStepLR\n  milestones: (2, 3)")
    with pytest.raises(ConfigError, match=r"train\.yaml.*float: 'x'"):
        load("grad_clip: !!float x")


def test_an_empty_argument_means_its_default():
    (empty := make(optimizer={"lr": None, "weight_decay": None, "betas": None})).fit()
    (plain := make()).fit()
    assert distance(empty.model, plain.model) == 0


HYDRA_CONFIG = """
lr: 0.1
trainer:
  max_steps: 4
  seed: 0
  run_dir: runs/${lr}
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: "${lr}", momentum: 0.9}
  scheduler: {_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 3}
"""
HYDRA_SCRIPT = """
import hydra
from tests.support import Regression, loader, mlp

@hydra.main(config_path=".", config_name="job", version_base="1.3")
def main(config):
    Regression(mlp(), loader(), config=config.trainer).fit()

main()
"""


@pytest.mark.slow
def test_a_hydra_script_sweeps_and_resumes():
    Path("job.yaml").write_text(HYDRA_CONFIG)
    Path("job.py").write_text(HYDRA_SCRIPT)
    succeed("job.py", "--multirun", "lr=0.1,0.01")
    assert "Continuing from" in str(succeed("job.py", "lr=0.01", "trainer.max_steps=8"))
    assert (checkpoints("runs/0.1"), checkpoints("runs/0.01")) == ([4], [8])
    optimizer = {"class": "SGD", "lr": 0.01, "momentum": 0.9}
    plain = make(max_steps=8, optimizer=optimizer, scheduler={"class": "StepLR", "step_size": 3})
    plain.fit()
    assert distance(newest("runs/0.01")["model"], plain.model) == 0
