"""Which commit a revision means: the hub's word, and the note of it in the cache."""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import repo_folder_name

from rfork import threads
from rfork.checkpoint.downloads import COMMIT
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.ranges import first_line
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError

Token = str | bool | None

_TOO_MANY_REQUESTS = 429
_SECOND_TRY_SECONDS = 0.5


class HubDown(CheckpointError):
    """The hub refuses connections, fails or is silent."""


class HubBusy(HubDown):
    """The hub limits our rate, so waiting would help."""


@dataclass(frozen=True)
class Revision:
    """A branch, tag or commit of a model."""

    repository: str
    name: str

    def __str__(self) -> str:
        return f"{self.repository}@{self.name}"

    @property
    def is_commit(self) -> bool:
        """Whether it can mean nothing else."""
        return bool(COMMIT.fullmatch(self.name))

    @property
    def refs(self) -> Path:
        """The cache's folder with a file for each revision that it knows."""
        folder = repo_folder_name(repo_id=self.repository, repo_type="model")
        return Path(constants.HF_HUB_CACHE, folder, "refs")

    def cached(self) -> str | None:
        """The commit, as far as the cache knows."""
        with suppress(OSError, ValueError):
            commit = self.name if self.is_commit else (self.refs / self.name).read_text().strip()
            return commit if COMMIT.fullmatch(commit) else None
        return None

    def note(self, commit: str, confirmed_at: int | None = None) -> None:
        """The file's time, in nanoseconds, is when the hub last said so. Raises OSError."""
        if not self.is_commit:
            write_whole(path := self.refs / self.name, commit.encode())
            os.utime(path, ns=(confirmed_at or time.time_ns(),) * 2)

    def ask_hub(self, token: Token, timeout: float) -> HubCommit | None:
        """With its listing. None if the hub denies or does not know it. Raises HubDown within `timeout`."""

        def ask(_deadline: float) -> HubCommit | None:
            try:
                return self._listed(token, timeout)
            except HubDown:
                time.sleep(_SECOND_TRY_SECONDS)
                return self._listed(token, timeout)

        with suppress(ForkError):
            return threads.within(timeout, ask)
        raise HubDown(f"no answer within {timeout:g} s")

    def _listed(self, token: Token, timeout: float) -> HubCommit | None:
        try:
            info = HfApi(token=token).model_info(
                self.repository, revision=self.name, files_metadata=True, timeout=timeout
            )
        except HfHubHTTPError as error:
            if (status := error.response.status_code) < 500 and status != _TOO_MANY_REQUESTS:
                return None
            raise (HubDown if status >= 500 else HubBusy)(f"HTTP {status}") from error
        except Exception as error:  # Its HTTP library, and so the errors, differ from release to release.
            raise HubDown(first_line(error)) from error
        if not COMMIT.fullmatch(info.sha or ""):
            return None
        hub = HubCommit(self.repository, str(info.sha))
        hub.take_listing(info, timeout)
        return hub


def write_whole(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rfork-", dir=path.parent) as folder:
        (draft := Path(folder, "draft")).write_bytes(content)
        draft.replace(path)
