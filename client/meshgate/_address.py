"""Network addresses: reading them, and finding one at which peers can reach this machine."""

from __future__ import annotations

import re
import socket

DEFAULT_PORT = 29600

_ADDRESS = re.compile(
    r"(?:\[(?P<v6>[0-9a-fA-F:.]+(?:%\w+)?)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?"
)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or int(match["port"] or 0) > 65535 or (match["host"] or "").isdigit():
        raise ValueError(
            f"an address is HOST:PORT, as in 10.0.0.5:{DEFAULT_PORT} or [::1]:{DEFAULT_PORT}, "
            f"not {address!r}"
        )
    return match["v6"] or match["host"], int(match["port"] or DEFAULT_PORT)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def read_addresses(text: str) -> tuple[str, ...]:
    """Comma-separated. `unix:PATH` is a node agent's socket."""
    if not isinstance(text, str):
        raise TypeError(f"the coordinator's address must be text, not {text!r}")
    if text.startswith("unix:"):
        return (text,)
    items = [item for item in text.split(",") if item.strip()] or [text]
    return tuple(join_address(*split_address(item)) for item in items)


def own_host(toward: str) -> str:
    """This machine's IP address on the route to another. Needs no DNS if that is an IP address."""
    if toward.startswith("unix:"):
        return "127.0.0.1"
    failure = None
    for family, kind, _, _, target in socket.getaddrinfo(
        *split_address(toward), type=socket.SOCK_DGRAM
    ):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # Chooses a route, and sends nothing.
                return str(probe.getsockname()[0])
        except OSError as error:
            failure = error
    raise OSError(f"no route to {toward} ({failure}); set `advertise` to this machine's address")
