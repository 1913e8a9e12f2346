"""A stand-in for the Hugging Face Hub, on loopback."""

import functools
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "acme/tiny"
COMMIT = "c0ffee" + "0" * 34

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+).*)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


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


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(f"{self.command} {path}")
        if hub.outage == "silent":
            return hub.closing.wait(120)
        if hub.outage:
            return self._answer(hub.outage, b"", {})
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match[1] not in hub.revisions:
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.revisions[match[1]].get(unquote(match[3] or "main"))):
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if match[2] == "resolve":
            return self._send_file(commit, unquote(match[4]))
        return self._list(match[1], commit, as_tree=match[2] == "tree")

    do_HEAD = do_GET

    def _send_file(self, commit, name):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if not (path := hub.folders[commit] / name).is_file():
            return self._answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        body, sha256, _ = _read(path)
        headers["ETag"] = f'"{sha256}"'
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
            hub.ranges.append((name, start, end + 1))
            if start > 8:  # Past the header.
                hub.lets_weights_through.wait(60)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(body)}"
            return self._answer(206, body[start : end + 1], headers)
        if self.command == "GET" and name.endswith(".safetensors"):
            hub.downloads.append(name)
            hub.lets_weights_through.wait(60)
        elif self.command == "GET":
            hub.small_downloads.append(name)
        return self._answer(200, body, headers)

    def _list(self, repository, commit, as_tree):
        files, folder = [], self.server.folders[commit]
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            (body, sha256, blob), name = _read(file), str(file.relative_to(folder))
            entry = {"type": "file", "size": len(body), "oid": blob, "blobId": blob}
            if file.suffix == ".safetensors":
                entry["lfs"] = {"size": len(body), "sha256": sha256, "oid": sha256, "pointerSize": 130}
            files.append(entry | {"rfilename": name, "path": name})
        answer = files if as_tree else {"id": repository, "sha": commit, "siblings": files}
        self._answer(200, json.dumps(answer).encode(), {})

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # Tests kill readers.
                self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """It begins with `folder` as MODEL, at COMMIT, which `main` and `v2` mean."""

    request_queue_size = 128

    def __init__(self, folder, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.folders, self.revisions = {}, {}
        self.requests, self.downloads, self.small_downloads, self.ranges = [], [], [], []
        self.outage = None
        """A status that answers every request, or "silent". After `running_hub`, connections are refused."""
        self.closing = threading.Event()
        self.lets_weights_through = threading.Event()
        self.lets_weights_through.set()
        self.push(folder, COMMIT, refs=("main", "v2"))

    def push(self, folder, commit, repository=MODEL, refs=("main",)):
        for weights in folder.glob("*.safetensors"):
            _read(weights)  # Hashed while a client waits, a real model would make the hub seem down.
        self.folders[commit] = folder
        self.revisions.setdefault(repository, {}).update(dict.fromkeys((commit, *refs), commit))

    def env(self, home, *, offline=False):
        """For a process that has its cache in `home`, and knows of no other hub."""
        return {
            "HF_ENDPOINT": "http://{}:{}".format(*self.server_address),
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "*",
        }


def at_the_hub(env):
    """The options of an `Instance`, which has imported huggingface_hub before it gets `Hub.env`."""

    def prepare():
        from huggingface_hub import constants
        from transformers import dynamic_module_utils

        constants.ENDPOINT, constants.HF_HUB_CACHE = env["HF_ENDPOINT"], env["HF_HUB_CACHE"]
        constants.HF_HUB_OFFLINE = env["HF_HUB_OFFLINE"] == "1"
        constants.HUGGINGFACE_CO_URL_TEMPLATE = (
            constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        )
        dynamic_module_utils.HF_MODULES_CACHE = f"{env['HF_HOME']}/modules"

    return {"env": env, "prepare": prepare}


@contextmanager
def running_hub(folder, host="127.0.0.1"):
    with Hub(folder, host) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.lets_weights_through.set()
            hub.closing.set()
            hub.shutdown()
