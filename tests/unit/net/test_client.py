"""The client's bounds, against servers that write raw bytes."""

import errno
import gzip
import itertools
import os
import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from rfork.errors import ForkError, Reason
from rfork.net import resolver
from rfork.net.client import Client, Exchange
from rfork.net.security import Security
from rfork.util import threads
from testbed.swarm.impostor import flood, trickle

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@contextmanager
def answering(*parts, hang_up=True):
    """Gives the URL, and a list that gets the request. Each part is bytes, or an iterable of them."""
    heard = []

    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            heard.append(connection.recv(65536))
            for piece in itertools.chain(*([part] if isinstance(part, bytes) else part for part in parts)):
                connection.sendall(piece)
            if not hang_up:
                connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", heard


def get(url, timeout=20):
    return Client(Security(), timeout).request("GET", url, "/", limit=1 << 20)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 ", OK + b"Slow: ", OK + b"\r\n", CHUNKED + b"ffff\r\n"])
def test_a_trickle_anywhere_is_a_stall(start):
    with answering(start, trickle(b"a")) as (url, _), pytest.raises(ForkError) as caught:
        get(url, 0.2)
    assert caught.value.reason is Reason.STALLED


@pytest.mark.parametrize(
    ("parts", "reason", "words"),
    [
        ([], Reason.UNREACHABLE, "hung up without an answer"),
        ([b"SSH-2.0\r\n"], Reason.BAD_RESPONSE, "not HTTP"),
        ([OK + b"Long: ", flood()], Reason.BAD_RESPONSE, "not HTTP"),
        ([OK + b"Content-Length: 9\r\n\r\n"], Reason.UNREACHABLE, "connection failed"),
        ([OK + b"Content-Length: 9\r\n\r\nshort"], Reason.UNREACHABLE, "cut short"),
        ([CHUNKED + b"9\r\nshort"], Reason.UNREACHABLE, "connection failed"),
        ([OK + b"Content-Length: 9999999999\r\n\r\n"], Reason.BAD_RESPONSE, "over the limit"),
        ([b"HTTP/1.1 302 Found\r\nLocation: /\r\n\r\n", flood()], Reason.BAD_RESPONSE, "over the limit"),
    ],
)
def test_a_broken_answer_is_named_whatever_the_caller_is_handling(parts, reason, words):
    try:
        raise TimeoutError
    except TimeoutError:
        with answering(*parts) as (url, _), pytest.raises(ForkError, match=words) as caught:
            get(url)
    assert caught.value.reason is reason


@pytest.mark.parametrize("code", [errno.ECONNRESET, errno.EPIPE])
def test_a_peer_that_dies_while_it_is_connected_to_is_unreachable(monkeypatch, code):
    def connect(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(resolver, "connect", connect)
    with pytest.raises(ForkError, match=os.strerror(code)) as caught:
        get("http://127.0.0.1:1")
    assert caught.value.reason is Reason.UNREACHABLE


def test_nothing_is_followed_decompressed_or_taken_from_netrc(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login a password b\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    packed = gzip.compress(bytes(2 << 20))
    with answering(b"HTTP/1.1 302 Found\r\nLocation: /\r\nContent-Encoding: gzip\r\n\r\n", packed) as (
        url,
        heard,
    ):
        response = get(url)
    assert (response.status, response.headers["location"], response.body) == (302, "/", packed)
    assert b"authorization" not in heard[0].lower()


def test_lines_come_as_they_arrive_and_an_abort_ends_them():
    with answering(CHUNKED, b"4\r\na\nb\r\r\n", b"3\r\nc\nd\r\n", hang_up=False) as (url, _):
        exchange = Exchange(url, Security(), 600)
        lines = exchange.lines("/", {}, 4)
        assert [next(lines), next(lines)] == [b"a\n", b"b\rc\n"]
        rest = threads.start("test", list, lines)
        exchange.abort()
        assert rest.result(20) == []


@pytest.mark.parametrize("begun", [False, True])
def test_an_abort_before_the_answer_ends_the_wait(begun):
    asked = threading.Event()
    with answering((asked.set() or b"" for _ in range(1)), hang_up=False) as (url, _):
        exchange = Exchange(url, Security(), 600)
        if not begun:
            exchange.abort()
        lines = threads.start("test", list, exchange.lines("/", {}, 4), expected=ForkError)
        if begun:
            assert asked.wait(20)
            exchange.abort()
        assert lines.exception(20).reason is Reason.STALLED
