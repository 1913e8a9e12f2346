"""Which commit a revision means: the Hub's word, and the note of it in the cache."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from rfork.checkpoint.hub.downloads import COMMIT
from rfork.checkpoint.hub.requests import HubDown, Token, once
from rfork.checkpoint.locations import HubCommit
from rfork.util.files import write_atomically

_SECOND_TRY_SECONDS = 0.5


@dataclass(frozen=True)
class Revision:
    """`Revision` is a branch, tag or commit of a model."""

    repository: str
    name: str

    @classmethod
    def parse(cls, model: str) -> "Revision":
        """Parse `id` or `id@revision`."""
        repository, _, name = model.partition("@")
        return cls(repository, name or constants.DEFAULT_REVISION)

    def __str__(self) -> str:
        return f"{self.repository}@{self.name}"

    @property
    def is_commit(self) -> bool:
        """Return whether it can mean nothing else."""
        return bool(COMMIT.fullmatch(self.name))

    @property
    def refs(self) -> Path:
        """Return the cache's directory with a file for each revision that it knows."""
        folder = repo_folder_name(repo_id=self.repository, repo_type="model")
        return Path(constants.HF_HUB_CACHE, folder, "refs")

    def cached(self) -> str | None:
        """Return the commit, as far as the cache knows."""
        with suppress(OSError, ValueError):
            commit = self.name if self.is_commit else (self.refs / self.name).read_text().strip()
            return commit if COMMIT.fullmatch(commit) else None
        return None

    def note(self, commit: str, confirmed_at: int | None = None) -> None:
        """Note in the cache which commit this revision means.

        The file's time, in nanoseconds, is when the Hub last said so. It raises OSError.
        """
        if not self.is_commit:
            write_atomically(path := self.refs / self.name, commit.encode())
            os.utime(path, ns=(confirmed_at or time.time_ns(),) * 2)

    def ask_hub(self, token: Token, timeout: float) -> HubCommit:
        """Ask the Hub for the commit without waiting out an outage, for a caller that has peers to turn to.

        It raises HubDown within `timeout`, or the library's error.
        """
        ask, started = (
            partial(HubCommit.ask_hub, self.repository, self.name, timeout, token=token),
            time.monotonic(),
        )
        try:
            return once(ask, timeout)
        except HubDown as outage:
            left = timeout - (time.monotonic() - started) - _SECOND_TRY_SECONDS
            if left <= 0 or outage.asked_seconds:
                raise
        time.sleep(_SECOND_TRY_SECONDS)
        return once(ask, left)
