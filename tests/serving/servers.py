"""Servers on loopback, in a thread of this process, where programs are already compiled."""

import json
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from jaxbart.serving.address import listen, url_of
from jaxbart.serving.server import Server
from jaxbart.serving.service import Service

KEY = "tide"
PATIENCE = 120  # Seconds after which a test gives up.


class Unwarmed(Service):
    """Compiles only what a test uses."""

    async def warm_up(self):
        self.is_ready = True


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Running:
    def __init__(self, service, server, url):
        self.service, self.server, self.url = service, server, url

    def send(self, path, body=None, key=KEY):
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        text = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, text, headers)
        return connection

    def ask(self, *request, **settings):
        return answer_on(self.send(*request, **settings))

    def metric(self, name, **labels):
        return self.service.metrics.registry.get_sample_value(f"jaxbart_{name}", labels)


def answer_on(connection):
    with closing(connection), connection.getresponse() as response:
        return response.status, response.read().decode()


@contextmanager
def running(service, wait=True):
    with listen("127.0.0.1", 0) as listener:
        server, ready = Server(service, listener, KEY), threading.Event()
        thread = threading.Thread(target=server.run, args=[ready.set], daemon=True)
        thread.start()
        try:
            wait_until(lambda: ready.is_set() or not (wait and thread.is_alive()))
            assert thread.is_alive()
            yield Running(service, server, url_of(listener))
        finally:
            server.stop()
            thread.join(PATIENCE)
            assert not thread.is_alive()


def serve(model, **settings):
    return running(Unwarmed(model._runtime, "tiny", **settings))
