"""This machine's processor and memory."""

import functools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxbart.errors import JaxbartError

_CGROUP = Path("/sys/fs/cgroup")
# In cgroups of version 2 and 1: the processor time that may be used in each period, and the period.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
_MEMORY_FILES = ("memory.max", "memory/memory.limit_in_bytes")


@functools.cache
def cpu_facts() -> dict[str, str]:
    """What Linux says of the processor; empty on other systems."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def cpu_features() -> set[str]:
    facts = cpu_facts()
    return set((facts.get("flags") or facts.get("Features", "")).split())


def visible_cores() -> int:
    """Those of the process's affinity mask. XLA starts a thread for each."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def usable_cores() -> int:
    """The visible ones, or fewer if the process's container has a smaller quota."""
    cores = visible_cores()
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # The second, for the word "max".
            quota, period = map(int, " ".join((_CGROUP / x).read_text() for x in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def usable_memory() -> int:
    """The machine's bytes, or fewer if the process's container has a lower limit."""
    memory = physical_memory()
    for file in _MEMORY_FILES:
        with suppress(OSError, ValueError):
            memory = min(memory, int((_CGROUP / file).read_text()))
    return memory


def require_memory(needed: int, device: Any, subject: str, remedy: str) -> None:
    """Refuse what plainly cannot fit on a JAX device, or with None in the host's memory."""
    available = ((device and device.memory_stats()) or {}).get("bytes_limit")
    if available is None and hasattr(os, "sysconf"):
        available = physical_memory()
    if available and needed > available:
        raise JaxbartError(
            f"{subject} needs over {needed / 1e9:,.0f} GB, and the device has "
            f"{available / 1e9:,.0f} GB; {remedy}."
        )


@functools.cache
def _first_process() -> int:
    return os.getpid()


def require_unforked() -> None:
    """JAX's threads do not survive a fork, so a child of a process that ran a model would hang."""
    if _first_process() != os.getpid():
        raise JaxbartError(
            "This process was forked from one that had loaded a model, and JAX would hang in it; "
            'start it with multiprocessing.get_context("spawn"), or share the model among threads.'
        )
