"""The names under which weights are offered. The costly ones are added after publication."""

from collections.abc import Callable

from rfork.protocol.identity import ContentNames
from rfork.util import threads


class OfferedNames:
    """The `names` of one load's weights, and the work that completes them."""

    def __init__(
        self, names: ContentNames | None = None, complete: Callable[[], ContentNames] | None = None
    ) -> None:
        self.names = (names or ContentNames()).model_copy(update={"hashing": complete is not None})
        self._complete = complete

    def complete_in_background(self, on_change: Callable[[], None]) -> None:
        """Only the first call starts the work."""
        complete, self._complete = self._complete, None
        if complete is not None:
            threads.start("names", self._run, complete, on_change)

    def _run(self, complete: Callable[[], ContentNames], on_change: Callable[[], None]) -> None:
        names = self.names
        try:
            names = names.joined(complete())
        finally:
            self.names = names.model_copy(update={"hashing": False})
            on_change()
