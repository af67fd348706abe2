"""Turn a Hub name or a path into a folder of checkpoint files."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from jaxbart.errors import JaxbartError
from jaxbart.hub.tensors import FLAX_FILE, has_safetensors
from jaxbart.tokenize.tokenizer_files import TOKENIZER_FILES

_FILES = [
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
]


class _LateProgress(tqdm):
    """Appears only if there turns out to be something to download."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"delay": 2})


def locate(
    model: str | os.PathLike[str],
    revision: str | None,
    *,
    subfolder: str | None = None,
    weights: bool = True,
) -> Path:
    """The folder itself, or the Hub's cached copy, downloaded if need be."""
    path, name = Path(model).expanduser(), os.fspath(model)
    inside = Path(subfolder or "")
    if name and path.is_dir():
        if revision is not None:
            raise JaxbartError(f"{name} is a folder, which has no revisions; leave out revision.")
        return path / inside
    if path.is_file():
        raise JaxbartError(f"{name} is a file; give the folder that holds config.json.")
    if not isinstance(model, str) or name.startswith((".", "/", "~")):
        raise JaxbartError(f"There is no model folder {name}; check the path.")
    try:
        if not weights:
            return _download(name, revision, inside, ["config.json"])
        folder = _download(name, revision, inside, _FILES)
        return folder if has_safetensors(folder) else _download(name, revision, inside, [FLAX_FILE])
    except hub_errors.IncompleteSnapshotError as error:
        # Other libraries cache fewer files. Loading says so if one that matters is missing.
        return Path(error.snapshot_path) / inside
    except Exception as error:  # Its HTTP client's own errors come through as well.
        raise JaxbartError(_explain(error, name, revision)) from None


def _download(name: str, revision: str | None, inside: Path, files: list[str]) -> Path:
    files = [(inside / file).as_posix() for file in files]
    return (
        Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=files, tqdm_class=_LateProgress
            )
        )
        / inside
    )


def _explain(error: Exception, name: str, revision: str | None) -> str:
    label = repr(name) if revision is None else f"{name!r} at revision {revision!r}"
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return (
            f"The model {label} is neither a folder nor in the Hub's cache, and offline mode is "
            "on; check the name, or unset HF_HUB_OFFLINE to download it."
        )
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    refused = getattr(response, "status_code", None) in (401, 403, 404)
    if refused or isinstance(error, hub_errors.HFValidationError):
        return (
            f"The model {label} is neither a folder nor on the Hugging Face Hub; check the name "
            "(such as facebook/bart-large-cnn), and run `hf auth login` if it is private."
        )
    cause = str(error).strip().partition("\n")[0][:200]
    return (
        f"Could not download {label} ({cause}); check the connection and the free disk space, "
        "then run this again."
    )
