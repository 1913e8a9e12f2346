"""Letting vLLM pick a Hub model's files as in a load, while empty files stand in for its downloads."""

import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from vllm.model_executor.model_loader import weight_utils

from rfork.checkpoint.locations import HubCommit
from rfork.vllm import patching

_Patterns = list[str] | str | None


class _DryHub:
    """The methods of `HfApi` and `HfFileSystem` that vLLM downloads weights with."""

    def __init__(self, hub: HubCommit, folder: Path) -> None:
        self._hub = hub
        self._folder = folder
        # vLLM loads what it finds in the snapshot, even a file that this download would ignore.
        for name in hub.cached():
            self._place(name).symlink_to((hub.snapshot / name).absolute())

    def ls(self, path: str, **_: object) -> list[str]:
        if not self._hub.listing:
            raise OSError("the hub has not listed the files")
        paths = (f"{self._hub.repository}/{name}" for name in self._hub.listing)
        return [file for file in paths if posixpath.dirname(file) == path.rstrip("/")]

    def snapshot_download(
        self, *_: object, allow_patterns: _Patterns = None, ignore_patterns: _Patterns = None, **__: object
    ) -> str:
        for name in filter_repo_objects(
            self._hub.listing, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            if not (path := self._place(name)).exists():
                path.touch()
        return str(self._folder)

    def hf_hub_download(self, *, filename: str, subfolder: str | None = None, **_: object) -> str:
        """Only an index is asked for, and vLLM reads it."""
        name = posixpath.join(subfolder or "", filename)
        if name not in self._hub.names():
            raise EntryNotFoundError(name)
        path = self._place(name)
        path.unlink(missing_ok=True)
        path.symlink_to(self._hub.locate(name).absolute())
        return str(path)

    def _place(self, name: str) -> Path:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


@contextmanager
def dry_download(hub: HubCommit) -> Iterator[Path]:
    """Give the directory that vLLM takes for the snapshot while the block runs."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rfork-listing-")))
        dry = _DryHub(hub, folder)
        for name in ("hf_api", "hf_fs"):
            stack.enter_context(patching.replaced(weight_utils, name, lambda: dry))
        yield folder
