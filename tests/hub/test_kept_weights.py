"""Int8 weights that are kept for later processes."""

import os
import threading
import time

import pytest
from safetensors.numpy import load_file, save_file

import jaxbart
from jaxbart import cache
from jaxbart.hub import weights
from tests.support import same_params


@pytest.fixture
def load(own_cache, folder, monkeypatch):
    """Loads `folder` in int8, for its weights and whether any was quantised for them."""
    filled, fill = [], weights._fill
    monkeypatch.setattr(weights, "_fill", lambda *x: filled.append(fill(*x)))
    monkeypatch.setattr(weights, "_FEWEST_WEIGHTS_KEPT", 0)
    monkeypatch.setattr("jaxbart.engine.fingerprint._origin", lambda _: "")  # Accept those patches.

    def run():
        time.sleep(0.03)  # A file that has only just been written may still be changing.
        filled.clear()
        others = set(threading.enumerate())
        arrays = jaxbart.load(folder, precision="int8").inference_weights
        for writer in set(threading.enumerate()) - others:
            writer.join()
        return arrays, bool(filled)

    return run


def test_weights_are_quantised_once_and_again_if_their_entry_is_damaged(load):
    (first, was_made), (second, was_made_again) = load(), load()
    assert was_made
    assert not was_made_again
    assert same_params(first, second)
    [entry] = cache.folder_for("weights").iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:999] + bytes([content[999] ^ 1]) + content[1000:])
    third, was_made = load()
    assert was_made
    assert same_params(first, third)
    assert not load()[1]


def test_a_rewritten_checkpoint_is_read_even_with_its_old_size_and_time(load, folder):
    file, (before, _) = folder / "model.safetensors", load()
    status = file.stat()
    save_file({k: -x for k, x in load_file(file).items()}, file, metadata={"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    after, was_made = load()
    assert file.stat().st_size == status.st_size
    assert was_made
    assert not same_params(before, after)
