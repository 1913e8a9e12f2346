"""A server on loopback that answers as S3, Google Cloud Storage and Azure do, and can fail."""

import base64
import functools
import hashlib
import json
import re
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, quote_plus, unquote, urlsplit
from xml.sax.saxutils import escape

from rfork.net.pacing import Pacer

BUCKET = "models"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        bucket, _, key = unquote(url.path).removeprefix("/account").lstrip("/").partition("/")
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        store.credentials.append(self.headers.get("Authorization") or query.get("sig"))
        if bucket != BUCKET:
            return self._answer(404, b"<Error><Code>NoSuchBucket</Code></Error>")
        if not key:
            return self._list(query)
        store.requests.append((key, self.headers["Range"]))
        fault = store.faults.pop(0) if store.faults else None
        if fault == "silence":
            return store.stopping.wait(60)
        if isinstance(fault, int):
            return self._answer(fault, b"")
        if (body := store.objects.get(key)) is None:
            return self._answer(404, b"")
        headers = {
            "ETag": f'"{store.etag(body)}"',
            "Last-Modified": formatdate(store.modified[key], usegmt=True),
        }
        if store.obeys_conditions and self.headers["If-Match"] not in (None, headers["ETag"]):
            return self._answer(412, b"")
        if not self.headers["Range"]:
            return self._answer(200, body, headers)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if start >= len(body):
            return self._answer(416, b"")
        part = memoryview(body)[start : last + 1]
        reader = re.findall(r"Credential=(\w+)", self.headers.get("Authorization", ""))
        if status := store.before_answer(*reader or [query.get("sig")], key, start, len(part)):
            return self._answer(status, b"")
        store.served.append(len(part))
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(body)}"
        self._answer(206, part, headers, cut=fault == "cut")

    do_HEAD = do_GET

    def do_POST(self):
        """Google's exchange of a signed claim for a token."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode())

    def _list(self, query):
        store, azure = self.server, "restype" in query
        after = bytes.fromhex(query.get("marker" if azure else "continuation-token", "")).decode()
        keys = sorted(
            key
            for key, body in store.objects.items()
            if key.startswith(query.get("prefix", "")) and key > after and body is not None
        )
        page = keys[: store.page_size]
        token = page[-1].encode().hex() if keys != page else ""
        if azure:
            blobs = "".join(map(self._blob, page))
            xml = f"<EnumerationResults><Blobs>{blobs}</Blobs><NextMarker>{token}</NextMarker></EnumerationResults>"
        else:
            encodes = query.get("encoding-type") == "url"
            xml = '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            xml += "".join(
                self._contents(key, quote_plus(key, "/") if encodes else escape(key)) for key in page
            )
            if encodes:
                xml += "<EncodingType>url</EncodingType>"
            if token:
                xml += (
                    f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
                )
            xml += "</ListBucketResult>"
        self._answer(200, xml.encode())

    def _contents(self, key, shown):
        store, body = self.server, self.server.objects[key]
        modified = datetime.fromtimestamp(store.modified[key] + store.listing_time_offset, UTC)
        return (
            f"<Contents><Key>{shown}</Key><LastModified>{modified:%Y-%m-%dT%H:%M:%S}.000Z</LastModified>"
            f'<ETag>"{store.etag(body)}"</ETag><Size>{len(body)}</Size></Contents>'
        )

    def _blob(self, key):
        store, body = self.server, self.server.objects[key]
        name = f"<Name>{escape(key)}" if key.isprintable() else f'<Name Encoded="true">{quote(key)}'
        modified = formatdate(store.modified[key] + store.listing_time_offset, usegmt=True)
        return (
            f"<Blob>{name}</Name><Properties><Last-Modified>{modified}</Last-Modified><Etag>{store.etag(body)}</Etag>"
            f"<Content-Length>{len(body)}</Content-Length><Content-Type/></Properties></Blob>"
        )

    def _answer(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body), "Connection": "close"}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


class Store(ThreadingHTTPServer):
    """Each of `faults` befalls one read, in turn: an HTTP status, "cut" or "silence"."""

    request_queue_size = 128

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.before_answer = lambda access_key, key, start, nbytes: None
        """It may take its time, and give an HTTP status to answer with instead."""
        # Each store's own: a shared one would compare all of an equal upload's bytes at every request.
        self.etag = functools.lru_cache(64)(lambda body: hashlib.md5(body).hexdigest())
        self.served = []
        """The size of each range."""
        self.objects = {}
        self.modified = defaultdict(lambda: 1_704_067_200)
        """Each key's time, in seconds. Changing an object leaves it alone."""
        self.listing_time_offset = 0
        self.page_size = 1000
        self.faults = []
        self.requests = []
        self.credentials = []
        self.obeys_conditions = True
        self.stopping = threading.Event()

    def limit_each_reader(self, bytes_a_second):
        """A reader is whoever has one AWS_ACCESS_KEY_ID, or one shared access signature."""
        pacers = defaultdict(lambda: Pacer(bytes_a_second))
        self.before_answer = lambda reader, _key, _start, nbytes: time.sleep(pacers[reader].delay(nbytes))

    def upload(self, folder, name="model", scheme="s3"):
        """Returns the model's URI."""
        self.objects |= {f"{name}/{file.name}": file.read_bytes() for file in folder.iterdir()}
        return f"{scheme}://{BUCKET}/{name}"

    @property
    def env(self):
        """Points every cloud's library here, with made-up credentials, so that none looks for real ones."""
        key = base64.b64encode(b"test").decode()
        return {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": self.url,
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=account;AccountKey={key};BlobEndpoint={self.url}/account;",
            "no_proxy": "*",
        }


@contextmanager
def running_store(host="127.0.0.1"):
    with Store(host) as store:
        threading.Thread(target=store.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield store
        finally:
            store.stopping.set()
            store.shutdown()
