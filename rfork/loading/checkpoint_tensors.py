"""What `rfork.read_checkpoint` gives."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

import torch

from rfork.checkpoint.content import checkpoint_identity
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.errors import ForkError, Reason, printable
from rfork.loading.checkpoint_reading import CheckpointReading
from rfork.loading.checkpoint_stream import NamedTensors, stream_tensors
from rfork.loading.search import LoadRequest, Search
from rfork.report import Report
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.util.ranks import Ranks
from rfork.weights.manifest import TensorManifest


class CheckpointTensors(Iterator[tuple[str, torch.Tensor]]):
    """Names and tensors in host memory, each the caller's to keep. Close it if you stop before the end."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        journal = Journal(printable(checkpoint.name))
        self.report: Report = journal.report
        """Where the bytes came from. It is complete once the last tensor has been given."""
        self._tensors = _read(checkpoint, settings, journal)

    def __next__(self) -> tuple[str, torch.Tensor]:
        return next(self._tensors)

    def close(self) -> None:
        """Stop reading, and leave the other readers."""
        self._tensors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(checkpoint: Checkpoint, settings: Settings, journal: Journal) -> NamedTensors:
    identity = checkpoint_identity(checkpoint.content.name, checkpoint.location, settings)
    no_fork = ForkError(Reason.NO_SEED, "there is no memory to fork into")
    with ExitStack() as stack:
        stack.callback(journal.finish, settings.report_dir)
        try:
            node = stack.enter_context(SwarmNode(settings, listen=settings.serve))
            request = LoadRequest(identity, checkpoint.content, identity, no_fork)
            search = Search[TensorManifest](request, node, journal, Ranks(), can_be_elected=False)
            stack.enter_context(search)
            search.run(TensorManifest, lambda _: ())
            with journal.phase("checkpoint"):
                yield from stream_tensors(CheckpointReading(identity, search.finder, search.survey))
        except (Exception, KeyboardInterrupt) as error:
            journal.failed(error)
            raise
