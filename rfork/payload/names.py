"""The names under which weights are offered. The costly ones are added after publication."""

import threading
from collections.abc import Callable
from typing import Self

from rfork.checkpoint.content import Content
from rfork.payload.identity import ContentNames


class OfferedNames:
    """The `names` of one load's weights, and the work that completes them."""

    def __init__(self, names: ContentNames, complete: Callable[[], ContentNames] | None = None) -> None:
        self.names = names.model_copy(update={"hashing": complete is not None})
        self._complete = complete

    @classmethod
    def of_storage(cls, content: Content) -> Self:
        """For weights that were read from these files."""
        can_sample = content.names.samples is not None and content.names.sampled is None
        return cls(content.names, content.all_names if content.can_hash or can_sample else None)

    def complete_in_background(self, on_change: Callable[[], None]) -> None:
        """Only the first call starts the work."""
        complete, self._complete = self._complete, None
        if complete is not None:
            threading.Thread(
                target=self._run, args=(complete, on_change), name="rfork-naming", daemon=True
            ).start()

    def _run(self, complete: Callable[[], ContentNames], on_change: Callable[[], None]) -> None:
        names = self.names
        try:
            names = names.joined(complete())
        finally:
            self.names = names.model_copy(update={"hashing": False})
            on_change()
