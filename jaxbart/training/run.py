"""A run's folder: the settings that it was begun with, and its tokenised data and first model."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from jaxbart.errors import JaxbartError
from jaxbart.files.records import texts_in
from jaxbart.files.text import open_text
from jaxbart.hub.checkpoint import require_tokenizer, write_checkpoint
from jaxbart.recipe import Recipe
from jaxbart.storage import (
    VERSION_KEY,
    check_version,
    only_writer,
    read_json_object,
    whole_or_absent,
    write_json,
)
from jaxbart.training.corpus import Corpus, write_corpus
from jaxbart.training.objectives import OBJECTIVES
from jaxbart.training.start import starting_model

FORMAT_VERSION = 1


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.description = self.folder / "run.json"
        self.prepared = self.folder / "prepared"
        self.start = self.prepared / "model"
        self.checkpoints = self.folder / "checkpoints"
        self.model = self.folder / "model"

    def recipe(self) -> Recipe:
        return Recipe(**self._described()["recipe"], out=str(self.folder))

    @contextmanager
    def opened(self, recipe: Recipe, *, leads: bool) -> Iterator[None]:
        """Begin the run, or check that `recipe` continues it. The process that `leads` writes."""
        described = {
            VERSION_KEY: FORMAT_VERSION,
            "recipe": _deciding(recipe),
            "data": _digests(recipe),
        }
        if not leads:
            while not self.prepared.exists():
                time.sleep(0.2)
            self._check_continues(described)
            yield
            return
        with self._locked():
            if self.prepared.exists():
                self._check_continues(described)
            else:
                write_json(self.description, described)
                self._prepare(recipe)
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        is_ours = self.description.exists() and VERSION_KEY in read_json_object(self.description)
        if self.folder.is_file() or not (is_ours or not any(self.folder.glob("[!.]*"))):
            raise JaxbartError(f"{self.folder} exists and is not a run; choose another --out.")
        try:
            with only_writer(self.folder / ".lock", self.folder):
                try:
                    yield
                finally:
                    if not self.prepared.exists():  # Nothing was begun, so leave nothing behind.
                        self.description.unlink(missing_ok=True)
        finally:
            with suppress(OSError):
                self.folder.rmdir()

    def _prepare(self, recipe: Recipe) -> None:
        model = starting_model(recipe)
        objective = OBJECTIVES[recipe.task](
            recipe, model.settings, require_tokenizer(model.tokenizer)
        )
        with whole_or_absent(self.prepared) as partial:
            partial.mkdir()
            for name, paths in (("train", recipe.train), ("valid", recipe.valid)):
                if paths and not write_corpus(partial / name, objective.stored(paths)):
                    raise JaxbartError(
                        f"No example of {', '.join(paths)} is usable; raise max_length."
                    )
            options = model.settings.options
            if len(model.settings.config.sides) == 2 and objective.head == "language":
                # Otherwise `generate` would stop short of the targets that the model has learnt.
                longest = Corpus(partial / "train").longest["labels"] + 1
                options = options | {"max_length": max(options.get("max_length") or 0, longest)}
            settings = replace(model.settings, options=options)
            write_checkpoint(partial / self.start.name, replace(model, settings=settings))

    def _described(self) -> dict[str, Any]:
        described = read_json_object(self.description)
        check_version(described, FORMAT_VERSION, self.description)
        return described

    def _check_continues(self, asked: dict[str, Any]) -> None:
        begun, differences = self._described(), []
        for name, value in asked["recipe"].items():
            before = begun["recipe"].get(name, getattr(Recipe, name, value))
            if name in asked["data"]:
                if asked["data"][name] != begun["data"][name]:
                    differences.append(f"the {name} data has changed")
            elif value != before:
                differences.append(
                    f"{name} was {json.dumps(before)} and is now {json.dumps(value)}"
                )
        if differences:
            raise JaxbartError(
                f"{self.folder} holds a run with other settings: {'; '.join(differences)}. "
                "Restore them to resume it, or choose another --out."
            )


def _deciding(recipe: Recipe) -> dict[str, Any]:
    """The settings that decide the result, as JSON gives them back."""
    chosen = {x.name: getattr(recipe, x.name) for x in fields(recipe) if x.metadata["decides"]}
    return json.loads(json.dumps(chosen, default=str))


def _digests(recipe: Recipe) -> dict[str, str]:
    """Data is known by its text, so it may be moved or saved again."""
    digests = {}
    for name in ("train", "valid"):
        digest = hashlib.sha256()
        for path in map(Path, getattr(recipe, name)):
            for part in texts_in(path) if path.is_dir() else [path]:
                with open_text(str(part)) as file:
                    while text := file.read(1 << 20):
                        digest.update(text.encode())
        digests[name] = digest.hexdigest()
    return digests
