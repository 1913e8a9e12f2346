"""The MODEL arguments, all checked before any is loaded. Nothing here imports torch."""

from rfork.checkpoint.content import Content, checkpoint_identity
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.checkpoint.stored.opening import open_checkpoint
from rfork.protocol.identity import Identity
from rfork.settings import Settings


def open_checkpoints(names: list[str], settings: Settings) -> list[Checkpoint]:
    """Each MODEL, checked. Raises RforkError."""
    return [open_checkpoint(name, settings) for name in dict.fromkeys(names)]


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
