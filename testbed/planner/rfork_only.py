"""A planner with RFork's routes alone, written from their description. Its leases never expire.

As vllm-ascend's does, it keeps one key for each address and rank, and lends the seed whose heartbeat is oldest.
"""

import threading
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ADDRESS = ("SEED_IP", "SEED_PORT", "SEED_RANK")


class RforkOnlyPlanner:
    def __init__(self, older):
        self.url = None
        self.seeds = {}
        """(key, ip, port, rank) to its reference count."""
        self.leases = {}
        """User id to seed."""
        self.requests = Counter()
        self.failures = Counter()
        """Set a route's count to have it answer 500 that many times."""
        self.lock = threading.Lock()
        """Hold it to make every route but /healthz hang."""
        self.routes = {
            "POST /add_seed": (self._add, ("SEED_KEY", *_ADDRESS, "SEED_REFCNT")),
            "GET /get_seed": (self._get, ("SEED_KEY",)),
            "POST /put_seed": (self._put, (*_ADDRESS, "USER_ID")),
        }
        if not older:
            self.routes["POST /renew_seed_lease"] = self._renew, (*_ADDRESS, "USER_ID")
            self.routes["POST /remove_seed"] = self._remove, ("SEED_KEY", *_ADDRESS)

    def answer(self, method, path, headers):
        if f"{method} {path}" not in self.routes:
            return (200 if path == "/healthz" else 404), {}
        handler, names = self.routes[f"{method} {path}"]
        with self.lock:
            self.requests[path] += 1
            if self.failures[path] > 0:
                self.failures[path] -= 1
                return 500, {}
            values = [headers.get(name) for name in names]
            return handler(*values) if all(values) else (400, {})

    def _add(self, key, ip, port, rank, references):
        self.seeds = {seed: count for seed, count in self.seeds.items() if seed[1:] != (ip, port, rank)}
        self.seeds[key, ip, port, rank] = int(references)
        return 200, {}

    def _get(self, key):
        for seed in self.seeds:
            if seed[0] == key and seed not in self.leases.values():
                user = uuid.uuid4().hex
                self.leases[user] = seed
                return 200, dict(zip(_ADDRESS, seed[1:], strict=True), USER_ID=user)
        return 404, {}

    def _renew(self, ip, port, rank, user):
        return (200 if self.leases.get(user, ())[1:] == (ip, port, rank) else 404), {}

    def _put(self, ip, port, rank, user):
        status, _ = self._renew(ip, port, rank, user)
        if status == 200:
            del self.leases[user]
        return status, {}

    def _remove(self, *seed):
        if self.seeds.pop(seed, None) is None:
            return 404, {}
        return (409 if seed in self.leases.values() else 200), {}


@contextmanager
def rfork_only_planner(older=False):
    """`older` leaves out /renew_seed_lease and /remove_seed."""
    planner = RforkOnlyPlanner(older)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers = planner.answer(self.command, self.path, self.headers)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": "0"}).items():
                    self.send_header(name, value)
                self.end_headers()

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        planner.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield planner
        finally:
            server.shutdown()
