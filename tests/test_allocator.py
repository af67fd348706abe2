import platform
import subprocess
import sys

import pytest

# The last block is too large for the holes that the others left, which small ones keep apart.
ABANDON_BLOCKS = """
import time
from jaxbart.allocator import resident_bytes, reuse_freed_memory

reuse_freed_memory()
before, size, blocks, between = resident_bytes(), 50 * 2**20, [], []
for _ in range(4):
    blocks.append(b"x" * size)
    between.append(b"x" * 2**20)
blocks.clear()
in_use = b"x" * (2 * size)
for _ in range(300):
    if resident_bytes() - before < 3 * size:
        break
    time.sleep(0.1)
else:
    raise SystemExit("The abandoned blocks are still resident.")
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_blocks_that_cannot_be_reused_do_not_pile_up():
    subprocess.run([sys.executable, "-c", ABANDON_BLOCKS], check=True)
