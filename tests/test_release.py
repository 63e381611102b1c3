"""The package as users install it runs the tutorial, away from the checkout."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, assert_identical, distance, newest, succeed
from tests.test_docs import blocks

pytestmark = pytest.mark.slow
TUTORIAL = ROOT / "docs/tutorial.md"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
PROGRAMS = {
    "python": [],
    "torchrun": ["-m", "torch.distributed.run", *LOOPBACK],
    "treadle": ["-m", "treadle"],
}


def install(kind):
    """Returns the environment in which that copy is imported."""
    shutil.copytree(ROOT / "src/treadle", "clone/src/treadle")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "clone")
    if kind == "wheel":
        succeed("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./clone")
        (source,) = Path("dist").glob("treadle-*.whl")
    else:
        git = ["git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Release"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        source = f"git+{Path('clone').absolute().as_uri()}"
    succeed("-m", "pip", "install", "--no-deps", "--target", "installed", source)
    shutil.rmtree("clone")
    environment = os.environ | {"PYTHONPATH": str(Path("installed").absolute())}
    found = succeed("-c", "import treadle; print(treadle.__file__)", env=environment).stdout
    assert Path(found.strip()).is_relative_to(Path.cwd())
    assert Path("installed/treadle/py.typed").exists() and Path("installed/bin/treadle").exists()
    return environment


def test_a_git_url_runs_the_tutorials_code():
    environment = install("git")
    Path("train.py").write_text("\n".join(blocks(TUTORIAL, "python")))
    printed = succeed("train.py", env=environment).stdout
    assert float(re.search(r"Validation loss (\S+)", printed)[1]) < 0.35


def test_a_wheel_runs_the_tutorials_commands():
    environment = install("wheel")
    script = "\n".join(blocks(TUTORIAL, "python"))
    Path("train.py").write_text(script.replace('"max_epochs": 40', '"max_epochs": 10'))
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "train.py"], text=True, **options) as job:
        next(line for line in job.stdout if line.startswith("step 500/"))
        job.send_signal(signal.SIGTERM)
        job.communicate()
    succeed("train.py", env=environment)
    for line in "".join(blocks(TUTORIAL, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        succeed(*PROGRAMS[program], *arguments, env=environment)
    unbroken = newest("runs/unbroken")["model"]
    assert_identical(newest("runs/spirals")["model"], unbroken)
    for run in ("accumulated", "two-ranks"):
        assert distance(newest(f"runs/{run}")["model"], unbroken) < 1e-3
    assert Path("curves.png").exists()
