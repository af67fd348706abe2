"""What a command says while the user waits, and how it ends when it cannot go on."""

import logging
import threading

import jax
import pytest

from jaxbart.cli import notices
from tests.support import python

COMPILING = "/jax/core/compile/backend_compile_duration"


class Timer:
    """Rings when the test says so, in place of the clock."""

    def __init__(self, seconds, function):
        self.seconds, self.function, self.finished = seconds, function, threading.Event()
        self.cancel = self.finished.set

    def start(self):
        Timer.latest = self

    def let_pass(self, seconds):
        if seconds >= self.seconds:
            self.function()
            self.finished.set()


@pytest.mark.parametrize(
    ("durations", "is_cached", "lines"),
    [([9], False, 1), ([0.4] * 20, False, 1), ([0.4] * 2, False, 0), ([0.4] * 20, True, 0)],
)
def test_compiling_gets_one_line_once_it_adds_up(monkeypatch, caplog, durations, is_cached, lines):
    monkeypatch.setattr(threading, "Timer", Timer)
    notice = notices.CompileNotice()
    with caplog.at_level(logging.INFO, "jaxbart"):
        for seconds in durations:
            notice.on_start(COMPILING, 0)
            Timer.latest.let_pass(seconds)
            if is_cached:
                notice.on_event("/jax/compilation_cache/cache_hits")
            notice.on_end(COMPILING, seconds)
    assert len(caplog.records) == lines


def test_jax_announces_a_compile_before_it_begins():
    events = []

    def note(event, value, **_):
        events.append(event)

    jax.monitoring.register_scalar_listener(note)
    jax.jit(lambda x: x + 1)(1)
    jax.monitoring.unregister_scalar_listener(note)
    assert COMPILING in events


def test_the_librarys_log_and_error_are_plain_lines():
    program = """
import logging
from jaxbart import JaxbartError
from jaxbart.cli import app

@app.app.command()
def slow():
    logging.getLogger("jaxbart").info("Fetching %s.", "a model")
    raise JaxbartError("It failed; try again.")

app.main()
"""
    run = python("-c", program, "slow")
    assert run.stderr == "Fetching a model.\nerror: It failed; try again.\n"
