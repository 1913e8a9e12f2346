"""The content of the checkpoint that vLLM would read, without downloading it."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rfork.deadline import within
from rfork.errors import ForkError
from rfork.identity import digest_of
from rfork.vllm.storage import OBJECT_STORE_SCHEMES, weights_location
from rfork.weights.content import folder_content, hub_content
from rfork.weights.safetensors_file import CheckpointError


def content_of(model_config: Any, secondary_sources: list[Any], timeout: float) -> str | None:
    """None for a folder with no weight files. Raises CheckpointError if the content cannot be told."""
    primary = _content_at(weights_location(model_config), model_config.revision, timeout)
    others = [
        _content_at(str(Path(source.model_or_path, source.subfolder or "")), None, timeout)
        if Path(source.model_or_path).is_dir()
        else _content_at(source.model_or_path, source.revision, timeout)
        for source in secondary_sources
    ]
    return f"{primary}+{digest_of(others)}" if primary and others else primary


def config_json(model_config: Any) -> bytes | None:
    from vllm.transformers_utils.repo_utils import try_get_local_file

    path = try_get_local_file(model_config.model, "config.json", model_config.revision)
    return path.read_bytes() if isinstance(path, Path) else None


def _content_at(location: str, revision: Any, timeout: float) -> str | None:
    if location.lower().startswith(OBJECT_STORE_SCHEMES):
        return _object_store_content(location, timeout)
    if Path(location).is_dir():
        return folder_content(Path(location))
    from vllm.transformers_utils.repo_utils import resolve_revision

    # For the model itself vLLM has resolved the revision already, and storage would read that very commit.
    resolved = resolve_revision(location, revision)
    commit = str(getattr(resolved, "resolved", resolved))
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise CheckpointError(f"the commit of {location} is not known: pass it as --revision")
    return hub_content(commit)


def _object_store_content(uri: str, timeout: float) -> str | None:
    parts = urlsplit(uri)
    prefix = f"{parts.path.strip('/')}/".lstrip("/")
    try:
        # The SDKs retry for minutes.
        answer = within(timeout, lambda _: _LISTERS[parts.scheme](parts.netloc, prefix))
    except Exception as error:  # Each SDK has a tree of its own, and may be missing.
        why = error.detail if isinstance(error, ForkError) else repr(error)
        raise CheckpointError(f"cannot list {uri}: {why}") from error
    tags = {name.removeprefix(prefix): tag for name, tag in answer.items() if name.endswith(".safetensors")}
    return f"etags:{digest_of(tags)}" if tags else None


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
