import os
import platform
from unittest import mock

import pytest
import torch

from tests.support import Regression, make, succeed
from treadle import ConfigError, load_config
from treadle.checkpoint import storage
from treadle.distributed import slurm, world
from treadle.distributed.collectives import checksum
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


@pytest.mark.parametrize(("other", "backend"), [("GPU-0", "gloo"), ("GPU-1", "cpu:gloo,cuda:nccl")])
def test_ranks_that_share_a_gpu_use_gloo(other, backend, monkeypatch):
    store = torch.distributed.HashStore()
    store.set("job/device/1", f"{platform.node()}/{other}")
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT", "USE_LIBUV"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setattr(devices, "identity", lambda device: "GPU-0")
    monkeypatch.setattr(world, "_fresh_prefix", lambda *_: "job")
    monkeypatch.setattr(world.dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(world.dist, "rendezvous", lambda *_, **__: iter([(store, 0, 2)]))
    monkeypatch.setattr(world.dist, "init_process_group", start := mock.Mock())
    world._start_group(torch.device("cuda", 0), None)
    assert start.call_args.args == (backend,)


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


def test_cuda_graph_is_ignored_on_the_cpu_with_a_line(caplog):
    assert make(cuda_graph=True).fit().steps == 10
    assert caplog.messages.count("cuda_graph is ignored, since the device is cpu.") == 1


def test_operation_without_a_deterministic_kernel_names_its_remedies():
    class Putting(Regression):
        def train_step(self, batch):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            return super().train_step(batch)

    with pytest.raises(RuntimeError, match="deterministic: warn"):
        make(Putting, deterministic=True).fit()
    with pytest.warns(UserWarning, match="deterministic"):
        assert make(Putting, deterministic="warn").fit().steps == 10
