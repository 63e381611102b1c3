import platform

import pytest

from tests.support import succeed

PROGRAM = """
import resource, sys
from tests.support import make
from treadle.system import devices

if sys.argv[1] == "control":
    devices.keep_freed_host_memory = lambda: None
make(max_steps=1).fit()
blocks = [None] * 24
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for index in range(len(blocks)):
        blocks[index] = b"x" * 2**21
    for index in range(len(blocks)):
        blocks[index] = None
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's allocator")
@pytest.mark.slow
def test_freed_memory_is_not_faulted_in_again():
    ours, control = (int(succeed("-c", PROGRAM, kind).stdout) for kind in ("ours", "control"))
    assert ours < control / 10
