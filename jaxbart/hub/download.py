"""Fetch from the Hub the files of a checkpoint that jaxbart reads, and no others."""

import fnmatch
import glob
import logging
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from jaxbart.errors import JaxbartError
from jaxbart.hub.adapters import ADAPTER_CONFIG
from jaxbart.hub.sentence_transformers import MODULES_FILE, SENTENCE_FILES
from jaxbart.hub.weight_files import ADAPTER_FILES, INDEX_SUFFIX, MODEL_FILES
from jaxbart.tokenize.tokenizer_files import TOKENIZER_FILES

_ARCHITECTURE_FILES = ("config.json", ADAPTER_CONFIG, MODULES_FILE)
_SMALL_FILES = {*_ARCHITECTURE_FILES, "generation_config.json", *SENTENCE_FILES, *TOKENIZER_FILES}
# A tokenizer.json holds the same, so other libraries do not always cache these.
_VOCABULARIES = (".txt", ".model", "vocab.json")

_log = logging.getLogger("jaxbart")


class _LateProgress(tqdm):
    """Appears only if the download takes a while."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"delay": 2})


def download(name: str, revision: str | None, inside: PurePosixPath, *, weights: bool) -> Path:
    """The cached folder `inside` the repository `name`, once it has all that will be read."""
    label = repr(name) if revision is None else f"{name!r} at revision {revision!r}"
    try:
        # This also caches the repository's list of files.
        snapshot = _fetch(name, revision, [str(inside / file) for file in _ARCHITECTURE_FILES])
    except hub_errors.IncompleteSnapshotError as error:
        snapshot = Path(error.snapshot_path)
    except Exception as error:  # Its HTTP client's own errors come through as well.
        raise JaxbartError(_explain(error, label)) from None
    try:
        listed = huggingface_hub.get_cached_repo_tree(name, revision=snapshot.name)
    except hub_errors.CachedRepoTreeNotFoundError:
        return snapshot / inside  # Offline, in a cache that an older client filled.

    sizes = {file.path: file.size for file in listed}
    if not any(str(inside / file) in sizes for file in _ARCHITECTURE_FILES):
        raise JaxbartError(_no_checkpoint(label, inside, sizes))
    needed = _needed(sizes, inside, snapshot, weights)
    if missing := sorted(file for file in needed if not (snapshot / file).exists()):
        try:
            if not huggingface_hub.constants.HF_HUB_OFFLINE:
                megabytes = max(sum(sizes[file] for file in missing) / 1e6, 0.1)
                _log.info(f"Downloading {name} ({megabytes:,.1f} MB) into the Hub's cache.")
            _fetch(name, snapshot.name, missing)
        except Exception as error:
            _require_complete(label, snapshot, inside, missing, error)
    return snapshot / inside


def _fetch(name: str, revision: str | None, files: Iterable[str]) -> Path:
    patterns = list(map(glob.escape, files))
    return Path(
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, tqdm_class=_LateProgress
        )
    )


def _needed(
    listed: Collection[str], inside: PurePosixPath, snapshot: Path, weights: bool
) -> list[str]:
    paths = list(map(PurePosixPath, listed))
    names = {path.name for path in paths if path.parent == inside}
    chosen = names.intersection(_SMALL_FILES if weights else _ARCHITECTURE_FILES)
    if weights:
        chosen.update(_one_format(MODEL_FILES, names, snapshot / inside))
    if ADAPTER_CONFIG in names:  # Its tensors tell of a new head.
        chosen.update(_one_format(ADAPTER_FILES, names, snapshot / inside))
    needed = [str(inside / name) for name in chosen]
    if MODULES_FILE in names:  # Each module has a folder, such as 1_Pooling.
        for folder in {path.parent for path in paths}:
            if folder.parent == inside and fnmatch.fnmatch(folder.name, "[0-9]*_*"):
                needed += _needed(listed, folder, snapshot, weights)
    return needed


def _one_format(choices: Iterable[str], names: Collection[str], folder: Path) -> list[str]:
    """The files of the first format that is cached already, or else of the first on offer."""
    formats = []
    for choice in filter(names.__contains__, choices):
        whole = PurePosixPath(choice.removesuffix(INDEX_SUFFIX))
        shards = fnmatch.filter(names, f"{whole.stem}-*{whole.suffix}")
        formats.append([choice, *shards] if choice.endswith(INDEX_SUFFIX) else [choice])
    cached = [files for files in formats if all((folder / file).exists() for file in files)]
    return next(iter(cached + formats), [])


def _require_complete(
    label: str, snapshot: Path, inside: PurePosixPath, files: list[str], error: Exception
) -> None:
    missing = [file for file in files if not (snapshot / file).exists()]
    if (snapshot / inside / "tokenizer.json").exists():
        missing = [file for file in missing if not file.endswith(_VOCABULARIES)]
    if not missing:
        return
    if isinstance(error, hub_errors.GatedRepoError):
        raise JaxbartError(_explain(error, label)) from None
    is_offline = huggingface_hub.constants.HF_HUB_OFFLINE
    remedy = "unset HF_HUB_OFFLINE to finish it." if is_offline else _retry(error)
    raise JaxbartError(
        f"The download of {label} is incomplete, and lacks {', '.join(missing)}; {remedy}"
    ) from None


def _no_checkpoint(label: str, inside: PurePosixPath, listed: Collection[str]) -> str:
    folders = sorted(x.rpartition("/")[0] for x in listed if x.endswith("/config.json"))
    if folders:
        remedy = f"set subfolder to one of {', '.join(folders):.200}"
    else:
        remedy = "leave out subfolder" if inside.parts else "name a model for `transformers`"
    return f"The repository {label} has no {inside / 'config.json'}; {remedy}."


def _explain(error: Exception, label: str) -> str:
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return (
            f"The model {label} is neither a folder nor in the Hub's cache, and offline mode is "
            "on; check the name, or unset HF_HUB_OFFLINE to download it."
        )
    if isinstance(error, hub_errors.GatedRepoError):
        return (
            f"The model {label} is gated; ask for access on its page on the Hugging Face Hub, "
            "then run `hf auth login` as that user."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"The Hub has no {label}; name one of that model's branches, tags or commits."
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    refused = getattr(response, "status_code", None) in (401, 403, 404)
    if refused or isinstance(error, hub_errors.HFValidationError):
        return (
            f"The model {label} is neither a folder nor on the Hugging Face Hub; check the name "
            "(such as facebook/bart-large-cnn), and run `hf auth login` if it is private."
        )
    return f"Could not download {label}; {_retry(error)}"


def _retry(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:200]
    return f"check the connection and the free disk space, then run this again ({cause})."
