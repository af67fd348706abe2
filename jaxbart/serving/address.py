"""Where the server listens. The socket is opened first, so that a port in use fails at once."""

import ipaddress
import socket

from jaxbart.errors import JaxbartError, require, require_integer


def listen(host: str, port: int) -> socket.socket:
    """A socket on that address. Port 0 takes any that is free."""
    require(bool(host), "--host", host, "a name or an address")  # An empty one would mean all.
    require_integer("--port", port, 0, 65535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise JaxbartError(
            f"Cannot listen on {host}, port {port} ({error}); choose another --host or --port."
        ) from None
    # Or each small piece of an answer would wait for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
