"""A model, not a measurement: one GPU fetching over a 400 Gbit/s link, with the real Schedule and stated costs.

A request passes through Python, its memory's registration, the link, the device's digests and Python again.
The link, the device, the engine's registration and the GIL each serve one at a time.
"""

import heapq
import itertools
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.weights import GIB, MIB, print_table, verdict
from rfork.payload import Chunks
from rfork.payload.chunks import chunk_size_for
from rfork.swarm.engines import batches_of
from rfork.swarm.fetching.schedule import Schedule

LINK = 400e9 / 8
TARGET = 0.8
_SEED = "seed"
_NOTHING = np.empty(0, np.int64)


@dataclass(frozen=True)
class Costs:
    """In seconds, and bytes a second."""

    payload_share: float = 0.96
    """Of the link's bits, after RDMA's headers."""
    first_contact: float = 0.05
    round_trip: float = 20e-6
    registration: float = 1.14 / (100 * GIB)
    """For each byte. ModelExpress publishes 1.14 s for the allocator's segments of about 100 GiB."""
    python_a_request: float = 1e-3
    """To schedule, submit and settle it."""
    python_a_piece: float = 15e-6
    """Mooncake is given 4 MiB at a time."""
    launch: float = 10e-6
    """Of a torch kernel. A digest takes 4 for each run of chunks, and the model takes each chunk for a run."""
    device_read: float = 1.5e12
    """A digest passes over memory 3 times."""
    poll: float = 1e-3
    """From the last byte until the reading thread notices."""
    lanes: int = 9
    overlaps_registration: bool = True


def llama_70b(ranks):
    """The bytes of each of one rank's tensors, in bfloat16."""
    hidden, vocabulary = 8192, 128256
    layer = [10240 * hidden, hidden * hidden, 57344 * hidden, hidden * 28672]
    split = [vocabulary * hidden, *layer * 80, vocabulary * hidden]
    return [2 * size // ranks for size in split] + [2 * hidden] * 161


class Resource:
    """Serves in the order of arrival."""

    def __init__(self):
        self.free_at = 0.0

    def use(self, now, seconds):
        self.free_at = max(self.free_at, now) + seconds
        return self.free_at


class Model:
    """Each activity is a generator that yields the time at which it goes on."""

    def __init__(self, sizes, costs):
        self.costs, self.chunks = costs, Chunks(sizes, chunk_size_for(sum(sizes)))
        self.schedule = Schedule(self.chunks, costs.lanes, np.random.default_rng(0))
        self.schedule.want(np.arange(len(self.chunks)))
        self.schedule.add(_SEED)
        self.schedule.has_everything(_SEED)
        self.batch_of = np.array(batches_of((0, size, 0) for size in sizes)) * costs.overlaps_registration
        self.batch_bytes = np.bincount(self.batch_of, sizes)
        self.registered_at = {}
        self.gil, self.link, self.device, self.engine = (Resource() for _ in range(4))
        self.now = self.finished_at = 0.0
        self._events, self._order = [], itertools.count()

    def run(self):
        self._begin(self._register_in_background())
        self._begin(self._fetch())
        while self._events:
            self.now, _, activity = heapq.heappop(self._events)
            if (then := next(activity, None)) is not None:
                heapq.heappush(self._events, (then, next(self._order), activity))
        return self.finished_at

    def _begin(self, activity):
        heapq.heappush(self._events, (self.now, next(self._order), activity))

    def _registered(self, batch):
        if batch not in self.registered_at:
            seconds = self.batch_bytes[batch] * self.costs.registration
            self.registered_at[batch] = self.engine.use(self.now, seconds)
        return max(self.now, self.registered_at[batch])

    def _register_in_background(self):
        for batch in np.unique(self.batch_of):
            yield self._registered(batch) + 1e-3

    def _fetch(self):
        yield self._registered(0) + self.costs.first_contact
        self._assign()

    def _assign(self):
        for _, ids in self.schedule.assign():
            self._begin(self._request(ids))

    def _request(self, ids):
        costs, began, nbytes = self.costs, self.now, int(self.chunks.length[ids].sum())
        yield max(self.now, self.engine.free_at)  # It takes the engine's lock.
        for batch in np.unique(self.batch_of[self.chunks.storage[ids]]):
            yield self._registered(batch)
        pieces = int((-(-self.chunks.length[ids] // (4 * MIB))).sum())
        yield self.gil.use(self.now, costs.python_a_request / 2 + pieces * costs.python_a_piece)
        yield self.link.use(self.now, nbytes / (LINK * costs.payload_share)) + costs.round_trip + costs.poll
        yield self.gil.use(self.now, 4 * len(ids) * costs.launch)
        yield self.device.use(self.now, 3 * nbytes / costs.device_read)
        yield self.gil.use(self.now, costs.python_a_request / 2)
        self.schedule.settle(_SEED, ids, _NOTHING, self.now - began)
        self.finished_at = self.now
        self._assign()


def share_of_link(sizes, costs):
    return sum(sizes) / Model(sizes, costs).run() / LINK


def main():
    stated, shards = Costs(), {ranks: llama_70b(ranks) for ranks in (2, 4, 8)}
    cases = {
        "the stated costs": stated,
        "Python twice as slow": replace(stated, python_a_request=2e-3, python_a_piece=30e-6, launch=20e-6),
        "registration twice as slow": replace(stated, registration=2 * stated.registration),
        "all registration first": replace(stated, overlaps_registration=False),
    }
    shares = {title: [share_of_link(sizes, c) for sizes in shards.values()] for title, c in cases.items()}
    print_table(
        ["a rank of Llama 70B", *(f"TP={n}, {sum(sizes) / GIB:.0f} GiB" for n, sizes in shards.items())],
        [[title, *(f"{share:.0%}" for share in row)] for title, row in shares.items()],
    )
    verdicts = (
        f"TP={n} {verdict(s >= TARGET)}" for n, s in zip(shards, shares["the stated costs"], strict=True)
    )
    print(f"at least {TARGET:.0%} of 400 Gbit/s:", ", ".join(verdicts))


if __name__ == "__main__":
    main()
