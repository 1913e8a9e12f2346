"""Addresses as people type them, and the address at which this host listens."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from rfork.net.resolver import DEFAULT_SECONDS, begin_resolving, resolve
from rfork.util import children

_HOST_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_-]{0,62})(\.[A-Za-z0-9_][A-Za-z0-9_-]{0,62})*\.?")
_SCHEME_PORTS = {"http": 80, "https": 443}


IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


class Endpoint(NamedTuple):
    """`Endpoint` is one end of a TCP connection."""

    address: IpAddress
    port: int

    @classmethod
    def of(cls, name: tuple[str, int]) -> Self:
        """Return the endpoint that `getsockname` or `getpeername` gave."""
        return cls(parse_ip(name[0]), name[1])


def parse_ip(address: str | bytes) -> IpAddress:
    """Return the address without its zone. A dual-stack socket's IPv4 peer becomes plain IPv4. It raises ValueError."""
    parsed = ipaddress.ip_address(address.partition("%")[0] if isinstance(address, str) else address)
    return getattr(parsed, "ipv4_mapped", None) or parsed


def _as_ip(host: str) -> IpAddress | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def clean_host(text: str) -> str:
    """Return a host name or address in its usual form. It raises ValueError."""
    host = text.strip().removeprefix("[").removesuffix("]")
    if _as_ip(host) is None and not (len(host) <= 253 and _HOST_NAME.fullmatch(host)):
        raise ValueError("expected a host name or an IP address, with no scheme or port")
    return host


def join_host_port(host: str, port: int) -> str:
    """Return `host:port`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_url(url: str) -> tuple[str, int]:
    """Return the host and port of a URL that `clean_url` returned."""
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or 0


def clean_url(text: str, *, scheme: str = "http", port: int | None = None, dns: bool = False) -> str:
    """Return `scheme://host:port[/path]`. `scheme` and `port` fill in what a bare host leaves out."""
    text = text.strip()
    has_scheme = "://" in text
    if ":" in text and _as_ip(text) is not None:
        text = f"[{text}]"
    parts = urlsplit(text if has_scheme else f"{scheme}://{text}")
    if parts.scheme not in _SCHEME_PORTS and not (dns and parts.scheme == "dns"):
        raise ValueError(f"the scheme must be http, https{' or dns' if dns else ''}")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("an address takes no credentials, query or fragment")
    if not re.fullmatch(r"[!-~]*", parts.path):
        raise ValueError("an address takes no spaces or accents in its path")
    host = clean_host(parts.hostname or "")
    if parts.port is not None:
        port = parts.port
    elif has_scheme:
        port = _SCHEME_PORTS.get(parts.scheme)
    if not port:
        raise ValueError("the port is missing: write host:port, or [address]:port for IPv6")
    return f"{parts.scheme}://{join_host_port(host, port)}{parts.path.rstrip('/')}"


def is_loopback(host: str) -> bool:
    """Return whether only this host can reach it."""
    address = _as_ip(host)
    return address.is_loopback if address else host.rstrip(".") == "localhost"


def is_wildcard(host: str) -> bool:
    """Return whether it stands for every address."""
    address = _as_ip(host)
    return address is not None and address.is_unspecified


def detect_host(peer_urls: Iterable[str], timeout: float = DEFAULT_SECONDS) -> str:
    """Return the local address that routes to the peers, or else the address of this host's name."""
    peers, routes = [split_url(url) for url in peer_urls], []
    if names := [host for host, _ in peers if _as_ip(host) is None]:
        for name in (*names, socket.gethostname()):
            begin_resolving(name)  # Side by side, so that they share the timeout.
    for host, port in peers:
        try:
            address = resolve(host, timeout)[0]
            with socket.socket(_family_of(address), socket.SOCK_DGRAM) as probe:
                probe.connect((address, port))  # Picks a route; sends nothing.
                routes.append(str(probe.getsockname()[0]))
        except OSError:
            continue  # A headless Service has no record before its first pod.
    if routes:
        return min(routes, key=is_loopback)
    try:
        named = resolve(socket.gethostname(), timeout)
    except OSError:
        named = []
    return next(
        (host for host in named if not is_loopback(host) and not host.startswith("fe80")), "127.0.0.1"
    )


def _family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listen(host: str, port: int, backlog: int = 4096, timeout: float = DEFAULT_SECONDS) -> socket.socket:
    """Return a listening socket that does not block. `timeout` is for resolving `host`. It raises OSError."""
    family, _, _, _, address = socket.getaddrinfo(resolve(host, timeout)[0], port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family, backlog=backlog, dualstack_ipv6=host == "::")
    # Accepted sockets inherit it: small control messages must not wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    children.withhold(listener.fileno())
    return listener
