"""What Slurm tells a task, and asking it to run a job again."""

import logging
import os
import re
import subprocess

log = logging.getLogger(__name__)


def environment() -> dict[str, str]:
    """torchrun's variables for a task that `srun` started; otherwise nothing."""
    env = os.environ
    # A batch script has SLURM_NTASKS too, but is one process: only a step has this variable.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or _typed_into_shell():
        return {}
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 31 + int(env.get("SLURM_STEP_ID", 0))) % 15000
    nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": env.get("MASTER_ADDR") or first_host(nodes),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def _typed_into_shell() -> bool:
    """After `srun -n 8 --pty bash`, a command runs once, as a job of that shell's own."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, OSError):
        return True


def first_host(nodes: str) -> str:
    """`gpu[03-05,09],cpu1` gives `gpu03`."""
    return re.sub(r"\[([^-,\]]+)[^\]]*\]", r"\1", nodes).split(",")[0]


def requeue() -> None:
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # One task's own id is also that of the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        detail = (getattr(error, "stderr", None) or b"").decode(errors="replace")
        log.warning("Could not requeue job %s. Submit it again. %s %s", job, error, detail)
    else:
        log.info("Requeued job %s.", job)
