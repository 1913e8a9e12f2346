"""Reading a part of what a seed offers, as a replica would, to learn the path and the rate."""

import time

import numpy as np
import torch

from rfork.errors import ForkError, Reason
from rfork.payload import Payload
from rfork.report.journal import Journal
from rfork.report.progress import Progress
from rfork.settings import Settings
from rfork.swarm.fetching.rarest_first import RarestFirst
from rfork.swarm.fetching.transfer import Transfer
from rfork.swarm.finder import Candidate, Finder
from rfork.swarm.node import SwarmNode
from rfork.util.log import format_bytes
from rfork.weights.extent import Extent
from rfork.weights.manifest import TensorManifest

SAMPLE_BYTES = 256 << 20


class _TimedJournal(Journal):
    """The rate counts from the first bytes, which have waited for an engine to start."""

    def __init__(self) -> None:
        super().__init__("doctor")
        self.arrivals: list[tuple[float, int]] = []

    def received(self, seed: str, transport: str, count: int, path: str = "tcp") -> None:
        super().received(seed, transport, count, path)
        self.arrivals.append((time.perf_counter(), count))

    def summary(self) -> str:
        counts = [count for _, count in self.arrivals]
        text = f"{format_bytes(sum(counts))} verified, by {self.report.transport} over {self.report.path}"
        seconds = self.arrivals[-1][0] - self.arrivals[0][0]
        return f"{text} at {format_bytes(int(sum(counts[1:]) / seconds))}/s" if seconds else text


def read_sample(url: str, settings: Settings, card: str | None) -> tuple[str | None, str]:
    """Read a part of what a seed offers, and return the path that carried it and a summary.

    What lies on the seed's device lands on `card`. It raises ForkError.
    """
    with SwarmNode(settings, listen=False) as node:
        finder = Finder(node, journal := _TimedJournal(), only_from=[url])
        survey = finder.ask([url]).wait()
        if url not in survey.statuses:
            raise survey.failures[url]
        offers = [offer for offer in survey.statuses[url].offers if offer.complete and offer.bytes]
        if not offers:
            raise ForkError(Reason.NO_SEED, "it offers no weights yet")
        offer = max(offers, key=lambda offer: offer.bytes)
        manifest = finder.manifest_of(Candidate(url, offer), offer.identity, TensorManifest)
        progress = Progress("reading a sample", min(offer.bytes, SAMPLE_BYTES))
        transfer = Transfer(_room_for_sample(manifest, card), finder, progress)
        transfer.run(RarestFirst(transfer, survey))
    return journal.report.path, journal.summary()


def _room_for_sample(manifest: TensorManifest, card: str | None) -> Payload:
    """For the first chunks, in pages that are resident already."""
    chunks = manifest.chunks
    count = max(int(np.searchsorted(np.cumsum(chunks.length), SAMPLE_BYTES, "right")), 1)
    sizes = np.bincount(chunks.storage[:count], chunks.length[:count])
    extents = {
        index: Extent.allocate(int(size), card if card and manifest.storages[index].on_accelerator else "cpu")
        for index, size in enumerate(sizes)
        if size
    }
    for extent in extents.values():
        torch.zero_(extent.as_bytes())
    payload = Payload(manifest, extents, filled=False)
    payload.missing[count:] = False
    return payload
