"""The private, bounded folder that keeps what was made for this machine.

Whatever goes wrong with an entry, it counts as missing, and so is just made again.
"""

import functools
import glob
import hashlib
import logging
import os
import platform
import zlib
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Literal, get_args

from jaxbart.errors import require
from jaxbart.host import cpu_facts, cpu_features

Kind = Literal["programs", "weights"]
_DEFAULT_MEGABYTES = "4000"
_CHECKSUM_BYTES = 4


def cache_home() -> Path:
    if chosen := os.environ.get("JAXBART_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxbart")


def compiled_code_folder() -> Path:
    """A folder for this jaxlib and processor: code compiled for others would crash.

    Whoever can write to it can run code as the user, so this raises OSError unless it is private.
    """
    from jaxlib import version  # Late, to keep `--help` fast.

    processor = [platform.machine(), cpu_facts().get("model name"), sorted(cpu_features())]
    digest = hashlib.sha256(repr(processor).encode()).hexdigest()[:16]
    return _private(cache_home() / f"jaxlib-{version.__version__}-{digest}")


def folder_for(kind: Kind) -> Path | None:
    """Where entries of this kind are kept, or None if they are not to be or cannot be."""
    try:
        return _private(compiled_code_folder() / kind) if _most_bytes() else None
    except (OSError, RuntimeError) as error:  # The second, for a user who has no home.
        _warn_once(str(error))
        return None


def fetch(entry: Path, into: Any = None) -> Any:
    """What `keep` wrote, if it is whole, or None. It is read `into` a buffer if one is given."""
    try:
        with entry.open("rb") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read() if into is None else into[: file.readinto(into)]
    except OSError:
        return None
    with suppress(OSError):
        os.utime(entry)  # So that it is among the last to be removed.
    return content if checksum == _checksum(entry, content) else None


def keep(entry: Path, content: Any) -> None:
    """Write a buffer of bytes, unless it would push out most other entries."""
    if len(content) > _most_bytes() / 2:
        return
    # Each writer has a file of its own, which others see only once it is complete.
    with suppress(OSError), NamedTemporaryFile(dir=entry.parent, delete_on_close=False) as file:
        file.writelines([_checksum(entry, content), content])
        file.close()
        Path(file.name).replace(entry)
    trim()


def trim() -> None:
    """Remove the entries that were used longest ago, until the rest are within the bound."""
    home, files = glob.escape(str(cache_home())), []
    for path in (x for kind in get_args(Kind) for x in glob.iglob(f"{home}/jaxlib-*/{kind}/*")):
        with suppress(OSError):  # Another process may be trimming too.
            status = os.stat(path)
            files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    room = _most_bytes()
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with suppress(OSError):
                os.unlink(path)


def _checksum(entry: Path, content: Any) -> bytes:
    return zlib.crc32(content, zlib.crc32(entry.name.encode())).to_bytes(_CHECKSUM_BYTES)


def _private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _most_bytes() -> int:
    given = os.environ.get("JAXBART_CACHE_MB") or _DEFAULT_MEGABYTES
    require(given.isdecimal(), "JAXBART_CACHE_MB", given, "a whole number, or 0 for no cache")
    return int(given) * 10**6


@functools.cache
def _warn_once(cause: str) -> None:
    logging.getLogger("jaxbart").warning(
        f"Compiled programs will not be kept ({cause}); set JAXBART_CACHE to a private folder, or "
        "JAXBART_CACHE_MB to 0."
    )
