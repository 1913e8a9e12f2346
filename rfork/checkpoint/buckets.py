"""Connecting to a bucket, with the endpoint and the credentials that vLLM's Run:ai streamer would use.

obstore moves the bytes. Each cloud's own library finds the credentials, since only it knows all their sources.
"""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from rfork.checkpoint.remote_file import REQUEST_TIMEOUTS

Bucket = S3Store | GCSStore | AzureStore

# boto3 renews what has less than 15 minutes left, so this never outlasts it.
_S3_CREDENTIALS_LIFE = timedelta(minutes=10)
_GCS_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]


def connect(scheme: str, name: str, prefix: str, timeout: float) -> Bucket:
    """`timeout` limits each silence. Retries are left to the caller. Raises whatever the libraries do."""
    client = {
        "allow_http": True,  # Only an endpoint that the user named can be plain.
        "connect_timeout": timedelta(seconds=timeout),
        "read_timeout": timedelta(seconds=timeout),
        "timeout": timedelta(seconds=timeout * REQUEST_TIMEOUTS),
    }
    options: dict[str, Any] = {"client_options": client, "retry_config": {"max_retries": 0}}
    if scheme == "gs":
        return GCSStore(name, **options, **_gcs_access())
    if scheme == "az":
        return AzureStore(name, **options, **_azure_access())
    if bundle := os.getenv("AWS_CA_BUNDLE"):
        client["root_certificate"] = Path(bundle).read_bytes()
    return S3Store(name, **options, **_s3_access(name, prefix, timeout))


def _s3_access(bucket: str, prefix: str, timeout: float) -> dict[str, Any]:
    """One request by boto3, which knows of profiles and follows a bucket to its region, shows where it is."""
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
        return access | {"skip_signature": True}
    scope = re.search(r"/\d{8}/([^/]+)/s3", str(sent[-1].headers.get("Authorization")))
    provider = Boto3CredentialProvider(session, ttl=_S3_CREDENTIALS_LIFE)
    return access | {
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
        return {"use_emulator": True}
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
