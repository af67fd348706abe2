import os

import pytest

import jaxbart
from tests.support import TINY


def test_a_process_forked_after_loading_is_told_to_spawn(tiny, monkeypatch):
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    for use in (
        lambda: tiny.generate("Tide"),
        lambda: tiny.embed("Tide"),
        lambda: jaxbart.load(TINY),
    ):
        with pytest.raises(jaxbart.JaxbartError, match="spawn"):
            use()
