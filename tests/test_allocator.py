import platform
import subprocess
import sys

import pytest

from jaxbart import allocator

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


@pytest.mark.parametrize(("platforms", "expected"), [("cpu", True), ("cuda,cpu", False)])
def test_an_accelerators_host_is_left_alone(monkeypatch, platforms, expected):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    calls = []
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(allocator.ctypes, "CDLL", calls.append)
    assert allocator.computes_on_cpu() == expected
    if not expected:
        allocator.reuse_freed_memory.__wrapped__()
        assert not calls
