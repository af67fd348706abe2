"""What can be benchmarked: a preset, a checkpoint, a config, a module or a loaded model."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbart.config import PRESETS, Config, Precision
from jaxbart.engine.storage_types import in_precision
from jaxbart.errors import JaxbartError, require
from jaxbart.hub.checkpoint import Checkpoint, read_config
from jaxbart.hub.family import NATIVE, Stored
from jaxbart.hub.module_file import ModuleFunction
from jaxbart.hub.modules import holds_a_module, restore_module
from jaxbart.hub.settings import Settings
from jaxbart.hub.weights import build_params
from jaxbart.layers.transformer import as_model
from jaxbart.model import Model, from_module
from jaxbart.tasks.base.runtime import Runtime


class Subject(NamedTuple):
    config: Config
    load: Callable[[Precision], Runtime]
    precision: Precision = "float32"  # Float32 weights can be rounded to any other precision.


def subjects_of(models: Any, modules: Any) -> dict[str, Subject]:
    """Each model with each module function, by the name that the report gives it."""
    named, functions = _named("model", models), _named("module", modules)
    pairs: Any = itertools.product(named.items(), functions.items())
    is_trained = any(isinstance(x, str | os.PathLike) and holds_a_module(x) for x in named.values())
    if is_trained and len(named) == len(functions):  # Its weights fit only its own function.
        pairs = zip(named.items(), functions.items(), strict=True)
    return {
        name if build is None else f"{name} with {build_name}": _subject(model, build)
        for (name, model), (build_name, build) in pairs
    }


def _named(kind: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        named = {str(name): x for name, x in given.items()}
    else:
        named = {}
        for number, x in enumerate(given if isinstance(given, list | tuple) else [given], 1):
            has_name = x is None or isinstance(x, str | os.PathLike | ModuleFunction)
            name = str(x) if has_name else f"{kind} {number}"
            require(name not in named, f"Each {kind}", name, "given once")
            named[name] = x
    require(bool(named), kind, given, "a value or a list of at least one")
    return named


def _subject(model: Any, build: Any) -> Subject:
    if isinstance(model, str) and model in PRESETS and not Path(model).is_dir():
        model = PRESETS[model]
    is_checkpoint = isinstance(model, str | os.PathLike)
    is_saved_module = is_checkpoint and holds_a_module(model)
    if build is not None:
        is_function = callable(build) and not hasattr(build, "config")
        require(is_function, "module", type(build).__name__, "a function of a Config")
        expected = "a name, a folder or a Config"
        is_described = is_checkpoint or isinstance(model, Config)
        require(is_described, "With module, the model", type(model).__name__, expected)
        module = build(read_config(model) if is_checkpoint else model)
        runtime = from_module(module)._runtime
        if is_saved_module:
            restore_module(module, model)
    elif is_saved_module:
        raise JaxbartError(
            f"{model} has layers of your own, which only your code can build; name it with "
            "--module FILE.py:FUNCTION."
        )
    elif is_checkpoint:
        return Subject(read_config(model), lambda precision: Runtime.load(model, precision, None))
    elif isinstance(model, Config):
        return Subject(model, partial(random_runtime, model))
    else:
        runtime = (model if isinstance(model, Model) else from_module(model))._runtime
    return Subject(runtime.config, partial(_rounded, runtime), runtime.weights.current().precision)


def _rounded(runtime: Runtime, precision: Precision) -> Runtime:
    if runtime.weights.current().precision == precision:
        return runtime
    weights: Any = in_precision(as_model(runtime.params, runtime.config), precision)
    return Runtime(replace(runtime.checkpoint, params=weights))


def random_runtime(config: Config, precision: Precision) -> Runtime:
    """The same weights in each precision. Their float32 form is never whole in memory."""

    def draw(stored: Stored) -> Iterator[np.ndarray]:
        # Threads draw in any order, so each parameter has a seed of its own.
        random = np.random.default_rng(list(stored.names[0].encode()))
        # At this spread a linear layer keeps its input's variance, so that every layer matters.
        spread = math.sqrt(12 / stored.shape[-1])
        is_norm_scale = stored.names[0].endswith("scale")
        yield is_norm_scale + spread * (random.random(stored.shape, np.float32) - 0.5)

    params = build_params(NATIVE.layout(config), precision, draw)
    return Runtime(
        Checkpoint(params, Settings(config, options={"decoder_start_token_id": 0}), None)
    )
