"""What a seed does around each of a worker's methods that load, unmap or change its weights."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from rfork.loading.seeding import Seeding

_WEIGHTS_TAG = "weights"


class WorkerGuard:
    """Each method is a context for the worker's call, and gets its arguments. If the call raises, a
    withdrawn seed stays so.
    """

    def __init__(self, seeding: Seeding, drain_seconds: float) -> None:
        self._seeding = seeding
        self._drain_seconds = drain_seconds
        self._asleep = self._frozen = False

    def load(self, *_: object, **__: object) -> AbstractContextManager[None]:
        """Offer once all models are loaded."""
        return self._seeding.loading()

    @contextmanager
    def sleep(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw before the memory is unmapped."""
        self._asleep = True
        self._seeding.withdraw()
        yield

    @contextmanager
    def discard(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Withdraw if the weights are among what is dropped."""
        if tags is None or _WEIGHTS_TAG in tags:
            self._asleep = True
            self._seeding.withdraw()
        yield

    @contextmanager
    def wake(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Offer again if the weights are back."""
        yield
        if tags is None or _WEIGHTS_TAG in tags:
            self._asleep = False
            self._offer_if_mapped()

    @contextmanager
    def freeze(self, *_: object, **__: object) -> Iterator[None]:
        """A checkpoint of the process takes its device memory away."""
        self._frozen = True
        self._seeding.withdraw()
        yield

    @contextmanager
    def thaw(self, *_: object, **__: object) -> Iterator[None]:
        """Offer again once the process is restored."""
        yield
        self._frozen = False
        self._offer_if_mapped()

    @contextmanager
    def change(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw before an update."""
        self._seeding.withdraw_for_update()
        yield

    @contextmanager
    def finish_change(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw, and afterwards offer what has not changed."""
        self._seeding.withdraw_for_update()
        yield
        self._offer_if_mapped()

    @contextmanager
    def stop(self, *_: object, **__: object) -> Iterator[None]:
        """Let readers finish, and leave the swarm."""
        self._seeding.close(self._drain_seconds)
        yield

    def leave(self) -> None:
        """Ahead of `stop`, for a worker that may be killed without it."""
        if (node := self._seeding.node) and node.seeder:
            node.seeder.drain(self._drain_seconds)
            node.seeder.flush_announcements()

    def _offer_if_mapped(self) -> None:
        """Offering reads every weight, and reading unmapped device memory would kill the worker."""
        if not (self._asleep or self._frozen):
            self._seeding.offer_again()
