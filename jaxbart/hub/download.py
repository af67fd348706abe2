"""Download from the Hub the files of a checkpoint that jaxbart reads, and no others.

Every file is asked for by name, since some mirrors of the Hub cannot list a repository.
"""

import json
import logging
import secrets
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from jaxbart.errors import JaxbartError
from jaxbart.hub.adapters import ADAPTER_CONFIG
from jaxbart.hub.revisions import commit_of
from jaxbart.hub.sentence_transformers import MODULES_FILE, SENTENCE_FILES, module_folders
from jaxbart.hub.weight_files import ADAPTER_FILES, INDEX_SUFFIX, MODEL_FILES, shard_names
from jaxbart.storage import VERSION_KEY, read_json_object, write_json
from jaxbart.tokenize.tokenizer_files import TOKENIZER_FILES

_ARCHITECTURE_FILES = ("config.json", ADAPTER_CONFIG, MODULES_FILE)
_SMALL_FILES = (
    *_ARCHITECTURE_FILES,
    "generation_config.json",
    *SENTENCE_FILES,
    *TOKENIZER_FILES,
)
# A tokenizer.json holds the same, so a checkpoint opens without these.
_VOCABULARIES = (".txt", ".model", "vocab.json")
# Without one of these, a model still loads, and gives other results.
_DECIDING_FILES = (MODULES_FILE, "generation_config.json", "tokenizer_config.json")
_PARALLEL_REQUESTS = 16
_RECORD_VERSION = 2  # Version 1 recorded a refusal as a file that does not exist.

_log = logging.getLogger("jaxbart")


class _LateProgress(tqdm):
    """Appears only if the download takes a while."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"delay": 2})


class _Snapshot:
    """One commit of a repository: its folder in the Hub's cache, and which files it has.

    A commit never changes, so the Hub's answers are kept beside the cache. With them a cached model
    opens after one request, and offline a file that was not downloaded is told from one that does
    not exist. The Hub's client keeps such answers only if they carry headers that mirrors drop.

    Attributes:
        outage: why the Hub cannot be asked, if it cannot. Then only the cache is used.
        sizes: the bytes of each file that was asked for, or None if the commit lacks it.
        refused: the files for which a mirror gave 403, as a bucket does for those that it lacks.
            That proves nothing, so they are asked for again at each load.
        unchecked: the files that have no answer at all, because of the outage.
    """

    def __init__(self, name: str, folder: Path, outage: Exception | None) -> None:
        self.name, self.folder, self.outage = name, folder, outage
        self._record = folder.parents[1] / ".jaxbart" / f"{folder.name}.json"
        self._recorded: dict[str, Any] = {"sizes": {}, "refused": []}
        with suppress(JaxbartError):
            self._recorded |= read_json_object(self._record)
        self.sizes: dict[str, int | None] = dict(self._recorded["sizes"])
        if self._recorded.get(VERSION_KEY) == 1 and not outage:
            self.sizes = {file: size for file, size in self.sizes.items() if size is not None}
        self.refused: set[str] = set(self._recorded["refused"] if outage else ())
        self.unchecked: set[str] = set()

    def has_cached(self, file: str) -> bool:
        return (self.folder / file).exists()

    def existing(self, files: Iterable[str]) -> list[str]:
        """Those of `files` that the commit is known to have."""
        files = list(dict.fromkeys(files))
        unknown = [file for file in files if file not in self.sizes and file not in self.refused]
        if self.outage:
            self.unchecked.update(x for x in unknown if not self._is_known_to_the_cache(x))
        elif unknown:
            self._ask(unknown)
            if doubtful := [x for x in unknown if x in self.refused and not self.has_cached(x)]:
                self._ask_again(doubtful)
        return [file for file in files if self.sizes.get(file) is not None or self.has_cached(file)]

    def fetch(self, file: str) -> bool:
        """Download `file` if the Hub can be reached, and say whether it is in the cache now."""
        if not (self.outage or self.has_cached(file)):
            _download_file(self.name, file, self.folder.name)
        return self.has_cached(file)

    def keep_answers(self) -> None:
        record = {
            VERSION_KEY: _RECORD_VERSION,
            "sizes": self.sizes,
            "refused": sorted(self.refused),
        }
        if record != self._recorded and not self.outage:
            with suppress(JaxbartError):  # A read-only cache just asks again.
                write_json(self._record, record)

    def _is_known_to_the_cache(self, file: str) -> bool:
        """Whether the Hub's client has the file, or has noted that it does not exist."""
        found = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.folder.name)
        return found is not None

    def _ask(self, files: list[str]) -> None:
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            for file, (status, size) in zip(files, pool.map(self._head, files), strict=True):
                if status == 403:
                    self.refused.add(file)
                else:
                    self.refused.discard(file)
                    self.sizes[file] = size

    def _ask_again(self, files: list[str]) -> None:
        self._ask(files)
        if (still := sorted(self.refused.intersection(files))) and not self._is_bucket:
            raise JaxbartError(
                f"The Hub or its mirror refused {still[0]} of {self.name} (403), which may exist; "
                "check your access to it, then run this again."
            )

    @cached_property
    def _is_bucket(self) -> bool:
        """Whether it also refuses a file that cannot exist."""
        return self._head(f"{secrets.token_hex(8)}.json")[0] == 403

    def _head(self, file: str) -> tuple[int | None, int | None]:
        """The status of the answer, and the file's size if it is served."""
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self.folder.name)
        try:
            return 200, huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True).size or 0
        except hub_errors.HfHubHTTPError as error:
            if _means_no_such_file(error):
                return _status(error), None
            raise


def download(
    name: str, revision: str | None, inside: PurePosixPath, *, weights: bool
) -> tuple[Path, frozenset[Path]]:
    """The cached folder `inside` the repository `name`, once it has all that will be read.

    With it come the files that the Hub could not be asked about.
    """
    label = repr(name) if revision is None else f"{name!r} at revision {revision!r}"
    try:
        snapshot = _open_snapshot(name, revision, inside)
        needed = _needed_files(snapshot, inside, _SMALL_FILES if weights else None)
        has_weights = any(PurePosixPath(x).name in MODEL_FILES + ADAPTER_FILES for x in needed)
        if has_weights:  # If not, a mirror may yet gain them.
            snapshot.keep_answers()
        missing = _fetch_all(snapshot, needed)
    except JaxbartError:
        raise
    except Exception as error:  # The errors of the Hub's HTTP client come through as well.
        raise JaxbartError(_explain(error, label, inside)) from None
    if snapshot.has_cached(str(inside / "tokenizer.json")):
        missing = [file for file in missing if not file.endswith(_VOCABULARIES)]
    if weights and not has_weights:
        missing.append("the weights")
    if missing and snapshot.outage:
        raise JaxbartError(
            f"The download of {label} is incomplete, and lacks {', '.join(missing)}; "
            + _remedy(snapshot.outage)
        )
    refused = (x for x in snapshot.refused if not snapshot.has_cached(x))
    if doubtful := sorted(x for x in refused if PurePosixPath(x).name in _DECIDING_FILES):
        warnings.warn(
            f"The mirror refuses {', '.join(doubtful)} of {label}, as it refuses any file that it "
            "lacks, so the model is taken to have none.",
            stacklevel=1,
        )
    unchecked = frozenset(snapshot.folder / file for file in snapshot.unchecked)
    return snapshot.folder / inside, unchecked


def _open_snapshot(name: str, revision: str | None, inside: PurePosixPath) -> _Snapshot:
    """The commit that `revision` names now, or else the one that it named when last cached."""
    files = [str(inside / file) for file in _ARCHITECTURE_FILES]

    def snapshot_of(path: str, outage: Exception | None) -> _Snapshot:
        return _Snapshot(name, Path(path).parents[len(inside.parts)], outage)

    found = (huggingface_hub.try_to_load_from_cache(name, x, revision=revision) for x in files)
    cached = next((path for path in found if isinstance(path, str)), None)
    try:
        file, commit = _first_served(name, revision, files)
    except Exception as error:
        if cached is None:
            raise
        return snapshot_of(cached, error)
    if cached is None or commit not in Path(cached).parts:
        cached = _download_file(name, file, revision)  # This also notes the revision's commit.
    return snapshot_of(cached, None)


def _first_served(name: str, revision: str | None, files: list[str]) -> tuple[str, str | None]:
    """The first of `files` that the Hub has, and the commit that it comes from."""
    try:
        return files[0], commit_of(name, revision, files[0])
    except hub_errors.HfHubHTTPError as error:
        if len(files) == 1 or not _means_no_such_file(error):
            raise
    return _first_served(name, revision, files[1:])


def _needed_files(
    snapshot: _Snapshot, folder: PurePosixPath, small_files: tuple[str, ...] | None
) -> list[str]:
    """The files that will be read in `folder`. With no `small_files`, just the architecture's."""

    def existing(names: Iterable[str]) -> list[str]:
        return snapshot.existing(str(folder / name) for name in names)

    needed = existing(small_files or _ARCHITECTURE_FILES)
    if small_files:
        needed += _one_format(snapshot, existing(MODEL_FILES))
    if str(folder / ADAPTER_CONFIG) in needed:  # Its tensors tell of a new head.
        needed += _one_format(snapshot, existing(ADAPTER_FILES))
    if (modules := str(folder / MODULES_FILE)) in needed and snapshot.fetch(modules):
        for index, module in enumerate(module_folders(snapshot.folder / folder)):
            if module:  # Only the first, the Transformer, has a tokenizer.
                names = small_files and (("config.json",) if index else small_files)
                needed += _needed_files(snapshot, folder / module, names)
    return needed


def _one_format(snapshot: _Snapshot, choices: list[str]) -> list[str]:
    """The files of the first format of weights that is cached, or else of the first on offer."""
    if not choices:
        return []
    chosen = next(filter(snapshot.has_cached, choices), choices[0])
    if not (chosen.endswith(INDEX_SUFFIX) and snapshot.fetch(chosen)):
        return [chosen]
    names = shard_names(snapshot.folder / chosen)
    shards = [str(PurePosixPath(chosen).with_name(name)) for name in names]
    snapshot.existing(shards)  # For their sizes.
    return [chosen, *shards]


def _fetch_all(snapshot: _Snapshot, files: list[str]) -> list[str]:
    """Download what the cache lacks, and return what it still lacks."""
    missing = [file for file in files if not snapshot.has_cached(file)]
    if missing and not snapshot.outage:
        megabytes = max(sum(snapshot.sizes.get(file) or 0 for file in missing) / 1e6, 0.1)
        _log.info(f"Downloading {snapshot.name} ({megabytes:,.1f} MB) into the Hub's cache.")
        try:
            for file in missing:
                snapshot.fetch(file)
        except Exception as error:
            snapshot.outage = error
    return sorted(file for file in missing if not snapshot.has_cached(file))


def _download_file(name: str, file: str, revision: str | None) -> str:
    path = huggingface_hub.hf_hub_download(name, file, revision=revision, tqdm_class=_LateProgress)
    try:
        if file.endswith(".json"):
            json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):  # A proxy's error page must not stay in the cache.
        for stored in (Path(path).resolve(), Path(path)):
            stored.unlink(missing_ok=True)
        raise OSError(f"what came as {file} is not JSON") from None
    return path


def _means_no_such_file(error: Exception) -> bool:
    """The Hub says why it refuses. A mirror may give only a status, and 403 if it is a bucket."""
    other_causes = (
        hub_errors.RepositoryNotFoundError,
        hub_errors.RevisionNotFoundError,
        hub_errors.DisabledRepoError,
    )
    return _status(error) in (403, 404) and not isinstance(error, other_causes)


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None


def _explain(error: Exception, label: str, inside: PurePosixPath) -> str:
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return (
            f"The model {label} is neither a folder nor in the Hub's cache, and offline mode is "
            "on; check the name, or unset HF_HUB_OFFLINE to download it."
        )
    if isinstance(error, hub_errors.GatedRepoError):
        return f"The model {label} is gated; {_remedy(error)}"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"The Hub has no {label}; name one of that model's branches, tags or commits."
    is_absent = isinstance(error, hub_errors.RemoteEntryNotFoundError)
    if is_absent or (inside.parts and _means_no_such_file(error)):
        remedy = "leave out subfolder" if inside.parts else "set subfolder if it lies in one"
        return (
            f"The repository {label} has no {inside / 'config.json'}; {remedy}, or check the name."
        )
    if _status(error) in (401, 403, 404) or isinstance(error, hub_errors.HFValidationError):
        return (
            f"The model {label} is neither a folder nor on the Hugging Face Hub; check the name "
            "(such as facebook/bart-large-cnn), and run `hf auth login` if it is private."
        )
    return f"Could not download {label}; {_remedy(error)}"


def _remedy(error: Exception) -> str:
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return "unset HF_HUB_OFFLINE to finish it."
    if isinstance(error, hub_errors.GatedRepoError):
        return "ask for access on its page on the Hub, then run `hf auth login` as that user."
    cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
    return f"check the connection and the free disk space, then run this again ({cause})."
