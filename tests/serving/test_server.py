"""Limits, faults, clients that leave, starting and stopping."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbart import JaxbartError
from jaxbart.cli import serve as command
from jaxbart.serving.address import listen
from jaxbart.serving.limits import Limits
from jaxbart.serving.responses import warnings_to_clients
from jaxbart.serving.service import Service
from jaxbart.serving.stops import Stops
from tests.serving.servers import PATIENCE, Running, answer_on, running, serve, wait_until
from tests.support import FAMILIES, ROOT, TINY

PATH = "/v1/completions"
GOOD = {"prompt": "Tide", "max_tokens": 4, "num_beams": 1}
LONG = GOOD | {"max_tokens": 150, "min_new_tokens": 150}


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, limits=Limits(body_bytes=5000, body_seconds=2, requests=2)) as running:
        yield running


@pytest.fixture
def paused(tiny, monkeypatch):
    """The engine takes no step until this event is set."""
    engine, resumed = tiny._runtime.engine, threading.Event()
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: resumed.wait(PATIENCE) and step())
    yield resumed
    resumed.set()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"prompt": ', 400, "JSON object"),
        (b"\xff\xfe\x00", 400, "pars|JSON"),
        ([], 400, "JSON object"),
        ({}, 400, "prompt"),
        ({"prompt": " "}, 400, r"prompt\[0\] is empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": "\ud800"}, 400, "surrogate"),
        ({"prompt": [10**6]}, 400, "vocabulary"),
        ({"prompt": [10**30]}, 400, "prompt"),
        ({"prompt": "tide " * 400}, 400, "at most 160"),
        ({"prompt": ["a"] * 65}, 400, "at most 64 inputs"),
        ({"prompt": ["a", "b"], "stream": True}, 400, "one input"),
        ({"prompt": "a" * 5000}, 413, "5,000 bytes"),
        (GOOD | {"max_tokens": 200}, 400, "160 positions"),
        (GOOD | {"max_tokens": "4"}, 400, "max_tokens"),
        (GOOD | {"temperature": float("nan")}, 400, "temperature"),
        (GOOD | {"temperature": 1, "n": 9}, 400, "at most 8"),
        (GOOD | {"presence_penalty": 1}, 400, "presence_penalty"),
        (GOOD | {"beams": 2}, 400, "does not support beams"),
        (GOOD | {"stop": ""}, 400, "stop"),
    ],
)
def test_a_bad_request_is_told_why_and_harms_no_other(server, body, status, cause):
    found, text = server.ask(PATH, body)
    assert (found, bool(re.search(cause, json.loads(text)["error"]["message"]))) == (status, True)
    assert server.ask(PATH, GOOD)[0] == 200


def test_all_routes_but_health_and_the_manual_need_the_key(server):
    for path, body in [
        (PATH, GOOD),
        ("/", {"inputs": "a"}),
        ("/metrics", None),
        ("/v1/models", None),
    ]:
        assert [server.ask(path, body, key=key)[0] for key in ("", "tid", "t\xefde")] == [401] * 3
    assert [server.ask(path, key="")[0] for path in ("/health", "/docs")] == [200, 200]
    assert PATH in json.loads(server.ask("/openapi.json", key="")[1])["paths"]


def test_a_body_that_never_arrives_gives_up_its_place(server):
    with closing(server.send("/health")) as connection:
        connection.getresponse().read()
        connection.request(
            "POST", PATH, headers={"Content-Length": 9, "Authorization": "Bearer tide"}
        )
        assert answer_on(connection)[0] == 408


def test_a_full_queue_refuses_and_clients_that_leave_free_it(server, paused):
    generated = server.metric("generated_tokens_total")
    leaving = [server.send(PATH, LONG | {"stream": stream}) for stream in (False, True)]
    wait_until(lambda: server.metric("open_inputs") == 2)
    status, text = server.ask(PATH, GOOD)
    assert (status, "queue is full" in text) == (503, True)
    for connection in leaving:
        connection.close()
    wait_until(lambda: server.metric("open_inputs") == server.metric("open_requests") == 0)
    paused.set()
    assert server.ask(PATH, GOOD | {"min_new_tokens": 4})[0] == 200
    assert server.metric("generated_tokens_total") == generated + 4
    assert f'jaxbart_requests_total{{route="{PATH}",status="499"}} 2' in server.ask("/metrics")[1]


def test_a_warning_goes_to_its_client(server):
    parameters = {"min_new_tokens": 9, "max_new_tokens": 9, "num_beams": 1}
    with warnings_to_clients():  # pytest has replaced the server's handler with its own.
        connection = server.send(
            "/pipeline/summarization", {"inputs": "a", "parameters": parameters}
        )
        with closing(connection):
            assert "at least 9" in connection.getresponse().headers["X-Warning"]


def test_ready_means_compiled_and_other_programs_are_limited(tiny, compilations):
    begin = threading.Event()

    class Delayed(Service):
        async def warm_up(self):
            await asyncio.to_thread(begin.wait, PATIENCE)
            await super().warm_up()

    with running(Delayed(tiny._runtime, "tiny", limits=Limits(programs=0)), wait=False) as server:
        assert [server.ask("/health")[0], server.ask(PATH, GOOD)[0]] == [503, 503]
        begin.set()
        wait_until(lambda: server.ask("/health")[0] == 200)
        compilations.clear()
        for size in range(1, 50, 6):
            for options in ({}, {"temperature": 0}, {"temperature": size / 50, "top_p": 0.9}):
                body = {"prompt": "a " * size, "max_tokens": size} | options
                assert server.ask(PATH, body)[0] == 200
        status, text = server.ask(PATH, GOOD | {"num_beams": 7})
    assert (status, "program" in text, compilations) == (400, True, [])


def test_stopping_finishes_the_work_in_hand(tiny, paused):
    with serve(tiny) as server:
        connection = server.send(PATH, LONG)
        wait_until(lambda: server.metric("open_inputs") == 1)
        server.server.stop()
        wait_until(lambda: not server.server._uvicorn.servers[0].is_serving())
        paused.set()
        assert json.loads(answer_on(connection)[1])["usage"]["completion_tokens"] == 150


def test_the_command_listens_on_loopback_and_ends_well_on_sigterm():
    arguments = [sys.executable, "-m", "jaxbart", "serve", FAMILIES / "bert-bare", "--port", "0"]
    with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Ready"))
            server = Running(None, None, re.search(r"http://127.0.0.1:\d+", ready)[0])
            assert server.ask("/v1/embeddings", {"input": "Tide"}, key="")[0] == 200
            process.send_signal(signal.SIGTERM)
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_what_prevents_a_start_is_said_in_a_line(invoke, monkeypatch):
    with listen("127.0.0.1", 0) as taken, pytest.raises(JaxbartError, match="another --host or"):
        invoke("serve", TINY, "--port", taken.getsockname()[1])
    monkeypatch.setenv("JAXBART_API_KEY", "")
    with pytest.raises(JaxbartError, match="JAXBART_API_KEY"):
        invoke("serve", TINY, "--port", 0)
    monkeypatch.setattr(command, "missing_packages", lambda: ["fastapi"])
    with pytest.raises(JaxbartError, match=r"needs fastapi.*\[serve\]"):
        invoke("serve", TINY, "--port", 0)


@given(
    st.lists(st.text("abc"), min_size=1),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=4),
)
def test_a_stream_stops_where_the_whole_text_would(pieces, strings):
    stops, shown = Stops(strings), ""
    for index, piece in enumerate(pieces, 1):
        shown += "" if stops.is_found else stops.feed(piece, is_last=index == len(pieces))
    assert (shown, stops.is_found) == stops.cut("".join(pieces))
    assert not any(string in shown for string in strings)
