"""What a reader needs to know of a checkpoint, wherever it is stored."""

from rfork.checkpoint.content import Content
from rfork.checkpoint.locations import Location
from rfork.checkpoint.stored.shards import StoredTensor


class Checkpoint:
    """Making one checks all that can be checked quickly. Failures are CheckpointErrors."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.location: Location
        self.content: Content
        self.nbytes: int | None = None
        """No less than the size of the tensors, if that is known."""
        self.tensors: list[StoredTensor] | None = None
        """Known if the files are at hand."""
        self.unreadable: str | None = None
        """Why only a peer can supply the weights."""
