"""This machine's processor, and the private folder for code compiled for it."""

import functools
import hashlib
import os
import platform
from importlib.metadata import version
from pathlib import Path


@functools.cache
def cpu_facts() -> dict[str, str]:
    """What Linux says of the processor; empty on other systems."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def cpu_features() -> set[str]:
    facts = cpu_facts()
    return set((facts.get("flags") or facts.get("Features", "")).split())


def cache_home() -> Path:
    if chosen := os.environ.get("JAXBART_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxbart")


def compiled_code_folder() -> Path:
    """A folder for this jaxlib and processor: code compiled for others would crash.

    Whoever can write to it can run code as the user, so this raises OSError unless it is private.
    """
    processor = [platform.machine(), cpu_facts().get("model name"), sorted(cpu_features())]
    digest = hashlib.sha256(repr(processor).encode()).hexdigest()[:16]
    folder = cache_home() / f"jaxlib-{version('jaxlib')}-{digest}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")
    return folder
