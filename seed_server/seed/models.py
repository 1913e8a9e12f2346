"""The MODEL arguments, all checked before any is loaded. Nothing here imports torch."""

import re
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path

from rfork.checkpoint.content import Content, checkpoint_identity
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import unreadable_named
from rfork.protocol.identity import Identity
from rfork.settings import Settings
from seed_server.seed.checkpoint import Checkpoint
from seed_server.seed.folder import Folder
from seed_server.seed.shards import check_storage_format

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def open_checkpoints(names: list[str], settings: Settings) -> list[Checkpoint]:
    """Each MODEL, checked. Raises RforkError."""
    if names:
        check_storage_format(settings.storage_format)
    return [_open(name, settings) for name in dict.fromkeys(names)]


def identify(checkpoints: list[Checkpoint], settings: Settings) -> list[tuple[Checkpoint, Identity]]:
    """Of several copies of one checkpoint, the first is kept."""
    kept: list[tuple[Checkpoint, Identity]] = []
    for checkpoint in checkpoints:
        identity = checkpoint_identity(checkpoint.content.name, checkpoint.location, settings)
        alike = [first for first, its_identity in kept if its_identity.traits == identity.traits]
        if any(_are_copies(first.content, checkpoint.content) for first in alike):
            continue
        if alike and settings.weights_version is not None:
            raise CheckpointError(
                f"{alike[0].name} and {checkpoint.name} share a config.json and a `weights_version`, so a replica "
                "without weight files could get either: run a seed for each, with a version of its own"
            )
        kept.append((checkpoint, identity))
    return kept


def _are_copies(one: Content, other: Content) -> bool:
    if not one.matches(other.names) and not one.names.proves_different(other.names):
        one.hash()
        other.hash()
    return one.matches(other.names) or one.name is other.name is None


def _open(name: str, settings: Settings) -> Checkpoint:
    path = Path(expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    with unreadable_named(name):
        if name and path.is_dir():
            return Folder(name, path, settings)
        if path.is_file():
            raise CheckpointError(f"{name} is a file: name the folder that holds it")
    if "://" in name:
        raise CheckpointError(
            "a MODEL is a folder or a hub id, not a URL: copy it to a folder, "
            "or start one replica and keep its weights with `rfork-seed --mirror`"
        )
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"there is no folder {name}: check the path, and that its volume is mounted")
    if find_spec("huggingface_hub") is None:
        raise CheckpointError(f"there is no folder {name}. If it is a hub id: pip install 'rfork[hub]'")
    from seed_server.seed.hub import HubModel

    return HubModel(name, settings)
