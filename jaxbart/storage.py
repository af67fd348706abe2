"""Write files and folders atomically, and read stored formats that carry a version."""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from jaxbart.errors import JaxbartError, is_integer

VERSION_KEY = "jaxbart_format"
_WRITE_FAULTS = (errno.ENOSPC, errno.EFBIG, errno.EACCES, errno.EROFS)
_URL_SCHEME = re.compile(r"[A-Za-z][\w+.-]+:")


def require_local(path: Path) -> None:
    """Refuse a URL. As a path, `gs://bucket/run` would be a local folder named `gs:`."""
    if path.parts and _URL_SCHEME.fullmatch(path.parts[0]):
        raise JaxbartError(
            f"{path.parts[0]}//{'/'.join(path.parts[1:])} is a URL, and jaxbart writes only to "
            "folders; give a local one, and copy it to the bucket afterwards."
        )


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """A temporary path for a file or folder, which is renamed to `path` once it is complete."""
    require_local(path)
    partial = path.absolute().with_name(f".{path.absolute().name}.partial")
    _remove(partial)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        _remove(partial)


@contextmanager
def only_writer(lock_file: Path, guarded: Path) -> Iterator[None]:
    """Refuse to write `guarded` while another process does. A killed process holds no lock."""
    import filelock  # Late, since it imports asyncio, which would slow `--help`.

    require_local(guarded)
    lock = filelock.FileLock(lock_file, blocking=False)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise JaxbartError(f"Another process is writing {guarded}; stop it first.") from None
    except OSError as error:
        raise cannot_write(guarded, error) from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


@contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    """A nameless file, gone when the process ends. Write to it under `writing_temporary_file`."""
    with writing_temporary_file():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # Closing tries a failed write again.
            file.close()


@contextmanager
def writing_temporary_file() -> Iterator[None]:
    """Name the folder when a write fails, since the user never chose it."""
    try:
        yield
    except OSError as error:
        raise JaxbartError(
            f"Cannot write a temporary file in {tempfile.tempdir or 'any folder'} "
            f"({error.strerror}); free space, raise `ulimit -f`, or set TMPDIR to another folder."
        ) from None


def cannot_write(path: Path, error: Exception) -> JaxbartError:
    # Libraries bury the system's reason in long messages of their own.
    message = str(error).strip()
    reasons = (reason for reason in map(os.strerror, _WRITE_FAULTS) if reason in message)
    cause = getattr(error, "strerror", None) or next(reasons, message.partition("\n")[0])
    return JaxbartError(
        f"Cannot write {path} ({cause:.300}); check the disk's free space and permissions, "
        "then run this again."
    )


def _remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def require_renames(folder: Path) -> None:
    """Refuse a file system that cannot rename a folder, before any work is done for it."""
    try:
        with tempfile.TemporaryDirectory(
            prefix=".", dir=folder, ignore_cleanup_errors=True
        ) as aside:
            Path(aside, "before").mkdir()
            Path(aside, "before", "file").touch()
            try:
                Path(aside, "before").replace(Path(aside, "after"))
            except OSError as error:
                raise JaxbartError(
                    f"{folder} is on a file system that cannot rename a folder ({error.strerror}), "
                    "as a mounted bucket often cannot, and checkpoints need that; choose a folder "
                    "on a disk or on NFS, and copy the run afterwards."
                ) from None
    except OSError as error:
        raise cannot_write(folder, error) from None


def require_unused(path: Path) -> None:
    require_local(path)
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise JaxbartError(f"{path} already exists; choose another name, or delete it.")


def write_json(path: Path, content: dict[str, Any]) -> None:
    with whole_or_absent(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise JaxbartError(
            f"{path.parent} has no {path.name}; give a folder that `save_pretrained` wrote."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise JaxbartError(f"{path} is damaged ({error}); download or save it again.") from None
    if not isinstance(content, dict):
        raise JaxbartError(f"{path} must hold a JSON object; download or save it again.")
    return content


def check_version(content: dict[str, Any], newest: int, place: object) -> None:
    version = content.get(VERSION_KEY, 1)
    if not (is_integer(version) and version <= newest):
        raise JaxbartError(
            f"{place} has format version {version}, and this jaxbart reads up to {newest}; "
            "upgrade jaxbart."
        )


def first_difference(
    stored: Mapping[str, str], given: Mapping[str, str], is_ignored: Callable[[str], bool]
) -> tuple[str, str, str] | None:
    """Between two descriptions: its path and both values. Those of a config come first."""
    for path in sorted(stored.keys() | given.keys(), key=lambda x: (not x.startswith("config"), x)):
        if stored.get(path) != given.get(path) and not is_ignored(path):
            return path, stored.get(path, "absent"), given.get(path, "absent")
    return None
