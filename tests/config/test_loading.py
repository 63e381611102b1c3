import dataclasses
import enum
import json
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from tests.support import Regression, loader, make, mlp, newest
from treadle import ConfigError, GANConfig, TrainConfig, load_config

CLEAN = """\
max_steps: 10000
validate_every: 1 epoch
precision: bf16
optimizer:
  class: AdamW
  lr: 0.0001
"""


def load(content, *overrides, name="train.yaml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(name, overrides)


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        "# héllo\n" + CLEAN.replace("\n", "  # note\n"),
        *[CLEAN.replace("10000", count) for count in ("1e4", "10_000", "10k", "'10000'")],
        *[CLEAN.replace("0.0001", rate) for rate in ("1e-4", "'1E-4'", ".0001")],
        CLEAN.replace("1 epoch", "1 Epochs")
        .replace("bf16", "BF16")
        .replace("lr", "LR")
        .replace("max_s", "Max_S"),
        CLEAN
        + "ema:\nscheduler: {}\nvalidation:\ndistributed:\npatience: ~\nspike_guard: no\nmode:\n",
    ],
)
def test_spellings_give_the_clean_config(typed):
    assert load(typed) == load(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_gives_the_same_config(encoding):
    text = json.dumps(yaml.safe_load(CLEAN), indent="\t")
    assert load(text.encode(encoding), name="train.json") == load(CLEAN)


def test_overrides_are_free_in_case_and_keep_what_they_do_not_name():
    config = load("Max_Steps: 1\noptimizer: SGD", "max_steps=2", "Optimizer.lr=0.5")
    assert (config.max_steps, config.optimizer) == (2, {"class": "SGD", "lr": 0.5})
    assert load(CLEAN, "optimizer=null", "optimizer={class: SGD}").optimizer == {"class": "SGD"}
    config = TrainConfig(ema={"start": 3}, schedules={"lr": {"warmup": "5%"}}, extra={"f": abs})
    changed = load_config(config, ["ema.decay=0.5", "schedules.lr.end=1e-5"])
    assert (changed.ema.start, changed.ema.decay, changed.extra) == (3, 0.5, {"f": abs})
    assert (changed.schedules["lr"].warmup, changed.schedules["lr"].end) == ("5%", 1e-5)


def test_interpolation_overrides_and_a_hydra_node():
    expected = load(CLEAN + "extra: {rate: 0.0001}")
    assert (
        load(CLEAN.replace("0.0001", "${extra.rate}") + "extra: {rate: 1}", "extra.rate=1e-4")
        == expected
    )
    trainer = yaml.safe_load(CLEAN) | {"max_steps": "${n}", "extra": {"rate": "${..optimizer.lr}"}}
    assert load_config(OmegaConf.create({"n": 10000, "trainer": trainer}).trainer) == expected


def test_home_and_non_ascii_paths(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    load("max_steps: 1\nrun_dir: ~/läufe/実験", name="für.yaml")
    assert Regression(mlp(), loader(), config="~/für.yaml").fit().run_dir == tmp_path / "läufe/実験"


def test_resolved_config_of_a_run_loads_again():
    trainer = make(
        valid=loader(),
        ema=True,
        seed=1,
        schedules={"lr": {"warmup": "10%"}},
        max_time="1.5 h",
        max_steps=10,
    )
    assert load_config(trainer.fit().run_dir / "config.yaml") == trainer.config


BOMB = "extra:\n  a0: &a0 [x, x, x, x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20)
)
ECHO = "extra:\n  a0: x\n" + "".join(f"  a{n + 1}: ${{.a{n}}}${{extra.a{n}}}\n" for n in range(60))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("paitence: 3", "'paitence' in train.yaml. Did you mean 'patience'"),
        ("ema: {decai: 1}", "'ema.decai' in train.yaml. Did you mean 'decay'"),
        ("optimizer: {lr: '0,001'}", "'optimizer.lr' in train.yaml.*comma"),
        ("grad_clip: 0,5", "'grad_clip' in train.yaml.*comma"),
        ("max_time: 12:30", "'max_time' in train.yaml.*unit"),
        ("max_time: '12:30'", "'max_time' in train.yaml.*clock time"),
        ("scheduler:\n\xa0\xa0mode: max", r"unknown option '\\xa0\\xa0mode'"),
        ("monitor: no", "'monitor'.*quotes"),
        ("max_time: 100", "unit"),
        ("log_every: 50", "'log_every'.*unit"),
        ("max_epochs: 1.5", "whole number"),
        ("max_epochs: true", "number"),
        ("max_epochs: 0", "1 or more"),
        ("precision: fp8", "fp32, bf16, fp16"),
        ("ema: {decay: 0.9, half_life: 5}", "'ema.half_life'.*decay or half_life"),
        ("latent_dim: 3", "option of GANConfig"),
        ("seed: 1\nmode: min\nseed: 2", "train.yaml, line 3: .*duplicate key seed"),
        ("seed: 1\nSeed: 2", "duplicate option 'seed'"),
        ("ema:\n\tdecay: 0.9", "train.yaml, line 2.*tab"),
        ("- 1", "'option: value' lines"),
        ("seed: ${nowhere}", "'seed' in train.yaml.*nowhere"),
        ("seed: !!python/object/apply:os.mkdir [ran]", "line 1.*tag"),
        ("run_dir: caf\xe9".encode("latin-1"), "Save it as UTF-8"),
        ("extra: &a {b: *a}", "too large"),
        ("extra: " + "[" * 5000, "nested"),
        pytest.param("#" * 300_000, "too large", id="large"),
        (BOMB, "too large"),
        (ECHO, "expand too far"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_wrong_or_ambiguous_is_named(typed, message):
    with pytest.raises(ConfigError, match=message):
        load(typed)
    assert not Path("ran").exists()


def test_missing_file_and_bad_override():
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config("absent.yaml")
    with pytest.raises(ConfigError, match="key=value"):
        load(CLEAN, "seed")


class Kind(enum.Enum):
    SMALL = 1


@dataclasses.dataclass
class Head:
    widths: tuple[int, ...] = ()


@dataclasses.dataclass
class Mine(TrainConfig):
    beta: float = 1.0
    kind: Kind = Kind.SMALL
    data: Path | None = None
    head: Head = dataclasses.field(default_factory=Head)


def test_subclass_adds_typed_options():
    cls = type("Own", (Regression,), {"config_class": Mine})
    trainer = make(cls, beta="1e-2", kind="small", data="d", head={"widths": ["1k", 2]})
    config = trainer.config
    assert (config.beta, config.kind, config.data, config.head) == (
        0.01,
        Kind.SMALL,
        Path("d"),
        Head((1000, 2)),
    )
    assert newest(trainer.fit().run_dir)["config"]["head"] == {"widths": [1000, 2]}
    assert cls(mlp(), config=TrainConfig(seed=3)).config == Mine(seed=3)
    assert load_config({"latent_dim": "8"}, config_class=GANConfig).latent_dim == 8
    with pytest.raises(ConfigError, match=r"'head\.widths\.0'"):
        make(cls, head={"widths": ["wide"]})


def test_dataclass_checks_itself_and_is_not_shared_between_trainers():
    with pytest.raises(ConfigError, match="accumulate"):
        TrainConfig(accumulate=0)
    config = TrainConfig(max_steps=1)
    Regression(mlp(), config=config).config.distributed.requeue = True
    assert not config.distributed.requeue


def test_compile_is_a_switch_or_a_word():
    found = [load_config({}, [f"compile={text}"]).compile for text in ("on", "false", "Step")]
    assert found == [True, False, "step"]
    with pytest.raises(ConfigError, match="true or false, or step"):
        load_config({"compile": "model"})
