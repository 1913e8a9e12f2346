"""Memory that a fetch fills, and which of its chunks are still missing."""

from collections.abc import Callable, Mapping

import numpy as np

from rfork.collector import collector_paused
from rfork.memory import fault_in, prefer_huge_pages
from rfork.payload.regions import Integers
from rfork.transfer import MemoryDescs
from rfork.transfer.devices import descs_by_type
from rfork.weights.digests import digest_chunks
from rfork.weights.extent import HOST, Extent, finish_device_work
from rfork.weights.manifest import Manifest


class Destination:
    @collector_paused()
    def __init__(self, manifest: Manifest, extents: Mapping[int, Extent]) -> None:
        """`extents` are by storage, and may cover only some of them."""
        self.manifest = manifest
        self.extents = extents
        self.on_verified: Callable[[list[int]], None] = lambda _: None
        chunks = manifest.chunks
        ranges = [(extent.address, extent.nbytes, extent.device_index) for extent in extents.values()]
        bases, devices = np.zeros((2, len(manifest.storages)), np.int64)
        bases[list(extents)] = [address for address, _, _ in ranges]
        devices[list(extents)] = [device for _, _, device in ranges]
        self.addresses = chunks.addresses(bases)
        self.devices: Integers = devices[chunks.storage]
        self.descs: list[MemoryDescs] = descs_by_type(ranges)
        self.missing = np.zeros(len(chunks), bool)
        self.missing[chunks.of_storages(list(extents))] = True
        prefer_huge_pages((address, address + size) for address, size, device in ranges if device == HOST)
        finish_device_work(extents.values())

    def fault_in(self, ids: Integers) -> None:
        ids = ids[self.devices[ids] == HOST]
        starts = self.addresses[ids]
        fault_in(zip(starts.tolist(), (starts + self.manifest.chunks.length[ids]).tolist(), strict=True))

    def wrong_among(self, ids: Integers) -> Integers:
        manifest = self.manifest
        wrong: Integers = ids[
            digest_chunks(self.extents, manifest.chunks, ids, manifest.algorithm) != manifest.digests[ids]
        ]
        return wrong

    def accept(self, ids: Integers) -> None:
        self.missing[ids] = False
        self.on_verified(ids.tolist())
