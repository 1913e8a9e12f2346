"""Telling what kind of place a checkpoint's name stands for."""

import re
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path

from rfork.checkpoint.object_stores import OBJECT_STORE_SCHEMES, is_object_uri
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import unreadable_named
from rfork.checkpoint.stored.bucket import BucketModel
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.checkpoint.stored.folder import Folder
from rfork.checkpoint.stored.shards import check_storage_format
from rfork.settings import Settings

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def open_checkpoint(name: str, settings: Settings, *, waits: bool = True) -> Checkpoint:
    """Checks all that can be checked quickly. If it `waits`, it outlasts an outage of the Hub. Raises RforkError."""
    check_storage_format(settings.storage_format)
    if is_object_uri(name):
        return BucketModel(name, settings)
    path = Path(expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    with unreadable_named(name):
        if name and path.is_dir():
            return Folder(name, path, settings)
        if path.is_file():
            raise CheckpointError(f"{name} is a file: name the folder that holds it")
    if "://" in name:
        raise CheckpointError(
            f"a MODEL is a folder, a hub id, or a URI that begins with {', '.join(OBJECT_STORE_SCHEMES)}"
        )
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"there is no folder {name}: check the path, and that its volume is mounted")
    if find_spec("huggingface_hub") is None:
        raise CheckpointError(f"there is no folder {name}. If it is a hub id: pip install 'rfork[hub]'")
    from rfork.checkpoint.stored.hub import HubModel

    return HubModel(name, settings, waits)
