"""What `rfork.read_checkpoint` gives."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch

from rfork.checkpoint.content import Content, checkpoint_identity
from rfork.checkpoint.stored import Checkpoint
from rfork.discovery.peers import Survey
from rfork.errors import printable
from rfork.loading.checkpoint_reading import CheckpointReading, NamedTensors, stream_tensors
from rfork.loading.load import Sink, load
from rfork.loading.search import LoadRequest
from rfork.loading.sources import CheckpointSeeds, LiveSeeds, Origin
from rfork.protocol.identity import Identity
from rfork.report import Report
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode
from rfork.weights.manifest import TensorManifest


class CheckpointTensors(Iterator[tuple[str, torch.Tensor]]):
    """This iterator gives names and tensors in host memory, each the caller's to keep.

    Close it if you stop before the end.
    """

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


@dataclass
class _WindowSink(Sink[TensorManifest]):
    """A sliding window over a checkpoint. Its load ends when a source begins to fill it."""

    identity: Identity
    content: Content
    kind = TensorManifest

    def request(self) -> LoadRequest:
        # Readers share the reading instead of waiting for one of them, so none is elected.
        return LoadRequest(
            self.identity, self.content, self.identity, has_origin=False, waits=False, takes_live_seeds=False
        )

    def open(self, finder: Finder, survey: Survey | None) -> None:
        self.reading = CheckpointReading(self.identity, finder, survey)


def _read(checkpoint: Checkpoint, settings: Settings, journal: Journal) -> NamedTensors:
    identity = checkpoint_identity(checkpoint.content.name, checkpoint.location, settings)
    sink = _WindowSink(identity, checkpoint.content)
    sources = [
        LiveSeeds(),
        CheckpointSeeds(sink.open),
        Origin(lambda load: sink.open(load.search.finder, None)),
    ]
    with SwarmNode(settings, listen=settings.serve) as node:
        loaded = load(sink, sources, node, journal)
        # A caller that stops early has not failed.
        with loaded.ending_on_error(), suppress(GeneratorExit), journal.phase("checkpoint"):
            yield from stream_tensors(sink.reading)
        loaded.finish()
