import os
from unittest import mock

import pytest
import torch

from tests.support import make, succeed
from treadle import ConfigError, load_config
from treadle.checkpoint import storage
from treadle.distributed import slurm, world
from treadle.distributed.collectives import checksum
from treadle.loop import cautions
from treadle.system import backends, devices


def test_any_device_that_torch_knows_is_taken_and_one_that_is_absent_is_named():
    assert load_config({"device": "XPU:1"}).device == "xpu:1"
    with pytest.raises(ConfigError, match="plug-in"):
        load_config({"device": "abacus"})
    with pytest.raises(ConfigError, match="sees 0 MTIA device"):
        make(device="mtia")


@pytest.mark.parametrize(
    ("version", "suffices"), [("2.13.0a0+git1f", True), ("2.9.1", False), ("3.0.0", True)]
)
def test_pre_release_counts_as_its_release(version, suffices, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert backends.torch_is_at_least(2, 13) == suffices


@pytest.mark.parametrize("library", ["CUBLAS_STATUS", "CUDNN_STATUS", "CUFFT"])
def test_failed_allocation_of_a_cuda_library_is_out_of_memory(library):
    assert devices.is_out_of_memory(RuntimeError(f"error: {library}_ALLOC_FAILED"))
    assert not devices.is_out_of_memory(RuntimeError(f"error: {library}_INTERNAL_ERROR"))


@pytest.mark.skipif(not backends.torch_is_at_least(2, 9), reason="needs fp32_precision")
def test_matmul_precision_works_after_the_user_has_set_fp32_precision():
    succeed(
        "-c",
        "import torch; from tests.support import make; matmul = torch.backends.cuda.matmul;"
        "matmul.fp32_precision = 'tf32'; make(matmul_precision='highest').fit();"
        "assert matmul.fp32_precision == 'tf32'",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checksum_needs_little_memory_and_sees_one_changed_element(dtype):
    tensor = torch.ones(2**24, dtype=dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        before = checksum(tensor)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= tensor.nbytes / 4
    tensor[-1] = 2
    assert checksum(tensor) != before


def test_ranks_on_one_device_are_told(caplog):
    ranks = mock.Mock(is_main=True, gather=lambda own: [own, ("other host", own[1]), own])
    with mock.patch.object(devices, "identity", return_value="GPU-1"):
        cautions.warn_of_shared_device(torch.device("cuda"), ranks)
    assert "Ranks 0, 2 share a device" in caplog.text


def test_distributed_back_end_goes_by_the_device():
    with mock.patch("torch.distributed.is_nccl_available", return_value=True):
        assert world.backend_for(torch.device("cuda")) == "cpu:gloo,cuda:nccl"
    with mock.patch("torch.distributed.is_nccl_available", return_value=False):
        assert world.backend_for(torch.device("cuda")) == "gloo"
    with pytest.raises(ConfigError, match="cannot train on mps"):
        world.backend_for(torch.device("mps"))


def test_file_that_a_reader_holds_on_windows_is_tried_again(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    storage.patiently(action := mock.Mock(side_effect=[PermissionError, None]))
    assert action.call_count == 2


def test_task_of_a_slurm_array_requeues_only_itself(monkeypatch):
    for name, value in {"JOB_ID": 40, "ARRAY_JOB_ID": 40, "ARRAY_TASK_ID": 3}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with mock.patch("subprocess.run") as run:
        slurm.requeue()
    assert run.call_args.args[0] == ["scontrol", "requeue", "40_3"]


def test_command_typed_into_an_interactive_slurm_shell_is_one_rank(monkeypatch):
    own = {"STEP_NUM_TASKS": 8, "PROCID": 0, "JOB_ID": 1, "JOB_NODELIST": "a", "PTY_PORT": 1}
    for name, value in (own | {"TASK_PID": os.getpid()}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert slurm.environment()["WORLD_SIZE"] == "8"
    script = "from treadle.distributed import slurm; print(slurm.environment())"
    assert succeed("-c", script, start_new_session=True).stdout.strip() == "{}"
