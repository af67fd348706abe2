"""Import JAX and load a model, once a command has checked all that it can without them."""

import atexit
import functools
import signal
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import ismodule
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxbart import cache
from jaxbart.cli.notices import CompileNotice
from jaxbart.collector import collector_paused
from jaxbart.files.model_files import digest, file_digests
from jaxbart.hub.module_file import ModuleFunction
from jaxbart.hub.revisions import asking_ahead

if TYPE_CHECKING:
    from jaxbart.tasks.base.runtime import Runtime

LOADING_FLAGS = ("model", "precision", "revision", "subfolder", "module", "special_tokens")


@functools.cache
def keep_compiled_programs() -> None:
    """Have JAX keep the programs that the library cannot, and report slow compilations."""
    import jax

    CompileNotice().listen()
    if not jax.config.jax_compilation_cache_dir and (folder := cache.folder_for("programs")):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        atexit.register(cache.trim)


def model_digests(flags: dict[str, Any]) -> dict[str, str]:
    """Digests of the files that affect the model's results, including the code of `--module`."""
    from jaxbart.hub.locate import locate

    folder = locate(flags["model"], flags.get("revision"), subfolder=flags.get("subfolder"))
    code = [ModuleFunction.named(flags["module"]).file] if "module" in flags else []
    return file_digests(folder) | {file.name: digest(file) for file in code}


def imported_code_digests(flags: dict[str, Any]) -> dict[str, str]:
    """Once a `--module` is built: a digest of each imported file that is not an installed one."""
    if "module" not in flags:
        return {}
    installed = [*map(sysconfig.get_path, ("stdlib", "scripts")), *site.getsitepackages()]
    installed += [site.getusersitepackages(), str(Path(__file__).parents[1])]
    files = {name: vars(x).get("__file__") for name, x in [*sys.modules.items()] if ismodule(x)}
    paths = {name: Path(file) for name, file in files.items() if isinstance(file, str)}
    return {
        name: digest(path)
        for name, path in paths.items()
        if not any(map(path.is_relative_to, installed)) and path.is_file()
    }


def load_runtime(flags: dict[str, Any]) -> "Runtime":
    module = ModuleFunction.named(flags["module"]) if "module" in flags else None
    model, revision, subfolder = flags["model"], flags.get("revision"), flags.get("subfolder")
    with collector_paused(objects_last=True), asking_ahead(model, revision, subfolder):
        from jaxbart.tasks.base.runtime import Runtime

        keep_compiled_programs()
        runtime = Runtime.load(model, flags["precision"], revision, subfolder, module=module)
    return runtime.with_special_tokens() if flags.get("special_tokens") else runtime


def task_settings(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name not in LOADING_FLAGS}


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end the process at once, as a kill does, which a job's journal survives.

    Python's own handler would wait for the compiled program that is running, perhaps for minutes.
    """
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_usual and threading.current_thread() is threading.main_thread()):
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
