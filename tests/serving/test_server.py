"""Limits, faults, clients that leave, starting and stopping."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from jaxbart import JaxbartError
from jaxbart.cli import serve as command
from jaxbart.serving import address
from jaxbart.serving.address import listen
from jaxbart.serving.limits import Limits
from jaxbart.serving.responses import warnings_to_clients
from jaxbart.serving.server import Server
from jaxbart.serving.service import Service
from tests.serving.servers import PATIENCE, Running, answer_on, held, running, serve, wait_until
from tests.support import FAMILIES, ROOT, TINY

PATH = "/v1/completions"
GOOD = {"prompt": "Tide", "max_tokens": 4, "num_beams": 1}
LONG = GOOD | {"max_tokens": 150, "min_new_tokens": 150}


@pytest.fixture(scope="module")
def server(tiny):
    sizes = {"body_bytes": 100_000, "arriving_bytes": 100_000, "requests": 2}
    with serve(tiny, limits=Limits(body_seconds=2, stalled_seconds=0.5, **sizes)) as running:
        yield running


@pytest.fixture
def paused(tiny, monkeypatch):
    """The engine takes no step until this event is set."""
    with held(tiny._runtime.engine, "step") as (resumed, _):
        yield resumed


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
        ({"prompt": "tide " * 400}, 400, "at most 160.* with truncate or"),
        ({"prompt": ["a"] * 2049}, 400, "at most 2,048 inputs"),
        ({"prompt": ["a", 1]}, 400, r"^prompt: [^.]*string\. prompt\.1: "),
        ({"prompt": "a" * 100_000}, 413, "100,000 bytes"),
        (GOOD | {"max_tokens": 200}, 400, "160 positions"),
        (GOOD | {"max_tokens": "4"}, 400, "max_tokens"),
        (GOOD | {"temperature": float("nan")}, 400, "temperature"),
        (GOOD | {"n": 2049}, 400, "at most 2,048 choices"),
        (GOOD | {"n": 3, "best_of": 2}, 400, "best_of"),
        (GOOD | {"n": 2000, "max_tokens": 99, "logprobs": 1}, 400, "scored tokens"),
        (GOOD | {"logit_bias": {"9999": 1}}, 400, "logit_bias"),
        (GOOD | {"seed": 2**64}, 400, "seed"),
        (GOOD | {"suffix": "a"}, 400, "does not support suffix"),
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


def test_bodies_that_never_arrive_hold_no_place_and_time_out(server):
    slow = [server.send("/health") for _ in range(2)]
    for connection in slow:
        connection.getresponse().read()
        headers = {"Content-Length": 90_000, "Authorization": "Bearer tide"}
        connection.request("POST", PATH, " " * 60_000, headers)
    assert server.ask(PATH, GOOD | {"max_tokens": 0})[0] == 200
    status, text = server.ask(PATH, {"prompt": "a" * 70_000})
    assert (status, "large bodies" in text) == (503, True)
    assert [answer_on(connection)[0] for connection in slow] == [408, 408]


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST / HTTP/1.1\r\nHost: loc",
        b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /hea",
        b"GET /openapi.json HTTP/1.1\r\nHost: a\r\n\r\n" * 1000,  # It reads no answer.
    ],
    ids=["nothing", "half a header", "half a second request", "never reads"],
)
def test_a_stalled_client_is_dropped(server, sent):
    connections = server.server._uvicorn.server_state.connections
    wait_until(lambda: not connections)
    with socket.create_connection(server.server._listener.getsockname()) as client:
        client.sendall(sent)
        wait_until(lambda: connections)
        wait_until(lambda: not connections)


def test_a_stop_string_ends_decoding_and_compiles_nothing(tiny, server, compilations):
    options = {"do_sample": True, "seed": 3, "min_new_tokens": 150, "max_new_tokens": 150}
    request = {"prompt": "Tide"} | options
    text = json.loads(server.ask(PATH, request)[1])["choices"][0]["text"]
    compilations.clear()
    answer = json.loads(
        server.ask(PATH, request | {"stop": (stop := re.findall("[a-z]{2}", text)[1])})[1]
    )
    assert answer["choices"][0]["text"] == text.partition(stop)[0]
    assert (answer["usage"]["completion_tokens"] < 75, compilations) == (True, [])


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
    body = {"input": "tide " * 400, "truncate": True}
    # pytest has replaced the server's handler of warnings with its own.
    with warnings_to_clients(), closing(server.send("/v1/embeddings", body)) as connection:
        assert "cut the last" in connection.getresponse().headers["X-Warning"]


def test_ready_means_compiled(tiny, compilations):
    begin = threading.Event()

    class Delayed(Service):
        async def warm_up(self):
            await asyncio.to_thread(begin.wait, PATIENCE)
            await super().warm_up()

    with running(Delayed(tiny._runtime, "tiny"), wait=False) as server:
        assert [server.ask("/health")[0], server.ask(PATH, GOOD)[0]] == [503, 503]
        begin.set()
        wait_until(lambda: server.ask("/health")[0] == 200)
        compilations.clear()
        for size in range(1, 50, 6):
            for options in ({}, {"temperature": 0}, {"temperature": size / 50, "top_p": 0.9}):
                body = {"prompt": "a " * size, "max_tokens": size} | options
                assert server.ask(PATH, body)[0] == 200
        assert server.ask(PATH, {"prompt": "a", "n": 3, "stream": True})[0] == 200
    assert compilations == []


def test_stopping_finishes_the_work_in_hand(tiny, paused):
    with serve(tiny) as server:
        connection = server.send(PATH, LONG)
        wait_until(lambda: server.metric("open_inputs") == 1)
        server.server.stop()
        wait_until(lambda: not server.server._uvicorn.servers[0].is_serving())
        paused.set()
        assert json.loads(answer_on(connection)[1])["usage"]["completion_tokens"] == 150


@pytest.mark.parametrize("signals", [["SIGTERM"], ["SIGINT", "SIGINT"]])
def test_the_command_ends_well_on_sigterm_and_at_once_on_a_second_ctrl_c(signals):
    arguments = [sys.executable, "-m", "jaxbart", "serve", FAMILIES / "bert-bare", "--port", "0"]
    with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Ready"))
            server = Running(None, None, re.search(r"http://127.0.0.1:\d+", ready)[0])
            with closing(server.send("/v1/embeddings", {"input": "Tide"}, key="")) as connection:
                response = connection.getresponse()
                assert (response.status, bool(response.read())) == (200, True)
                if signals == ["SIGTERM"]:
                    process.send_signal(signal.SIGTERM)
                    assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
                    return
                connection.request("POST", "/", headers={"Content-Length": 9})  # It stays open.
                assert server.ask("/health")[0] == 200
                process.send_signal(signal.SIGINT)
                assert "Ctrl-C again" in process.stderr.readline()
                process.send_signal(signal.SIGINT)
                assert (process.wait(PATIENCE), process.stderr.read()) == (-signal.SIGINT, "")
        finally:
            process.kill()


def test_what_prevents_a_start_is_said_in_a_line(invoke, monkeypatch):
    with listen("127.0.0.1", 0) as taken, pytest.raises(JaxbartError, match="another --host or"):
        invoke("serve", TINY, "--port", taken.getsockname()[1])
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(address, "is_loopback", lambda _: False)
        with pytest.raises(JaxbartError, match=r"Anyone who can reach.*--open"):
            invoke("serve", TINY, "--port", 0)
        with pytest.raises(JaxbartError, match="no model folder"):
            invoke("serve", "./none", "--port", 0, "--open")
    monkeypatch.setenv("JAXBART_API_KEY", "")
    with pytest.raises(JaxbartError, match="JAXBART_API_KEY"):
        invoke("serve", TINY, "--port", 0)
    monkeypatch.setattr(command, "missing_packages", lambda: ["fastapi"])
    with pytest.raises(JaxbartError, match=r"needs fastapi.*\[serve\]"):
        invoke("serve", TINY, "--port", 0)


def test_the_operator_limits_the_memory_for_prompts(invoke, monkeypatch):
    limits = []

    def note(server, on_ready):
        limits.append(server._service.runtime.weights.prompts.megabytes)

    monkeypatch.setattr(Server, "run", note)
    for flags in ([], ["--prompt-cache-mb", 0]):
        invoke("serve", TINY, "--port", 0, *flags)
    assert limits == [256, 0]
    with pytest.raises(JaxbartError, match="--prompt-cache-mb must be"):
        invoke("serve", TINY, "--prompt-cache-mb", -1)
