"""A stand-in for the Hugging Face Hub, on loopback, with one model."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL = "acme/tiny"
COMMIT = "c0ffee" + "0" * 34
_REVISIONS = ("main", "v2", COMMIT)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if MODEL not in path:
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/"):
            return self._list(path.removeprefix(f"/api/models/{MODEL}").split("/")[1:])
        name = path.partition("/resolve/")[2].partition("/")[2]
        if not (hub.folder / name).is_file():
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        body = (hub.folder / name).read_bytes()
        if self.command == "GET" and name.endswith(".safetensors"):
            hub.downloads.append(name)
            hub.lets_weights_through.wait(60)
        self._answer(200, body, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'})

    do_HEAD = do_GET

    def _list(self, parts):
        if parts and parts[1] not in _REVISIONS:
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = []
        for file in self.server.folder.iterdir():
            body = file.read_bytes()
            entry = {"type": "file", "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            if file.suffix == ".safetensors":
                sha256 = hashlib.sha256(body).hexdigest()
                entry["lfs"] = {"size": len(body), "sha256": sha256, "oid": sha256, "pointerSize": 130}
            files.append(entry | {"rfilename": file.name, "path": file.name})
        answer = files if parts[:1] == ["tree"] else {"id": MODEL, "sha": COMMIT, "siblings": files}
        self._answer(200, json.dumps(answer).encode(), {})

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.downloads = []
        self.lets_weights_through = threading.Event()
        self.lets_weights_through.set()

    def env(self, home):
        """For a process that has its cache in `home`, and knows of no other hub."""
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "*",
        }


@contextmanager
def running_hub(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.lets_weights_through.set()
            hub.shutdown()
