"""The client through which vLLM asks the hub. What a commit's record knows, the hub is not asked again."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import HfApi, constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils._safetensors import SafetensorsFileMetadata, TensorInfo

if TYPE_CHECKING:
    from rfork.checkpoint.hub_cache.record import Record
    from rfork.checkpoint.locations import HubCommit


class RecordedHub(HfApi):
    """vLLM picks a format by the listing, and dtypes, tied heads and quantized layers by the headers.

    Every vLLM process imports this file, so the rest of rfork is imported on use.
    """

    def list_repo_files(self, repo_id: str, **options: Any) -> list[str]:
        found = _recorded(repo_id, options)
        return list(found[1].files) if found else super().list_repo_files(repo_id, **options)

    def file_exists(self, repo_id: str, filename: str, **options: Any) -> bool:
        found = _recorded(repo_id, options)
        return filename in found[1].files if found else super().file_exists(repo_id, filename, **options)

    def parse_safetensors_file_metadata(
        self, repo_id: str, filename: str, **options: Any
    ) -> SafetensorsFileMetadata:
        if found := _recorded(repo_id, options):
            from rfork.checkpoint.hub_cache.record import header_path

            with suppress(OSError):
                header = json.loads(header_path(found[0], filename).read_bytes())
                metadata = header.pop("__metadata__", None) or {}
                tensors = {
                    name: TensorInfo(fields["dtype"], fields["shape"], tuple(fields["data_offsets"]))
                    for name, fields in header.items()
                }
                return SafetensorsFileMetadata(metadata, tensors)
        return super().parse_safetensors_file_metadata(repo_id, filename, **options)


def _recorded(repository: str, options: dict[str, Any]) -> "tuple[HubCommit, Record] | None":
    if options.get("repo_type") not in (None, "model") or not (
        Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "rfork"
        ).is_dir()
    ):
        return None
    from rfork.checkpoint.hub_cache.record import Record
    from rfork.checkpoint.hub_cache.revisions import Revision
    from rfork.checkpoint.locations import HubCommit

    asked = options.get("revision") or constants.DEFAULT_REVISION
    revision = Revision(repository, getattr(asked, "resolved", asked))
    if (revision.is_commit or constants.HF_HUB_OFFLINE) and (commit := revision.cached()):
        record = Record.read(hub := HubCommit(repository, commit))
        if record and (record.is_complete or constants.HF_HUB_OFFLINE):
            return hub, record
    return None
