"""Bring in JAX and a model, once a command has checked all that it can without them."""

import warnings
from typing import TYPE_CHECKING, Any

from jaxbart.host import compiled_code_folder

if TYPE_CHECKING:
    from jaxbart.tasks.runtime import Runtime

LOADING_FLAGS = ("model", "precision", "revision", "subfolder", "special_tokens")


def keep_compiled_programs() -> None:
    import jax

    try:
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(compiled_code_folder() / "programs"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    except OSError as error:
        message = f"Compiled programs will not be kept ({error}); set JAXBART_CACHE to a folder."
        warnings.warn(message, stacklevel=1)


def load_runtime(flags: dict[str, Any]) -> "Runtime":
    from jaxbart.tasks.runtime import Runtime

    keep_compiled_programs()
    inside = {"subfolder": flags["subfolder"]} if "subfolder" in flags else {}
    runtime: Any = Runtime.load(flags["model"], flags["precision"], flags.get("revision"), **inside)
    return runtime.with_special_tokens() if flags.get("special_tokens") else runtime


def task_settings(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name not in LOADING_FLAGS}
