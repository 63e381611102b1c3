"""The random combinations of tests/test_combinations.py, on the device."""

import tempfile

import pytest

from tests.combinations import draw
from tests.device.target import DEVICE, DTYPE, NAME, start_ranks
from tests.distributed.ranks import run_cases
from tests.test_combinations import COMPILES, DRAWS, IN_ONE_LAUNCH, check, outcomes_or_refusal

pytestmark = pytest.mark.skipif(DTYPE.itemsize < 8, reason="needs float64")


def on_device(seed, ranks):
    job = draw(seed, ranks, COMPILES and NAME != "sim")  # Inductor writes no code for it.
    job.options |= {"device": DEVICE, "deterministic": True, "cuda_graph": seed % 2 == 1}
    if NAME == "sim" and ranks > 1:  # Torch's DDP and FSDP cannot reach its memory.
        job.layout |= {"strategy": "allreduce", "distributed": {}}
    return job


@pytest.mark.parametrize("seed", range(DRAWS // 2))
def test_random_options_keep_the_promises(seed):
    job = on_device(seed, 1)
    check(job, 1, outcomes_or_refusal(job))


@pytest.mark.skipif(NAME not in ("sim", "cuda"), reason="needs a device that gloo can reach")
@pytest.mark.parametrize("group", range(DRAWS // 2 // IN_ONE_LAUNCH))
def test_random_options_on_two_ranks(group, subtests, tmp_path, monkeypatch):
    """Over gloo, which unlike NCCL lets two ranks share one GPU."""
    seeds = range(group * IN_ONE_LAUNCH, (group + 1) * IN_ONE_LAUNCH)
    cases = {seed: (outcomes_or_refusal, on_device(seed, 2)) for seed in seeds}
    found = run_cases(2, {"start": (start_ranks,)} | cases, tmp_path)
    for seed in seeds:
        with subtests.test(seed=seed):
            monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
            check(on_device(seed, 2), 2, found[seed][0])
