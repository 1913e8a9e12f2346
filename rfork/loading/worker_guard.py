"""What a seed does around each of a worker's methods that load, unmap or change its weights."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from rfork.loading.seeding import Seeding

_WEIGHTS_TAG = "weights"


class WorkerGuard:
    """Each method is a context for the worker's call, and gets its arguments. If the call raises, a
    withdrawn seed stays so.
    """

    def __init__(self, seeding: Seeding, drain_seconds: float = 0) -> None:
        self._seeding = seeding
        self._drain_seconds = drain_seconds

    def load(self, *_: object, **__: object) -> AbstractContextManager[None]:
        """Offer once all models are loaded."""
        return self._seeding.loading()

    @contextmanager
    def sleep(self, *_: object, **__: object) -> Iterator[None]:
        """Withdraw before the memory is unmapped."""
        self.before_sleep()
        yield

    def before_sleep(self) -> None:
        """The same as `sleep`, for an engine that announces a sleep."""
        self._seeding.is_asleep = True
        self._seeding.withdraw()

    @contextmanager
    def discard(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Withdraw if the weights are among what is dropped."""
        if tags is None or _WEIGHTS_TAG in tags:
            self.before_sleep()
        yield

    @contextmanager
    def wake(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Offer again if the weights are back."""
        yield
        self.after_waking(tags)

    def after_waking(self, tags: Collection[str] | None) -> None:
        """The same as `wake`, for an engine that announces the end of a sleep."""
        if tags is None or _WEIGHTS_TAG in tags:
            self._seeding.is_asleep = False
            self._offer_if_mapped()

    @contextmanager
    def freeze(self, *_: object, **__: object) -> Iterator[None]:
        """A checkpoint of the process takes its device memory away."""
        self._seeding.is_frozen = True
        self._seeding.withdraw()
        yield

    @contextmanager
    def thaw(self, *_: object, **__: object) -> Iterator[None]:
        """Offer again once the process is restored."""
        yield
        self._seeding.is_frozen = False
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
        if not (self._seeding.is_asleep or self._seeding.is_frozen):
            self._seeding.offer_again()
