"""A stand-in for the Hub's Xet storage, from which the real `hf_xet` downloads.

A file is a list of terms, and each term is a xorb: up to 64 MiB of chunks, each with a header. Here none is
compressed or shared, which is the least work for the client.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import hf_xet

_CHUNK, _XORB = 64 << 10, 32 << 20


def _stored(chunk):
    size = len(chunk).to_bytes(3, "little")
    return b"\0" + size + b"\0" + size + chunk  # A version, a length, no compression, and the length again.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        xet, (*_, kind, name) = self.server, self.path.partition("?")[0].split("/")
        first, last = map(int, re.findall(r"\d+", self.headers["Range"] or "") or (0, 1 << 60))
        if name == "token":
            expires = int(time.time()) + 3600
            told = {"X-Xet-Cas-Url": xet.url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": expires}
            return self._answer(
                200, json.dumps({"casUrl": xet.url, "accessToken": "t", "exp": expires}).encode(), told
            )
        if kind == "xorbs":
            xet.sent += len(part := memoryview(xet.xorbs[name])[first : last + 1])
            return self._answer(206, part, {"Content-Range": f"bytes {first}-{last}/{len(xet.xorbs[name])}"})
        if not self.path.startswith("/v1/reconstructions/"):
            return self._answer(404, b"")
        terms = [term for term in xet.files[name] if term[0] <= last and first < term[0] + term[1]]
        return self._answer(200, xet.reconstruction(terms, first)) if terms else self._answer(416, b"")

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Xet(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.files, self.xorbs, self.sent = f"http://127.0.0.1:{self.server_port}", {}, {}, 0

    def add(self, path):
        """Gives the headers with which the Hub sends a client here for this file."""
        body, (info,) = path.read_bytes(), hf_xet.hash_files([str(path)])
        self.files[info.hash] = terms = []
        for start in range(0, len(body), _XORB):
            part, name = (
                body[start : start + _XORB],
                hashlib.sha256(f"{info.hash} {start}".encode()).hexdigest(),
            )
            self.xorbs[name] = b"".join(_stored(part[at : at + _CHUNK]) for at in range(0, len(part), _CHUNK))
            terms.append((start, len(part), name))
        return {"X-Xet-Hash": info.hash, "X-Xet-Refresh-Route": f"{self.url}/api/token"}

    def reconstruction(self, terms, first):
        answer = {"offset_into_first_range": first - terms[0][0], "terms": [], "fetch_info": {}}
        for _, nbytes, name in terms:
            chunks, stored = (
                {"start": 0, "end": -(-nbytes // _CHUNK)},
                {"start": 0, "end": len(self.xorbs[name]) - 1},
            )
            answer["terms"].append({"hash": name, "unpacked_length": nbytes, "range": chunks})
            answer["fetch_info"][name] = [
                {"range": chunks, "url": f"{self.url}/xorbs/{name}", "url_range": stored}
            ]
        return json.dumps(answer).encode()


@contextmanager
def running_xet():
    with Xet() as xet:
        threading.Thread(target=xet.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield xet
        finally:
            xet.shutdown()
