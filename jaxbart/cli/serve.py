"""The command that serves a model over HTTP."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any

import typer

from jaxbart.cli import flags as groups
from jaxbart.cli import startup
from jaxbart.cli.flags import panel, with_flags
from jaxbart.config import PROMPT_CACHE_MB
from jaxbart.errors import JaxbartError, require_integer
from jaxbart.serving import missing_packages
from jaxbart.serving.limits import RECORDING_BYTES, Limits

_KEY = "JAXBART_API_KEY"  # Not a flag, which other users could read in the list of processes.
_address, _limits = panel("Address"), panel("Limits")


@with_flags(groups.loading)
def serve(
    model: Annotated[str, typer.Argument(help="A Hub name or a folder.")],
    host: Annotated[str, _address("0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, _address("0 takes any that is free.")] = 8000,
    is_open: Annotated[
        bool, _address("Serve other machines with no key, to anyone.", "--open")
    ] = False,
    max_input_tokens: Annotated[
        int | None,
        _limits("The longest input, for which batches reserve memory. By default 2,048 at most."),
    ] = None,
    max_new_tokens: Annotated[int, _limits("The longest output.")] = Limits.new_tokens,
    prompt_cache_mb: Annotated[
        int, _limits("Memory for recent prompts, which are then not read again. 0 keeps none.")
    ] = PROMPT_CACHE_MB,
    **flags: Any,
) -> None:
    """Serve a model to Hugging Face and OpenAI clients, with JAXBART_API_KEY if that is set."""
    if missing := missing_packages():
        raise JaxbartError(
            f"Serving needs {', '.join(missing)}; install the extra, as pip install '.[serve]'."
        )
    input_tokens = Limits.input_tokens if max_input_tokens is None else max_input_tokens
    require_integer("--max-input-tokens", input_tokens, 16, 2**20)
    require_integer("--max-new-tokens", max_new_tokens, 1, 2**20)
    require_integer("--prompt-cache-mb", prompt_cache_mb, 0, 2**24)
    api_key = os.environ.get(_KEY)
    if api_key is not None and not (api_key and api_key == api_key.strip() and api_key.isascii()):
        raise JaxbartError(f"{_KEY} must be ASCII text with no space around it; fix or unset it.")
    if is_open and api_key:
        raise JaxbartError(f"--open serves anyone, and {_KEY} asks for a key; choose one.")

    from jaxbart.serving.address import is_loopback, listen, url_of

    with listen(host, port) as listener:
        if api_key is None and not (is_open or is_loopback(listener)):
            raise JaxbartError(
                f"Anyone who can reach {host} could use this server; set {_KEY} to a secret that "
                "clients must send, or give --open if that is what you want."
            )
        runtime = startup.load_runtime(flags | {"model": model})
        runtime.weights.prompts.limit_to(prompt_cache_mb)
        if runtime.config.source_features and (
            max_input_tokens or max_new_tokens != Limits.new_tokens
        ):
            raise JaxbartError("A speech model has windows of its own; leave out the token limits.")
        if max_input_tokens and max_input_tokens > runtime.window:
            raise JaxbartError(
                f"{model} reads at most {runtime.window:,} tokens; lower --max-input-tokens."
            )

        from jaxbart.serving.server import Server
        from jaxbart.serving.service import Service

        limits = Limits(input_tokens=input_tokens, new_tokens=max_new_tokens)
        if runtime.config.source_features:
            limits = replace(limits, body_bytes=RECORDING_BYTES)
        url, server = url_of(listener), Server(Service(runtime, model, limits), listener, api_key)
        print(f"Listening on {url}, and compiling.", file=sys.stderr)
        with _stopping_on_signals(server.stop):
            server.run(on_ready=lambda: print(f"Ready: see {url}/docs", file=sys.stderr))


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM or Ctrl-C calls `stop`. After that, Ctrl-C ends the process at once."""

    def on_signal(number: int, _: object) -> None:
        # Python's own handler would wait for the compiled program that is running.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        stop()
        if number == signal.SIGINT:
            print("Finishing the open requests; Ctrl-C again quits now.", file=sys.stderr)

    previous = {x: signal.signal(x, on_signal) for x in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
