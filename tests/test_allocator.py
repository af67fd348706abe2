import platform
import subprocess
import sys

import jax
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


def test_a_slow_compile_is_followed_by_a_release_and_a_quick_one_is_not(monkeypatch):
    releases = []
    monkeypatch.setattr(allocator, "release_freed_memory", lambda: releases.append(True))
    allocator.release_after_compiling()
    for seconds, expected in ((1e9, 0), (0, 1)):
        monkeypatch.setattr(allocator, "_SLOW_COMPILE_SECONDS", seconds)
        jax.jit(lambda x: x + 1).lower(1.0).compile()
        assert len(releases) == expected
