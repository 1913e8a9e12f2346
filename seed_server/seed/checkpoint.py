"""What the daemon needs to know of a MODEL, wherever it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rfork.weights.safetensors_file import CheckpointError
from seed_server.seed.shards import Family, StoredTensor


class Checkpoint(ABC):
    """Making one checks all that can be checked quickly. Failures are CheckpointErrors."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.config_json: bytes | None = None
        self.family: Family | None = None
        self.nbytes: int | None = None
        """No less than the size of the tensors, if that is known."""
        self.tensors: list[StoredTensor] | None = None
        """Known if the files are at hand."""
        self.unreadable: str | None = None
        """Why only a peer can supply the weights."""

    @abstractmethod
    def content(self) -> str | None:
        """The content part of its identity."""

    @abstractmethod
    def fetch(self) -> list[StoredTensor]:
        """Bring the files to hand."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the files may no longer be what `content` describes."""


@contextmanager
def unreadable_named(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot read {error.filename or path}: {error.strerror or error}. Check the path and its permissions"
        ) from error
