"""Code that a flag names as `FILE.py:NAME`. Only the user ever names code to run."""

import functools
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxbart.config import Config
from jaxbart.errors import JaxbartError, blamed_on, require

if TYPE_CHECKING:
    from jaxbart.nn.models import Transformer


@dataclass(frozen=True)
class OwnFunction:
    """A function or class in a user's file, whose every failure is one error that names it."""

    file: Path
    name: str
    flag: str
    duty: str  # What it must do, for messages.

    @classmethod
    def of(cls, text: str, flag: str, duty: str) -> Self:
        file, _, name = text.rpartition(":")
        is_well_formed = file.endswith(".py") and name.isidentifier()
        require(is_well_formed, flag, text, "FILE.py:FUNCTION, such as experts.py:build")
        if not Path(file).expanduser().is_file():
            raise JaxbartError(f"There is no file {file}; correct {flag}.")
        return cls(Path(file).expanduser(), name, flag, duty)

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    def load(self) -> Any:
        """This runs the file, once."""
        with self._as_one_error():
            function = getattr(_imported(self.file.resolve()), self.name, None)
            if not callable(function):
                raise JaxbartError(f"the file has no such function; correct {self.flag}.")
        return function

    def __call__(self, *arguments: Any) -> Any:
        function = self.load()
        with self._as_one_error():
            return function(*arguments)

    @contextmanager
    def _as_one_error(self) -> Iterator[None]:
        with blamed_on(str(self)):
            try:
                yield
            except JaxbartError:
                raise
            except (Exception, SystemExit) as error:  # A script that exits has returned nothing.
                frames, file = traceback.extract_tb(error.__traceback__), str(self.file.resolve())
                lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == file]
                raise JaxbartError(
                    f"{type(error).__name__}{lines[-1] if lines else ''}: {error}. The function "
                    f"must {self.duty}."
                ) from error


class ModuleFunction(OwnFunction):
    """That of `--module`, which makes a module of a config."""

    @classmethod
    def named(cls, text: str) -> Self:
        return cls.of(text, "--module", "take a jaxbart.Config and return a module")

    def __call__(self, *config: Config) -> "Transformer":
        from jaxbart.nn.models import check_model  # Late, since Flax is slow to import.

        module = super().__call__(*config)
        with blamed_on(str(self)):
            check_model(module)
        return module


@functools.cache
def _imported(file: Path) -> Any:
    """As `python FILE.py` would, it finds the files beside it. Its main block does not run."""
    sys.path.append(str(file.parent))
    spec: Any = importlib.util.spec_from_file_location(f"_module_file_{file.stem}", file)
    sys.modules[spec.name] = imported = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(imported)
    return imported
