"""Turn a Hub name or a path into a folder of checkpoint files."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from jaxbart.errors import JaxbartError, require
from jaxbart.hub.revisions import may_be_on_the_hub


class Located(NamedTuple):
    """A checkpoint's folder, and the files in it that the Hub could not be asked about."""

    folder: Path
    unchecked: frozenset[Path] = frozenset()


def locate(
    model: str | os.PathLike[str],
    revision: str | None,
    *,
    subfolder: str | None = None,
    weights: bool = True,
) -> Path:
    """The folder that `find_files` gives."""
    return find_files(model, revision, subfolder, weights).folder


def find_files(
    model: str | os.PathLike[str], revision: str | None, subfolder: str | None, weights: bool
) -> Located:
    """The folder itself, or the Hub's cached copy, downloaded if need be.

    Args:
        model: a folder, or a repository on the Hub.
        revision: a branch, tag or commit of the repository.
        subfolder: where the checkpoint is within either.
        weights: false if only the architecture will be read.
    """
    require(isinstance(subfolder, str | os.PathLike | None), "subfolder", subfolder, "a path")
    inside = PurePosixPath(subfolder or "")
    is_inside = not inside.is_absolute() and ".." not in inside.parts
    require(is_inside, "subfolder", subfolder, "a path within the model's folder")
    path, name = Path(model).expanduser(), os.fspath(model)
    if name and path.is_dir():
        if revision is not None:
            raise JaxbartError(f"{name} is a folder, which has no revisions; leave out revision.")
        if not (path / inside).is_dir():
            raise JaxbartError(f"{name} has no subfolder {inside}; check its name.")
        return Located(path / inside)
    if path.is_file():
        raise JaxbartError(f"{name} is a file; give the folder that holds config.json.")
    if not may_be_on_the_hub(model):
        raise JaxbartError(f"There is no model folder {name}; check the path.")
    from jaxbart.hub.download import download  # Late, since the Hub's client is slow to import.

    return Located(*download(name, revision, inside, weights=weights))
