"""No token or password reaches a file or a message."""

import logging
import sys
from pathlib import Path

import pytest

from tests.support import loader, make
from treadle import ConfigError, load_config
from treadle.secrets import masked, masked_arguments

SECRET = "hunter2hunter2"
HIDING_PLACES = {
    "key": {"wandb_api_key": SECRET},
    "nested key": {"db": {"password": SECRET}},
    "url": {"data": f"https://me:{SECRET}@example.org/data"},
    "signature": {"data": [f"https://example.org/data?X-Amz-Signature={SECRET}&part=1"]},
    "service's key": {"wandb_key": SECRET},
    "camel case": {"hfToken": SECRET, "apiKeyOpenai": SECRET},
    "generated key": {"acme_key": f"ak-{SECRET}0000", "tokens": {"hub": f"{SECRET}0000"}},
    "connection": {"dsn": f"host=db password={SECRET}", "pairs": [["Authorization", SECRET]]},
    "section": {"credentials": {"first": SECRET}},
    "header": {"headers": {"Authorization": f"Basic {SECRET}"}},
    "header as text": {"curl": ["-H", f"Authorization: Bearer {SECRET}"]},
    "url's user": {"repo": f"git+https://{SECRET}@example.org/x.git"},
    "variable": {"login": "${oc.env:HUB_TOKEN}"},
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_run_uses_a_secret_and_records_it_nowhere(place, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    if place == "variable":
        monkeypatch.setenv("HUB_TOKEN", SECRET)
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", SECRET, f"extra.secret={SECRET}"])
    options = {"run_dir": "run", "valid": loader(), "loggers": ["jsonl", "tensorboard"]}
    make(max_steps=2, **options).fit()
    (trainer := make(extra=HIDING_PLACES[place], max_steps=4, **options)).fit()
    assert SECRET in str(trainer.config.extra) and "extra" in caplog.text
    written = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert SECRET.encode() not in b"".join([*written, caplog.text.encode()])


def test_renewed_token_is_no_change_to_a_finished_run():
    results = [make(run_dir="run", extra={"token": token}).fit() for token in ("old", "new")]
    assert results[0].metrics == results[1].metrics


def test_error_does_not_repeat_a_secret():
    with pytest.raises(ConfigError) as caught:
        make(max_steps=f"https://me:{SECRET}@example.org")
    assert "example.org" in str(caught.value) and SECRET not in str(caught.value)


def test_what_only_sounds_like_a_secret_is_kept():
    plain = {"pad_token": "<pad>", "max_tokens": "4k", "key": "image", "url": "http://a:80/b@c"}
    plain |= {"output_key": "layer_12.out", "initializer_token": "cat", "token_file": "a.txt"}
    plain |= {"store": "abfs://container@account/x", "repo": "ssh://git@example.org/x"}
    plain |= {"target_key": "z500", "sort_key": "-loss", "s3_key": "data/train-2024.parquet"}
    assert masked(plain) == plain
    assert masked_arguments(["--eos-token", "</s>"]) == ["--eos-token", "</s>"]


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_recorded_config_asks_for_its_secrets(place, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    make(run_dir="run", extra=HIDING_PLACES[place]).fit()
    with pytest.raises(ConfigError, match=r"'extra\..* in place of a secret"):
        load_config("run/config.yaml")


def test_override_supplies_a_secret_and_other_asterisks_are_text():
    make(run_dir="run", extra={"token": SECRET, "title": "***bold***"}).fit()
    extra = load_config("run/config.yaml", [f"extra.token={SECRET}"]).extra
    assert extra == {"token": SECRET, "title": "***bold***"}
