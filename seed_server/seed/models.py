"""The MODEL arguments, all checked before any is loaded. Nothing here imports torch."""

import re
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path

from rfork.identity import Identity
from rfork.settings import Settings
from rfork.weights.content import checkpoint_identity
from rfork.weights.safetensors_file import CheckpointError
from seed_server.seed.checkpoint import Checkpoint, unreadable_named
from seed_server.seed.folder import Folder
from seed_server.seed.shards import check_storage_format

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def open_checkpoints(names: list[str], settings: Settings) -> list[Checkpoint]:
    if names:
        check_storage_format(settings.storage_format)
    return [_open(name, settings) for name in dict.fromkeys(names)]


def identify(checkpoints: list[Checkpoint], settings: Settings) -> list[tuple[Checkpoint, Identity]]:
    """Of several copies of one checkpoint, the first is kept."""
    by_key: dict[str, tuple[Checkpoint, Identity]] = {}
    for checkpoint in checkpoints:
        identity = checkpoint_identity(checkpoint.content(), checkpoint.config_json, settings)
        first, its_identity = by_key.setdefault(identity.key, (checkpoint, identity))
        if its_identity != identity:
            raise CheckpointError(
                f"{first.name} and {checkpoint.name} share a config.json and a `weights_version`, so a replica "
                "without weight files could get either: run a seed for each, with a version of its own"
            )
    return list(by_key.values())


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
