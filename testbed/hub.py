"""A stand-in for the Hugging Face Hub and its CDN, on loopback.

As on the real Hub, `/resolve/` sends a small file's reader on with a relative 307, and a large file's with a 302
to a signed URL of another host. That URL expires, and serves only one range if the request had a `Range`.
"""

import functools
import hashlib
import hmac
import json
import math
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

MODEL = "acme/tiny"
COMMIT = "c0ffee" + "0" * 34

_ROUTES = {
    "tree": re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)(?:/(.*))?"),
    "info": re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()"),
    "small": re.compile(r"/api/resolve-cache/models/([^/]+/[^/]+)/([^/]+)/(.+)"),
    "resolve": re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)"),
}
_IN_LFS = (".safetensors", ".bin", ".pt", ".model")


class Request(NamedTuple):
    """What the Hub or its CDN was asked."""

    route: str | None
    """One of `info`, `tree`, `resolve`, `small` and `cdn`."""
    method: str
    range: str | None
    authorization: str | None


@functools.lru_cache(16)
def _version(path, _stamp):
    body = path.read_bytes()
    return (
        body,
        hashlib.sha256(body).hexdigest(),
        hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest(),
    )


def _read(path):
    """Its bytes, their SHA-256 and git's name for them. Only large files are remembered."""
    stat = path.stat()
    return (_version if stat.st_size > 64 << 20 else _version.__wrapped__)(
        path, (stat.st_ino, stat.st_ctime_ns)
    )


def _signature(*fields):
    return hmac.new(b"the CDN's key", json.dumps(fields).encode(), "sha256").hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.hub = hub = self.server.hub
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        found = ((route, match) for route, form in _ROUTES.items() if (match := form.fullmatch(url.path)))
        route, match = next(found, (None, None)) if self.server is hub else ("cdn", None)
        request = Request(route, self.command, self.headers["Range"], self.headers["Authorization"])
        hub.requests.append(f"{self.command} {url.path}")
        hub.log.append(request)
        self.fault, headers = (hub.outage, {}) if hub.outage else hub.fault_for(request)
        if self.fault == "silent":
            hub.closing.wait(120)
        elif isinstance(self.fault, int):
            self._answer(self.fault, b"", headers)
        elif self.fault != "drop":
            hub.closing.wait(hub.delay)
            self._serve_signed(url.path) if route == "cdn" else self._serve(route, match)

    do_HEAD = do_GET

    def _serve(self, route, match):
        hub = self.hub
        is_public = route in ("info", "tree")
        if hub.token and not is_public and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if not match or match[1] not in hub.revisions:
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.revisions[match[1]].get(unquote(match[2] or "main"))):
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        serve = {"info": self._describe, "tree": self._list, "resolve": self._resolve, "small": self._send}
        return serve[route](match[1], commit, unquote(match[3] or ""))

    def _resolve(self, repository, commit, name):
        hub, path = self.hub, self.hub.folders[commit] / name
        if not (hub.redirects and path.is_file()):
            return self._send(repository, commit, name)
        body, sha256, blob = _read(path)
        headers = {"X-Repo-Commit": commit, "Accept-Ranges": "bytes"}
        if path.suffix not in _IN_LFS:
            location = f"/api/resolve-cache/models/{repository}/{commit}/{quote(name)}?etag=%22{blob}%22"
            return self._answer(307, b"Moved", headers | {"Location": location, "X-Linked-ETag": f'"{blob}"'})
        signed = f"/xet-bridge/{commit}/{sha256}/{quote(name)}"
        policy = {"Expires": str(time.time() + hub.url_seconds), "Range": self.headers.get("Range", "any")}
        query = urlencode(policy | {"Signature": _signature(signed, *policy.values(), hub.key_number)})
        headers |= {"X-Linked-ETag": f'"{sha256}"', "X-Linked-Size": len(body)} | hub.in_xet.get(name, {})
        return self._answer(302, b"Found", headers | {"Location": f"{hub.cdn.url}{signed}?{query}"})

    def _serve_signed(self, path):
        expires, allowed = self.query.get("Expires"), self.query.get("Range")
        if self.query.get("Signature") != _signature(path, expires, allowed, self.hub.key_number):
            return self._answer(403, b"Auth failed: invalid signature", {})
        if time.time() > float(expires):
            return self._answer(403, b"Auth failed: expired", {})
        if allowed not in ("any", self.headers["Range"]):
            return self._answer(403, b"Auth failed: invalid range", {})
        commit, sha256, name = unquote(path).split("/", 4)[2:]
        if not (file := self.hub.folders[commit] / name).is_file() or (version := _read(file))[1] != sha256:
            return self._answer(404, b"", {})
        return self._send_bytes(name, version[0], {"ETag": f'"{sha256[::-1]}"'})  # Xet has its own hash.

    def _send(self, _repository, commit, name):
        headers = {"X-Repo-Commit": commit}
        if not (path := self.hub.folders[commit] / name).is_file():
            return self._answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        body, sha256, blob = _read(path)
        etag = sha256 if path.suffix in _IN_LFS else blob
        return self._send_bytes(name, body, headers | {"ETag": f'"{etag}"'})

    def _send_bytes(self, name, body, headers):
        hub, wanted = self.hub, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and hub.serves_ranges:
            start, end = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
            if start > end:
                return self._answer(416, b"", {"Content-Range": f"bytes */{len(body)}"})
            hub.ranges.append((name, start, end + 1))
            if start > 8:  # Past the header.
                hub.lets_weights_through.wait(60)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(body)}"
            return self._answer(206, memoryview(body)[start : end + 1], headers)
        if self.command == "GET" and name.endswith(".safetensors"):
            hub.downloads.append(name)
            hub.lets_weights_through.wait(60)
        elif self.command == "GET":
            hub.small_downloads.append(name)
        return self._answer(200, body, headers)

    def _describe(self, repository, commit, _name):
        folder, siblings = self.hub.folders[commit], []
        for path in filter(lambda path: path.is_file(), sorted(folder.rglob("*"))):
            (body, sha256, blob), details = _read(path), {}
            if "blobs" in self.query and self.hub.gives_sizes:
                details = {"size": len(body), "blobId": blob}
                if path.suffix in _IN_LFS:
                    details["lfs"] = {"size": len(body), "sha256": sha256, "pointerSize": 130}
            siblings.append({"rfilename": str(path.relative_to(folder))} | details)
        self._answer(200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode(), {})

    def _list(self, _repository, commit, name):
        hub, root, entries, headers = self.hub, self.hub.folders[commit], [], {}
        if not (root / name).is_dir():
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        paths = sorted(
            (root / name).glob("**/*" if self.query.get("recursive", "").lower() == "true" else "*")
        )
        start = int(self.query.get("cursor", 0))
        for path in paths[start : start + hub.page_size]:
            entry = {"type": "directory", "oid": commit, "size": 0, "path": str(path.relative_to(root))}
            if path.is_file():
                body, sha256, blob = _read(path)
                entry |= {"type": "file", "oid": blob, "size": len(body)}
                if path.suffix in _IN_LFS:
                    entry["lfs"] = {"size": len(body), "oid": sha256, "pointerSize": 130}
            entries.append(entry)
        if start + hub.page_size < len(paths):
            query = urlencode(self.query | {"cursor": start + hub.page_size})
            headers["Link"] = f'<{hub.url}{urlsplit(self.path).path}?{query}>; rel="next"'
        return self._answer(200, json.dumps(entries).encode(), headers)

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # Tests kill readers.
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: (len(body) + 1) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, hub, host):
        super().__init__((host, 0), _Handler)
        self.hub, self.url = hub, f"http://{host}:{self.server_port}"


class Hub(_Server):
    """It begins with `folder` as MODEL, at COMMIT, which `main` and `v2` mean.

    A fault is an HTTP status, "silent", "drop" (the connection) or "cut" (half of the body is sent).
    """

    def __init__(self, folder, host="127.0.0.1"):
        super().__init__(self, host)
        self.cdn = _Server(self, "127.0.0.2" if host == "127.0.0.1" else host)
        self.folders, self.revisions = {}, {}
        self.requests, self.downloads, self.small_downloads, self.ranges = [], [], [], []
        self.log = []
        """Each `Request`."""
        self.outage = None
        """A fault that befalls every request. After `running_hub`, connections are refused."""
        self.delay = 0
        """Seconds before each answer."""
        self.token = None
        """If set, every repository is gated: anyone may list its files, but not read them."""
        self.url_seconds, self.key_number = 3600, 0
        """How long a signed URL lasts. Another key number ends all that were given out."""
        self.in_xet = {}
        """By a file's name, the headers that send `hf_xet` to `testbed.xet` for it."""
        self.page_size = 3
        self.redirects = self.serves_ranges = self.gives_sizes = True
        """Some mirrors do not."""
        self.closing = threading.Event()
        self.lets_weights_through = threading.Event()
        self.lets_weights_through.set()
        self._troubles, self._lock = [], threading.Lock()
        self.push(folder, COMMIT, refs=("main", "v2"))

    def push(self, folder, commit, repository=MODEL, refs=("main",)):
        for weights in folder.glob("*.safetensors"):
            _read(weights)  # Hashed while a client waits, a real model would make the hub seem down.
        self.folders[commit] = folder
        self.revisions.setdefault(repository, {}).update(dict.fromkeys((commit, *refs), commit))

    def fail(self, fault, *, seconds=math.inf, times=math.inf, on=None, after=0, header=None):
        """Answer requests with a fault, for so many `seconds` from the first, or so many `times`.

        Only the routes `on` fail, if any are named, and only `after` so many requests to them. With a `header`,
        which is "Retry-After" or "RateLimit", the answer says how many seconds are left.
        """
        routes, ends_at = (on,) if isinstance(on, str) else on, None

        def trouble(request):
            nonlocal after, times, ends_at
            if (routes and request.route not in routes) or (after := after - 1) >= 0:
                return None
            ends_at = ends_at or time.monotonic() + seconds
            if (left := ends_at - time.monotonic()) <= 0 or (times := times - 1) < 0:
                return None
            form = '"resolvers";r=0;t={}' if header == "RateLimit" else "{}"
            return fault, {header: form.format(math.ceil(left))} if header else {}

        self._troubles.append(trouble)

    def fault_for(self, request):
        """The fault that befalls this request, if any, and its headers."""
        with self._lock:
            return next(filter(None, (trouble(request) for trouble in self._troubles)), (None, {}))

    def env(self, home, *, offline=False):
        """For a process that has its cache in `home`, and knows of no other hub."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_XET_CACHE": str(home / "xet"),
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_DOWNLOAD_TIMEOUT": "10",
            "no_proxy": "*",
        }


def hub_constants(env):
    """What huggingface_hub would make of `Hub.env`, had it not been imported already."""
    return {
        "ENDPOINT": env["HF_ENDPOINT"],
        "HF_HUB_CACHE": env["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": env["HF_HUB_OFFLINE"] == "1",
        "HF_HUB_ETAG_TIMEOUT": 10,
        "HF_HUB_DOWNLOAD_TIMEOUT": 10,
        "HUGGINGFACE_CO_URL_TEMPLATE": env["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}",
    }


def at_the_hub(env, xet=False):
    """The options of an `Instance`, which has imported huggingface_hub before it gets `Hub.env`."""

    def prepare():
        from huggingface_hub import constants, hf_api
        from transformers import dynamic_module_utils

        vars(constants).update(hub_constants(env), HF_HUB_DISABLE_XET=not xet)
        hf_api.api.endpoint = constants.ENDPOINT
        dynamic_module_utils.HF_MODULES_CACHE = f"{env['HF_HOME']}/modules"

    return {"env": env, "prepare": prepare}


@contextmanager
def running_hub(folder, host="127.0.0.1"):
    with Hub(folder, host) as hub, hub.cdn:
        for server in (hub, hub.cdn):
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.lets_weights_through.set()
            hub.closing.set()
            hub.shutdown()
            hub.cdn.shutdown()


@contextmanager
def hub_for_this_process(folder, home, monkeypatch):
    """A running Hub that this process uses, with its cache in `home`. rfork's pauses and patience are short."""
    from huggingface_hub import constants

    from rfork.checkpoint.hub import requests as hub_requests

    with running_hub(folder) as hub:
        for name, value in hub_constants(hub.env(home)).items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            monkeypatch.setattr(constants, name, 1)
        for name in ("_FIRST_PAUSE_SECONDS", "_LEAST_SECONDS", "_down_until"):
            monkeypatch.setattr(hub_requests, name, 0)
        monkeypatch.setenv("no_proxy", "*")
        yield hub
