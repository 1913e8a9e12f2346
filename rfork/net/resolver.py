"""Resolving names within a deadline, which the C library does not have."""

import ipaddress
import os
import socket
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress

from rfork.util import children, threads

DEFAULT_SECONDS = 10
_ASK_AGAIN_SECONDS = 60

_lock = threading.Lock()
_unanswered: dict[str, tuple[float, Future[list[str]]]] = {}


def _start_afresh() -> None:
    """A child of `os.fork` has none of the threads that held the lock or were asking."""
    global _lock, _unanswered
    _lock, _unanswered = threading.Lock(), {}


os.register_at_fork(after_in_child=_start_afresh)


def begin_resolving(host: str) -> tuple[float, Future[list[str]]]:
    """Begin to resolve a name.

    Return when the question was put, and its future answer. Callers share one that is still open.
    """
    now = time.monotonic()
    with suppress(ValueError):
        ipaddress.ip_address(host)
        literal: Future[list[str]] = Future()
        literal.set_result([host])
        return now, literal
    with _lock:
        for name, (asked_at, answer) in list(_unanswered.items()):
            if answer.done() or now - asked_at > _ASK_AGAIN_SECONDS:
                del _unanswered[name]
        if host not in _unanswered:
            _unanswered[host] = now, threads.start("call", _addresses_of, host, expected=Exception)
        return _unanswered[host]


def resolve(host: str, timeout: float = DEFAULT_SECONDS) -> list[str]:
    """Return a name's addresses, best first. It raises OSError.

    The time counts from the first asking, so a silent name server costs a load one timeout, not one a step.
    """
    asked_at, answer = begin_resolving(host)
    if not wait([answer], max(asked_at + timeout - time.monotonic(), 0)).done:
        raise NameTimeout(f"the name server has not answered for {host} within {timeout:g} s")
    return answer.result()


def connect(host: str, port: int, timeout: float) -> socket.socket:
    """Connect as `socket.create_connection` does, whose timeout leaves the name server out."""
    *others, last = resolve(host, timeout)
    for address in others:
        with suppress(OSError):
            return _connect_to(address, port, timeout)
    return _connect_to(last, port, timeout)


def _connect_to(address: str, port: int, timeout: float) -> socket.socket:
    connection = socket.create_connection((address, port), timeout)
    children.withhold(connection.fileno())
    return connection


class NameTimeout(TimeoutError):
    """A name server is silent."""


def _addresses_of(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(info[4][0]) for info in found))
