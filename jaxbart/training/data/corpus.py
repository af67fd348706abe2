"""Tokenised examples on disk, so that data larger than memory can be read in any order."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxbart.engine.examples import Example
from jaxbart.errors import JaxbartError
from jaxbart.storage import read_json_object, write_json

_ID, _OFFSET = np.dtype("<i4"), np.dtype("<i8")


def write_corpus(folder: Path, examples: Iterable[Example]) -> int:
    """Store examples that all have the same keys, and return how many there were."""
    folder.mkdir()
    total, longest, count, end = Counter[str](), Counter[str](), 0, 0
    forms: dict[str, Any] = {}
    with open(folder / "ids", "wb") as ids, open(folder / "ends", "wb") as ends:
        for count, example in enumerate(examples, 1):  # noqa: B007
            arrays = {name: np.asarray(example[name]) for name in sorted(example)}
            own = {name: _form(name, array) for name, array in arrays.items()}
            if own != (forms := forms or own):
                name = min(x for x in own.keys() | forms.keys() if own.get(x) != forms.get(x))
                raise JaxbartError(
                    f"The objective's examples differ in {name}; give all the same names, with "
                    "whole numbers in all or floats in all."
                )
            for name, array in arrays.items():
                ids.write(array.astype(own[name]["type"]).tobytes())
                length, end = len(np.atleast_1d(array)), end + array.size
                total[name], longest[name] = total[name] + length, max(longest[name], length)
                ends.write(np.asarray(end, _OFFSET).tobytes())
    write_json(folder / "corpus.json", {"total": total, "longest": longest, "forms": forms})
    return count


def _form(name: str, array: np.ndarray) -> dict[str, Any]:
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise JaxbartError(f"An example's {name} is {array!s:.40}; give finite numbers.")
    is_real = array.dtype.kind == "f" and array.size > 0
    return {
        "type": "<f4" if is_real else _ID.str,
        "axes": array.ndim,
        "entry": list(array.shape[1:]),
    }


class Corpus:
    """A random-access source for Grain. A single number comes back as an array of one."""

    def __init__(self, folder: Path) -> None:
        facts = read_json_object(folder / "corpus.json")
        self.total: dict[str, int] = facts["total"]
        self.longest: dict[str, int] = facts["longest"]
        # Up to version 3 of the run, every array was a list of ids.
        self._forms = {
            x: facts.get("forms", {}).get(x) or _form(x, np.array([0])) for x in sorted(self.total)
        }
        self.per_example = [name for name, form in self._forms.items() if form["axes"] == 0]
        self.alternatives = math.prod(self._forms.get("target", {}).get("entry", ()))
        self._ids = np.asarray(np.memmap(folder / "ids", _ID, "r"))
        self._ends = np.asarray(np.memmap(folder / "ends", _OFFSET, "r"))

    def __len__(self) -> int:
        return len(self._ends) // len(self._forms)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        example = {}
        for place, (name, form) in enumerate(self._forms.items(), index * len(self._forms)):
            stored = self._ids[self._ends[place - 1] if place else 0 : self._ends[place]]
            example[name] = stored.view(form["type"]).reshape(-1, *form["entry"])
        return example
