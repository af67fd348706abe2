import functools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import jaxbart
from jaxbart.functional.params import parameter_shapes
from jaxbart.hub.checkpoint import Checkpoint, write_checkpoint

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
TINY = FIXTURES / "tiny-bart"
FAMILIES = FIXTURES / "families"
FOUR_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}


@functools.cache
def family(name):
    """A tiny model that fixtures/make_families.py made."""
    return jaxbart.load(FAMILIES / name)


@functools.cache
def widened(name, folder, head_width=16):
    """The family's architecture, wide enough for the int8 kernel, which takes blocks of 64."""
    sizes = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = replace(family(name).config, **sizes, head_width=head_width)
    shapes, structure = jax.tree.flatten(parameter_shapes(config))
    arrays = [normal(seed, *x.shape) / 8 + (x.ndim == 1) / 2 for seed, x in enumerate(shapes)]
    own = replace(family(name)._runtime.settings, config=config)
    write_checkpoint(folder, Checkpoint(structure.unflatten(arrays), own, family(name).tokenizer))
    return jaxbart.load(folder)


def same_params(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def reference(name):
    """What transformers gave; a script in fixtures/ recorded it."""
    path = FIXTURES / name
    return dict(np.load(path)) if name.endswith(".npz") else json.loads(path.read_text())


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def python(*arguments, env=None, **settings):
    command = [sys.executable, *map(str, arguments)]
    settings = {"capture_output": True, "text": True, "cwd": ROOT} | settings
    return subprocess.run(command, env=os.environ | (env or {}), **settings)


def all_tokens(result):
    return [each.tokens for each in (result, *result.alternatives)]


def assert_scored_alike(results, sources, model, atol):
    """Two searches in int8 may part at a near tie, so `model` scores the tokens of the one."""
    scored = model.score([(list(x), y.tokens) for x, y in zip(sources, results, strict=True)])
    for result, expected in zip(results, scored, strict=True):
        np.testing.assert_allclose(result.log_probs, expected.log_probs, atol=atol)
