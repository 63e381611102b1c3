"""From a pretrained model to a folder whose pipeline has the score that `test` logged."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import child_environment, rows, succeed

SCRIPT = Path(__file__).with_name("tagger.py")


@pytest.mark.timeout(900)
def test_pipeline_gives_the_f1_that_was_tested():
    killed = subprocess.run([sys.executable, SCRIPT, "train", "20"], env=child_environment())
    assert killed.returncode == -signal.SIGKILL
    said = succeed(SCRIPT, "train").stderr
    assert "at step 12" in said and "Wrote the best weights" in said
    tested = rows("run")[-1]["test/f1"]
    assert float(succeed(SCRIPT, "score").stdout) == pytest.approx(tested, rel=1e-12)
    assert 0.4 < tested < 1
