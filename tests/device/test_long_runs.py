"""Real models on a real GPU, for 510 steps with short batches, validations, saves and a resume."""

import pytest
import torch

from tests.device.target import cuda_only
from tests.support import QUIET, assert_identical, distance, newest, stop_at

pytestmark = cuda_only
real_models = pytest.importorskip("tests.real_models")


@pytest.mark.parametrize("name", ["resnet", "lora", "gan", "pinn"])
def test_recorded_and_resumed_runs_have_the_bits_of_an_eager_one(name, caplog):
    def run(run_dir, callbacks=(), **options):
        torch.manual_seed(0)
        config = QUIET | {"device": "cuda", "run_dir": run_dir, "max_epochs": 10, "seed": 0}
        config |= {"precision": "bf16", "deterministic": True} | options
        getattr(real_models, name)(config, callbacks).fit()
        return newest(run_dir)["model"]

    eager = run("eager")
    assert_identical(run("recorded", cuda_graph=True), eager)
    stopped = run("resumed", [stop_at(420)], cuda_graph=True)
    assert_identical(run("resumed", cuda_graph=True), eager)
    assert distance(stopped, eager) > 0
    assert not [message for message in caplog.messages if message.startswith("cuda_graph")]
