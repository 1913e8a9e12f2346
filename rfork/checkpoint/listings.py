"""Listing the objects under a prefix, whatever their keys are.

obstore's own listing fails as a whole if one key has `//`, a `.` or `..` segment or a control character.
"""

import base64
import hmac
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from email.utils import formatdate, parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

import requests

_AZURE_VERSION = "2023-11-03"
# XML cannot hold these, even as references. DEL stands in for them, and is a control character too.
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]|&#x0*1?[0-9a-fA-F];|&#0*(?:[12]?\d|3[01]);")


class ListedObject(NamedTuple):
    """`ListedObject` is one version of an object, as a listing shows it."""

    key: str
    size: int
    etag: str
    """Without quotes. Some stores give none."""
    modified: float
    """In seconds since 1970, or 0 if the store does not say."""


def list_s3(client: Any, bucket: str, prefix: str) -> Iterator[ListedObject]:
    """List an S3 bucket through a boto3 client, as vLLM does."""
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for item in page.get("Contents", ()):
            modified = item["LastModified"].timestamp() if "LastModified" in item else 0
            yield ListedObject(item["Key"], item["Size"], item.get("ETag", "").strip('"'), modified)


def list_gcs(url: str, access: Mapping[str, Any], timeout: float, prefix: str) -> Iterator[ListedObject]:
    """List a bucket of Google Cloud Storage through the XML API, whose ETags are the ones that reads are
    answered with.
    """
    query, headers = {"list-type": "2", "prefix": prefix}, _bearer(access)
    while True:
        page = _get_xml(url, query, headers, timeout)
        for item in page.iterfind("{*}Contents"):
            modified = datetime.fromisoformat(_text(item, "LastModified")).timestamp()
            yield ListedObject(
                _text(item, "Key"), int(_text(item, "Size")), _text(item, "ETag").strip('"'), modified
            )
        if not (token := _text(page, "NextContinuationToken")):
            return
        query["continuation-token"] = token


def list_azure(url: str, access: Mapping[str, Any], timeout: float, prefix: str) -> Iterator[ListedObject]:
    """List an Azure container through List Blobs. `access` holds the arguments of obstore's AzureStore."""
    query = {"restype": "container", "comp": "list"} | ({"prefix": prefix} if prefix else {})
    while True:
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": _AZURE_VERSION}
        headers |= _shared_key(url, query, headers, access) if "account_key" in access else _bearer(access)
        page = _get_xml(f"{url}?{access.get('sas_key', '')}", query, headers, timeout)
        for item in page.iterfind("Blobs/Blob"):
            if _text(item, "ResourceType") != "directory":
                is_encoded = item.find("Name[@Encoded='true']") is not None
                yield ListedObject(
                    unquote(_text(item, "Name")) if is_encoded else _text(item, "Name"),
                    int(_text(item, "Content-Length")),
                    _text(item, "Etag").strip('"'),
                    parsedate_to_datetime(_text(item, "Last-Modified")).timestamp(),
                )
        if not (marker := _text(page, "NextMarker")):
            return
        query["marker"] = marker


def _bearer(access: Mapping[str, Any]) -> dict[str, str]:
    provider = access.get("credential_provider")
    return {"Authorization": f"Bearer {provider()['token']}"} if provider else {}


def _shared_key(
    url: str, query: Mapping[str, str], headers: Mapping[str, str], access: Mapping[str, Any]
) -> dict[str, str]:
    """Azure's Shared Key authorization, for a GET that has none of the 11 standard headers that it covers."""
    account = access["account_name"]
    lines = [
        "GET" + "\n" * 11,
        *(f"{name}:{value}" for name, value in sorted(headers.items())),
        f"/{account}{urlsplit(url).path}",
        *(f"{name}:{value}" for name, value in sorted(query.items())),
    ]
    signature = hmac.digest(base64.b64decode(access["account_key"]), "\n".join(lines).encode(), "sha256")
    return {"Authorization": f"SharedKey {account}:{base64.b64encode(signature).decode()}"}


def _get_xml(
    url: str, query: Mapping[str, str], headers: dict[str, str], timeout: float
) -> ElementTree.Element:
    encoded = urlencode(query, quote_via=quote)
    # An `auth` of our own keeps requests from using ~/.netrc.
    answer = requests.get(url, encoded, headers=headers, timeout=timeout, auth=lambda request: request)
    answer.raise_for_status()
    return ElementTree.fromstring(_CONTROL.sub(b"\x7f", answer.content))


def _text(element: ElementTree.Element, tag: str) -> str:
    return element.findtext(f".//{{*}}{tag}") or ""
