"""A run's folder, and the description of the run that it holds."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from jaxbart.errors import JaxbartError
from jaxbart.storage import check_version, read_json_object, require_local
from jaxbart.training.recipe import Recipe

FORMAT_VERSION = 4
CODE_FILE = "code.json"


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        require_local(self.folder)
        self.description = self.folder / "run.json"
        self.prepared = self.folder / "prepared"
        self.checkpoints = self.folder / "checkpoints"
        self.model = self.folder / "model"

    def described(self) -> dict[str, Any]:
        """The `recipe` and the digests of its `data`.

        A run of a user's module has the replaced children, or the function's name, under `module`.
        A run that was extended has its `first_steps`, and the step that it was last `extended_at`.
        """
        described = read_json_object(self.description)
        check_version(described, FORMAT_VERSION, self.description)
        if not all(isinstance(described.get(key), dict) for key in ("recipe", "data")):
            raise JaxbartError(f"{self.description} describes no run; choose another folder.")
        return described

    def own_code(self) -> dict[str, str]:
        """Descriptions of the user's `optimizer` and `loss`, if the run has them."""
        path = self.prepared / CODE_FILE
        return read_json_object(path) if path.exists() else {}

    def recipe(self) -> Recipe:
        return Recipe(**self.described()["recipe"], out=str(self.folder))


def deciding_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that decide the result, as JSON gives them back."""
    chosen = {x.name: getattr(recipe, x.name) for x in fields(recipe) if x.metadata["decides"]}
    del chosen["encoding"]  # The data's digest is of its text, and so shows any real change.
    return json.loads(json.dumps(chosen, default=_name_of))


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def flat_settings(recipe: Recipe, digests: Mapping[str, str]) -> dict[str, Any]:
    """`deciding_settings` under dotted names, with the digests of the data in place of paths."""

    def entries(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in table.items():
            if isinstance(value, dict):
                yield from entries(value, f"{prefix}{name}.")
            elif name != "encoding":
                yield prefix + name, value

    flat = dict(entries(deciding_settings(recipe), ""))
    return flat | {name: f"sha256:{x}" if flat.get(name) else None for name, x in digests.items()}
