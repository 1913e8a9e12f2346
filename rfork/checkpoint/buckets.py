"""Connecting to a bucket, with the endpoint and the credentials that vLLM's Run:ai streamer would use.

obstore moves the bytes. Each cloud's own library finds the credentials, since only it knows all their sources.
"""

import os
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from obstore.store import AzureStore, GCSStore, S3Store

from rfork.checkpoint.listings import ListedObject, list_azure, list_gcs, list_s3
from rfork.checkpoint.ranges import REQUEST_TIMEOUTS

# boto3 renews what has less than 15 minutes left, so this never outlasts it.
_S3_CREDENTIALS_LIFE = timedelta(minutes=10)
_GCS_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]
_GCS_URL = "https://storage.googleapis.com"
# What UseDevelopmentStorage=true stands for, in Azure's documentation. The key is public.
_AZURITE = {
    "account_name": "devstoreaccount1",
    "account_key": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==",
    "endpoint": "http://127.0.0.1:10000/devstoreaccount1",
}


class Bucket(NamedTuple):
    """`Bucket` is one bucket or container at one endpoint."""

    url: str
    store: S3Store | GCSStore | AzureStore
    list: Callable[[str], Iterator[ListedObject]]
    """The objects whose keys begin with a prefix."""


def connect(scheme: str, name: str, prefix: str, timeout: float) -> Bucket:
    """Open a client for the bucket.

    `timeout` limits each silence. Retries are left to the caller. It raises whatever the libraries do.
    """
    client = {
        "allow_http": True,  # Only an endpoint that the user named can be plain.
        "connect_timeout": timedelta(seconds=timeout),
        "read_timeout": timedelta(seconds=timeout),
        "timeout": timedelta(seconds=timeout * REQUEST_TIMEOUTS),
    }
    options: dict[str, Any] = {"client_options": client, "retry_config": {"max_retries": 0}}
    if scheme == "gs":
        access = _gcs_access()
        url = f"{access.get('base_url', _GCS_URL)}/{name}"
        return Bucket(url, GCSStore(name, **options, **access), partial(list_gcs, url, access, timeout))
    if scheme == "az":
        access = _azure_access()
        url = f"{access['endpoint']}/{name}"
        return Bucket(url, AzureStore(name, **options, **access), partial(list_azure, url, access, timeout))
    if bundle := os.getenv("AWS_CA_BUNDLE"):
        client["root_certificate"] = Path(bundle).read_bytes()
    s3, access = _s3_access(name, prefix, timeout)
    return Bucket(access["endpoint"], S3Store(name, **options, **access), partial(list_s3, s3, name))


def _s3_access(bucket: str, prefix: str, timeout: float) -> tuple[Any, dict[str, Any]]:
    """A boto3 client and obstore's arguments.

    One request by boto3, which knows of profiles and follows a bucket to its region, shows where it is.
    """
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from obstore.auth.boto3 import Boto3CredentialProvider

    unsigned = os.getenv("RUNAI_STREAMER_S3_UNSIGNED") == "1"
    by_path = os.getenv("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING") == "0"
    endpoint = os.getenv("AWS_ENDPOINT_URL") or os.getenv("RUNAI_STREAMER_S3_ENDPOINT") or None
    session = boto3.Session()
    client = session.client(
        "s3",
        endpoint_url=f"https://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
        config=Config(
            signature_version=UNSIGNED if unsigned else None,
            s3={"addressing_style": "path"} if by_path else None,
            connect_timeout=timeout,
            read_timeout=timeout,
            retries={"max_attempts": 2},
        ),
    )
    sent: list[Any] = []
    client.meta.events.register("before-send.s3", lambda request, **_: sent.append(request))
    client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
    url = sent[-1].url.partition("?")[0].rstrip("/")
    # In this style obstore takes the endpoint to be the bucket's own URL. Unless both keys are given, the
    # environment's value of the other wins.
    access = {"endpoint": url, "aws_endpoint_url_s3": url, "virtual_hosted_style_request": True}
    if unsigned:
        return client, access | {"skip_signature": True}
    scope = re.search(r"/\d{8}/([^/]+)/s3", str(sent[-1].headers.get("Authorization")))
    provider = Boto3CredentialProvider(session, ttl=_S3_CREDENTIALS_LIFE)
    return client, access | {
        "region": scope[1] if scope else client.meta.region_name,
        "credential_provider": provider,
    }


def _gcs_access() -> dict[str, Any]:
    emulator = os.getenv("STORAGE_EMULATOR_HOST")
    access: dict[str, Any] = {"base_url": emulator.rstrip("/")} if emulator else {}
    key_file = os.getenv("RUNAI_STREAMER_GCS_CREDENTIAL_FILE")
    anonymous = os.getenv("RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS", "").lower() in ("1", "true")
    if anonymous or (emulator and not key_file):
        return access | {"skip_signature": True}
    from google.auth import default, load_credentials_from_file
    from obstore.auth.google import GoogleCredentialProvider

    credentials, _ = load_credentials_from_file(key_file, _GCS_SCOPES) if key_file else default(_GCS_SCOPES)
    return access | {"credential_provider": GoogleCredentialProvider(credentials)}


def _azure_access() -> dict[str, Any]:
    text = os.getenv("AZURE_STORAGE_CONNECTION_STRING", "")
    given = {
        key.strip().lower(): value for key, _, value in (part.partition("=") for part in text.split(";"))
    }

    def field(key: str, variable: str, default: str = "") -> str:
        return (given.get(key) if text else os.getenv(f"AZURE_STORAGE_{variable}")) or default

    if given.get("usedevelopmentstorage", "").lower() == "true":
        return _AZURITE
    account = field("accountname", "ACCOUNT_NAME")
    if not (account or given.get("blobendpoint")):
        raise ValueError(
            "set AZURE_STORAGE_ACCOUNT_NAME, or an AZURE_STORAGE_CONNECTION_STRING with an account"
        )
    suffix = os.getenv("AZURE_STORAGE_ENDPOINT_SUFFIX", "blob.core.windows.net")
    if text:
        suffix = f"blob.{given.get('endpointsuffix', 'core.windows.net')}"
    endpoint = (
        given.get("blobendpoint") or f"{given.get('defaultendpointsprotocol', 'https')}://{account}.{suffix}"
    )
    access = {"account_name": account or "unnamed", "endpoint": endpoint.rstrip("/")}
    if token := field("sharedaccesssignature", "SAS_TOKEN"):
        return access | {"sas_key": token.lstrip("?")}
    if key := field("accountkey", "ACCOUNT_KEY"):
        return access | {"account_key": key}
    if text:
        return access | {"skip_signature": True}
    from obstore.auth.azure import AzureCredentialProvider

    return access | {"credential_provider": AzureCredentialProvider()}
