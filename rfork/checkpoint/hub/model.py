"""A checkpoint on the Hugging Face Hub, pinned to a commit. Its weights are downloaded only if needed."""

from functools import partial

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from rfork.checkpoint.content import Content, Selection
from rfork.checkpoint.files import File
from rfork.checkpoint.hub.requests import HubDown, note_outage, patiently, why_failed
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import alike_formats, choose_files
from rfork.checkpoint.stamps import unreadable_named
from rfork.checkpoint.stored import Checkpoint, list_local_tensors
from rfork.settings import Settings
from rfork.util.log import logger


class HubModel(Checkpoint):
    """`HubModel` is a MODEL that is a Hub id, with or without a revision."""

    location: HubCommit

    def __init__(self, name: str, settings: Settings, waits: bool) -> None:
        super().__init__(name)
        disable_progress_bars()
        self._revision = Revision.parse(name)
        self._format = settings.storage_format
        self._cache = constants.HF_HUB_CACHE
        self._files: list[str] = []
        with unreadable_named(self._cache):
            try:
                self.location = self._ask_hub(settings.stall_timeout, waits)
            except HubDown as outage:
                self._make_do_with_cache(outage)
            else:
                self._choose()
        self.content = Content(self._select, settings)

    def _ask_hub(self, timeout: float, waits: bool) -> HubCommit:
        revision = self._revision
        try:
            if waits:
                return patiently(partial(HubCommit.ask_hub, revision.repository, revision.name), timeout)
            return revision.ask_hub(None, timeout)
        except GatedRepoError:
            raise CheckpointError(
                f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from None
        except RepositoryNotFoundError:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on the hub: check it, and set HF_TOKEN if it is private"
            ) from None
        except RevisionNotFoundError:
            raise CheckpointError(
                f"{revision.repository} has no revision {revision.name}: name a branch, a tag or a commit"
            ) from None
        except Exception as error:  # noqa: BLE001 - its HTTP library differs from release to release
            raise HubDown(
                f"{self.name} is not a folder, and the hub did not supply it ({why_failed(error)}): "
                "check the name, the network and the room in HF_HOME"
            ) from None

    def _make_do_with_cache(self, outage: HubDown) -> None:
        """An outage of the Hub is when a warm cluster is needed most, and the commit is enough to ask peers."""
        if (commit := self._revision.cached()) is None:
            raise outage
        note_outage()
        logger.info("rfork: taking %s to be commit %s, without the hub", self.name, commit)
        self.location = HubCommit(self._revision.repository, commit)
        try:
            self._choose()
        except CheckpointError:
            if self._format != "auto":
                raise outage from None
            self._files, self.unreadable = [], str(outage)

    def _choose(self) -> None:
        hub = self.location
        self._files = choose_files(self.name, hub.names(), self._format, hub.locate)
        if set(self._files) <= set(hub.cached()):
            self.tensors = list_local_tensors([hub.snapshot / file for file in self._files])
            self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        elif all(sizes := [hub.listing.get(file, File()).size or 0 for file in self._files]):
            self.nbytes = sum(sizes)

    def _select(self) -> Selection:
        with unreadable_named(self._cache):
            files = self.location.describe(self._files)
            formats = alike_formats(self._format, self.location.names() if files else None)
            return Selection(formats, files, self.location.commit_name(files))
