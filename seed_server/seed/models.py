"""Naming models, and telling copies of one from different ones. Nothing here imports torch."""

from collections.abc import Iterable

from rfork.checkpoint.content import checkpoint_identity
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stored import Checkpoint
from rfork.errors import ForkError, Reason, RforkError, printable
from rfork.loading.opening import open_checkpoint
from rfork.protocol.identity import Identity
from rfork.settings import Settings

_MAX_MESSAGE = 4000


def open_checkpoints(names: list[str], settings: Settings) -> list[Checkpoint]:
    """Open and check each MODEL. It raises RforkError."""
    return [open_checkpoint(name, settings) for name in dict.fromkeys(names)]


def identify(checkpoints: list[Checkpoint], settings: Settings) -> list[tuple[Checkpoint, Identity]]:
    """Return each checkpoint with its identity.

    Those that may be copies of each other are hashed, so that `among_copies` can tell. It raises RforkError.
    """
    identified: list[tuple[Checkpoint, Identity]] = []
    for checkpoint in checkpoints:
        for ours, theirs in ((checkpoint.content, earlier.content) for earlier, _ in identified):
            if not ours.matches(theirs.names) and not ours.names.proves_different(theirs.names):
                ours.hash()
                theirs.hash()
        identity = checkpoint_identity(checkpoint.content.name, checkpoint.location, settings)
        among_copies(checkpoint, identity, identified)
        identified.append((checkpoint, identity))
    return identified


def among_copies(
    checkpoint: Checkpoint, identity: Identity, others: Iterable[tuple[Checkpoint, Identity]]
) -> Checkpoint | None:
    """Return the other checkpoint that is known to have the same bytes, if any.

    It raises CheckpointError if a replica could confuse two.
    """
    content = checkpoint.content
    alike = [other for other, its in others if not its.named(None).differences(identity.named(None))]
    for other in alike:
        if content.matches(other.content.names) or content.name is other.content.name is None:
            return other
    if alike and identity.weights_version is not None:
        raise CheckpointError(
            f"{alike[0].name} and {checkpoint.name} share a config.json and a `weights_version`, so a "
            "replica without weight files could get either: give each a version of its own, with `rfork models add`"
        )
    return None


def explain(failure: BaseException) -> str:
    """Return why a model is not held, in one line."""
    # The stock remedy speaks of replicas, and the detail has its own.
    if isinstance(failure, ForkError) and failure.reason is Reason.OUT_OF_MEMORY:
        message = failure.detail
    else:
        message = str(failure) if isinstance(failure, RforkError) else repr(failure)
    return printable(message, _MAX_MESSAGE)[:_MAX_MESSAGE]
