"""The objects of a model in S3, Google Cloud Storage or Azure, named by their ETags."""

import os
from urllib.parse import urlsplit

from rfork.checkpoint.files import File, Files
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError
from rfork.threads import within

OBJECT_STORE_SCHEMES = ("s3://", "gs://", "az://")


def list_objects(uri: str, timeout: float) -> Files:
    """All under `uri`. Raises CheckpointError."""
    parts = urlsplit(uri)
    prefix = f"{parts.path.strip('/')}/".lstrip("/")
    try:
        # The SDKs retry for minutes.
        answer = within(timeout, lambda _: _LISTERS[parts.scheme](parts.netloc, prefix))
    except Exception as error:  # Each SDK has a tree of its own, and may be missing.
        why = error.detail if isinstance(error, ForkError) else repr(error)
        raise CheckpointError(f"cannot list {uri}: {why}") from error
    return {name.removeprefix(prefix): File(origin=f"etags:{tag}") for name, tag in answer.items()}


def _list_s3(bucket: str, prefix: str) -> dict[str, str]:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    unsigned = os.getenv("RUNAI_STREAMER_S3_UNSIGNED") == "1"
    client = boto3.client(
        "s3",
        endpoint_url=os.getenv("AWS_ENDPOINT_URL") or os.getenv("RUNAI_STREAMER_S3_ENDPOINT"),
        config=Config(signature_version=UNSIGNED) if unsigned else None,
    )
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return {item["Key"]: item["ETag"] for page in pages for item in page.get("Contents", ())}


def _list_gcs(bucket: str, prefix: str) -> dict[str, str]:
    from google.cloud import storage

    key_file = os.getenv("RUNAI_STREAMER_GCS_CREDENTIAL_FILE")
    client = storage.Client.from_service_account_json(key_file) if key_file else storage.Client()
    return {blob.name: blob.md5_hash or blob.etag for blob in client.list_blobs(bucket, prefix=prefix)}


def _list_azure(container: str, prefix: str) -> dict[str, str]:
    from azure.identity import DefaultAzureCredential
    from azure.storage.blob import BlobServiceClient

    if connection := os.getenv("AZURE_STORAGE_CONNECTION_STRING"):
        service = BlobServiceClient.from_connection_string(connection)
    else:
        account = f"https://{os.environ['AZURE_STORAGE_ACCOUNT_NAME']}.blob.core.windows.net"
        service = BlobServiceClient(account, DefaultAzureCredential())
    blobs = service.get_container_client(container).list_blobs(name_starts_with=prefix)
    return {blob.name: f"{blob.etag}/{blob.size}" for blob in blobs}


_LISTERS = {"s3": _list_s3, "gs": _list_gcs, "az": _list_azure}
