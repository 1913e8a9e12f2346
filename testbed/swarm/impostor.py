"""Servers that answer as no real seed would."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from rfork.payload.manifest import fingerprint_of
from rfork.protocol.messages import MANIFEST_ROUTE, STATUS_ROUTE, WATCH_ROUTE


@contextmanager
def silent_listener():
    """The kernel accepts connections for it, and nothing ever answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def http_server(answer):
    """`answer(method, route, query)` gives a status and a body: bytes, or an iterable of them."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlsplit(self.path)
            status, body = answer(self.command, parts.path, dict(parse_qsl(parts.query)))
            with suppress(OSError, http.client.HTTPException):
                self.send_response(status)
                if isinstance(body, bytes):
                    self.send_header("Content-Length", str(len(body)))
                    body = [body]
                self.end_headers()
                for piece in body:
                    self.wfile.write(piece)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def trickle(piece=b" "):
    while True:
        yield piece
        time.sleep(0.05)


def flood():
    while True:
        yield b" " * (1 << 20)


class Tampering:
    """An `answer` that passes requests on to a real seed. Replace `status`, `manifest` or `event` to lie."""

    def __init__(self, seed_url):
        self._address = urlsplit(seed_url).netloc
        self.status = json.loads(b"".join(self._lines("GET", STATUS_ROUTE, {})))
        self._real = {"fingerprint": self.status["offers"][0]["fingerprint"]}
        self.manifest = b"".join(self._lines("GET", MANIFEST_ROUTE, self._real))
        self.event = lambda event: event

    def vouch_for(self, manifest):
        """Serve this manifest under a fingerprint and a size that match it."""
        self.manifest = manifest
        self.status["offers"][0]["fingerprint"] = fingerprint_of(manifest)
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            self.status["offers"][0]["bytes"] = sum(json.loads(manifest)["storages"]["nbytes"])

    def __call__(self, method, route, query):
        if route == STATUS_ROUTE:
            return 200, _encoded(self.status)
        if route == MANIFEST_ROUTE:
            return 200, self.manifest
        if route == WATCH_ROUTE:
            return 200, self._events(query | self._real)
        return 200, b"".join(self._lines(method, route, query))

    def _events(self, query):
        for line in self._lines("GET", WATCH_ROUTE, query):
            event = _encoded(self.event(json.loads(line)))
            yield from [event + b"\n"] if isinstance(event, bytes) else event

    def _lines(self, method, route, query):
        with closing(http.client.HTTPConnection(self._address, timeout=30)) as connection:
            connection.request(method, f"{route}?{urlencode(query)}")
            with connection.getresponse() as response:
                yield from response


def _encoded(message):
    return json.dumps(message).encode() if isinstance(message, dict) else message
