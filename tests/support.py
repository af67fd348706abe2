import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
TINY = FIXTURES / "tiny-bart"


def reference(name):
    """What transformers gave; fixtures/make_references.py recorded it."""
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
