"""The sources that any kind of payload can come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rfork.discovery.peers import Survey
from rfork.errors import ForkError
from rfork.loading.load import Load, Source, SourceFailed
from rfork.loading.search import Search
from rfork.swarm.finder import Finder


@dataclass
class LiveSeeds(Source):
    """This source reads from peers that hold the very bytes that the sink requests.

    If a peer is using its origin, this waits for it. It fails once a checkpoint seed has been found, or this
    instance has been elected to use its own origin, so it comes before both.
    """

    adapt: Callable[[Search[Any]], bool] = lambda _: False
    """Is called after a search in vain. It returns True if it has changed what the sink requests."""

    def fill(self, load: Load) -> None:
        sink, refusal = load.sink, None
        while True:
            search = load.begin_search()
            if search.run(sink.kind, sink.allocate, sink.prefill):
                try:
                    return sink.commit(search)
                except ForkError as error:
                    refusal = refusal or error.detached()
                    search.release()
            if not self.adapt(search):
                raise SourceFailed(refusal or search.failure)


@dataclass
class CheckpointSeeds(Source):
    """This source reads from peers that hold the checkpoint's tensors, or are reading them, for the sink to load."""

    read: Callable[[Finder, Survey], object]
    """Fills the sink from the peers that the survey has found. It raises SourceFailed if it cannot."""

    def fill(self, load: Load) -> None:
        if not load.search.found_checkpoint:
            raise SourceFailed
        self.read(load.search.finder, load.search.survey)


@dataclass
class Origin(Source):
    """An origin is a function that fills the sink when no peer can: it reads storage, downloads or compiles."""

    make: Callable[[Load], object]
    reads_storage: bool = True
    is_origin = True

    def fill(self, load: Load) -> None:
        with load.using_origin():
            self.make(load)
