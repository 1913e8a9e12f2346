"""The client through which vLLM asks the Hub. What the cache knows of a commit, the Hub is not asked again."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from huggingface_hub.utils._safetensors import SafetensorsFileMetadata, TensorInfo

from rfork.checkpoint.hub.record import CommitRecord, header_path
from rfork.checkpoint.hub.requests import HubDown, as_outage, needs_hub, patiently
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.hub.small_files import read_header
from rfork.checkpoint.hub.stand_in import intercept_requests, is_standing_in, known_names
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError

_Result = TypeVar("_Result")


class RecordedHub(HfApi):
    """This client answers from the cache what that knows of a commit.

    vLLM picks a format by the listing, and dtypes, tied heads and quantized layers by the headers.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._has_given_up = False
        intercept_requests()

    def list_repo_files(self, repo_id: str, **options: Any) -> list[str]:
        names = _names(repo_id, options)
        return super().list_repo_files(repo_id, **options) if names is None else list(names)

    def file_exists(self, repo_id: str, filename: str, **options: Any) -> bool:
        if (names := _names(repo_id, options)) is not None:
            return filename in names
        return self._insist(partial(super().file_exists, repo_id, filename, **options))

    def parse_safetensors_file_metadata(
        self, repo_id: str, filename: str, **options: Any
    ) -> SafetensorsFileMetadata:
        if hub := _commit(repo_id, options):
            with suppress(OSError, CheckpointError):
                header = json.loads(_header(hub, filename))
                metadata = header.pop("__metadata__", None) or {}
                tensors = {
                    name: TensorInfo(fields["dtype"], fields["shape"], tuple(fields["data_offsets"]))
                    for name, fields in header.items()
                }
                return SafetensorsFileMetadata(metadata, tensors)
        return self._insist(partial(super().parse_safetensors_file_metadata, repo_id, filename, **options))

    def snapshot_download(self, repo_id: str, **options: Any) -> Any:
        """Download a snapshot.

        A start that has skipped an outage waits for its end here, if it needs weights or an adapter after all.
        """
        download = partial(super().snapshot_download, repo_id, **options)
        if _is_downloaded(repo_id, options):
            return download()
        context, has_skipped_a_wait = copy_context(), is_standing_in()
        context.run(needs_hub.set, True)
        try:
            return context.run(download)
        except Exception as error:  # Its HTTP library, and so the errors, differ from release to release.
            if not (has_skipped_a_wait and error.__cause__ and as_outage(error)):
                raise
        asked: dict[str, Any] = {name: options.get(name) for name in ("revision", "repo_type", "token")}
        self._insist(partial(self.repo_info, repo_id, **asked))
        return context.run(download)

    def _insist(self, request: Callable[[], _Result]) -> _Result:
        """The library does not retry these, and vLLM would go on without the answer. It asks often, so we wait once."""
        if self._has_given_up:
            return request()
        try:
            return patiently(lambda _: request(), 0)
        except HubDown:
            self._has_given_up = True
            raise


def _commit(repository: str, options: dict[str, Any]) -> HubCommit | None:
    asked = options.get("revision") or constants.DEFAULT_REVISION
    revision = Revision(repository, getattr(asked, "resolved", asked))
    is_settled = revision.is_commit or constants.HF_HUB_OFFLINE or is_standing_in()
    if options.get("repo_type") in (None, "model") and is_settled and (commit := revision.cached()):
        return HubCommit(repository, commit)
    return None


def _names(repository: str, options: dict[str, Any]) -> Collection[str] | None:
    if (hub := _commit(repository, options)) is None:
        return None
    if constants.HF_HUB_OFFLINE:
        return record.files if (record := CommitRecord.read(hub)) else None
    return known_names(hub)


def _header(hub: HubCommit, name: str) -> bytes:
    if is_standing_in() and (hub.snapshot / name).exists():
        return read_header(hub.describe([name])[name].open())
    return header_path(hub, name).read_bytes()


def _is_downloaded(repository: str, options: dict[str, Any]) -> bool:
    if (hub := _commit(repository, options)) is None or (names := known_names(hub)) is None:
        return False
    snapshot = HubCommit(repository, hub.commit, options.get("cache_dir")).snapshot
    wanted = filter_repo_objects(
        names, allow_patterns=options.get("allow_patterns"), ignore_patterns=options.get("ignore_patterns")
    )
    return all((snapshot / name).exists() for name in wanted)
