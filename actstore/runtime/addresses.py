"""Finding out in seconds what is behind an address. Ray itself would retry a wrong one for minutes."""

import os
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from actstore.errors import ClusterError

_SECONDS = 5
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"  # the preface, and empty settings


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    is_head: bool  # it speaks gRPC, as a head's own port does and its dashboard does not

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host in ("127.0.0.1", "localhost", "::1")


def knock(address: str, default_port: int) -> Listener:
    """What listens at HOST, HOST:PORT or a URL."""
    try:
        scheme, host, port = _split(address, default_port)
        with socket.create_connection((host, port), timeout=_SECONDS) as connection:
            return Listener(host, port, not scheme and _speaks_grpc(connection))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ClusterError(f"Nothing answers at {address}: {reason}. Check the address, and that Ray is up.") from None


def is_same_head(address: str, other: str, default_port: int) -> bool:
    """Whether two addresses lead to one port of one machine, whatever they call the machine."""
    try:
        (_, host, port), (_, other_host, other_port) = _split(address, default_port), _split(other, default_port)
        return port == other_port and (host == other_host or bool(_machines(host) & _machines(other_host)))
    except (OSError, ValueError):
        return False


def _split(address: str, default_port: int) -> tuple[str, str, int]:
    """The scheme, the host and the port."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or parts.scheme not in ("", "http", "https"):
        raise ValueError("it is neither HOST:PORT nor http://HOST:PORT")
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme, default_port)


def _machines(host: str) -> set[str]:
    """A host's IP addresses, with one name for all those of this machine."""
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    addresses = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    return {"this machine" if address in own or address.startswith("127.") else address for address in addresses}


def _speaks_grpc(connection: socket.socket) -> bool:
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        return True  # there is no telling without its certificates
    connection.sendall(_HTTP2_GREETING)
    return connection.recv(4, socket.MSG_WAITALL)[3:] == b"\4"  # a frame of settings
