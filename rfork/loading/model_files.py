"""Bringing a hub model's small files into the cache from peers, whether or not the hub answers."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from huggingface_hub import constants

from rfork.checkpoint.hub_cache.record import Record
from rfork.checkpoint.hub_cache.revisions import HubBusy, HubDown, Revision, Token
from rfork.checkpoint.hub_cache.small_files import has_cached_weights, small_names
from rfork.checkpoint.locations import HubCommit
from rfork.errors import ForkError, Reason, printable
from rfork.files.install import install
from rfork.files.model_files import LEADING_FILES, commit_caches, commit_identity, revision_identity
from rfork.log import format_bytes, logger
from rfork.report import CacheOutcome

if TYPE_CHECKING:
    from rfork.loading.file_search import FileSearch


class ModelFiles:
    """For one start. While the hub answers, it says which commit a revision means."""

    def __init__(
        self, peers: Callable[[], "FileSearch"], token: Token, timeout: float, download_dir: str | None = None
    ) -> None:
        """`peers` raises ForkError if they may not be asked. With a `download_dir`, files go there too."""
        self.outage: str | None = None
        """What is wrong with the hub, if that has made this process go offline."""
        self.commits: dict[Revision, HubCommit | None] = {}
        self.outcomes: list[CacheOutcome] = []
        self._peers = peers
        self._token = token
        self._timeout = timeout
        self._download_dir = download_dir

    def obtain(self, revision: Revision) -> HubCommit | None:
        """None leaves the answer to the hub. Raises ForkError if neither it nor a peer can supply the files."""
        if revision not in self.commits:
            started = time.monotonic()
            self.commits[revision], outcome = self._obtain(revision)
            self.outcomes.append(outcome.model_copy(update={"seconds": time.monotonic() - started}))
        return self.commits[revision]

    def take(self, hub: HubCommit) -> CacheOutcome:
        """Install the files of this commit, unless they are here. Its listing is the hub's, or empty."""
        if self._has_everything(hub):
            return CacheOutcome(source="local")
        try:
            peers = self._peers()
            is_needed = not (hub.listing or is_usable(hub))
            files, seeds = peers.fetch(commit_identity(hub, peers.key), is_needed=is_needed)
            entries = install(files, commit_caches(hub))
            if self._download_dir:
                install(files, commit_caches(HubCommit(hub.repository, hub.commit, self._download_dir)))
        except ForkError as error:
            return CacheOutcome(source="origin", reason=error.reason.value, detail=error.detail)
        nbytes = files.manifest.nbytes
        logger.info(
            "rfork: the files of %s at %s came from %s (%s)",
            *(printable(hub.repository), hub.commit, ", ".join(seeds), format_bytes(nbytes)),
        )
        return CacheOutcome(source="peer", bytes=nbytes, seeds=seeds, entries=entries)

    def _obtain(self, revision: Revision) -> tuple[HubCommit | None, CacheOutcome]:
        if constants.HF_HUB_OFFLINE:
            return self._do_without_hub(revision, self.outage or "HF_HUB_OFFLINE is set")
        try:
            hub = revision.ask_hub(self._token, self._timeout)
        except HubDown as error:
            return self._sit_out(revision, error)
        if hub is None:
            return None, CacheOutcome(source="origin")
        with suppress(OSError):  # A cache may be read-only.
            revision.note(hub.commit)
        return hub, self.take(hub)

    def _sit_out(self, revision: Revision, outage: HubDown) -> tuple[HubCommit | None, CacheOutcome]:
        why = f"the hub at {constants.ENDPOINT} is down ({printable(str(outage))})"
        try:
            found = self._do_without_hub(revision, why)
        except ForkError as error:
            if isinstance(outage, HubBusy):
                return None, CacheOutcome(source="origin", reason=error.reason.value, detail=error.detail)
            raise
        logger.warning("rfork: %s, so this process goes on as with HF_HUB_OFFLINE=1", why)
        self.outage = why
        go_offline()
        return found

    def _do_without_hub(self, revision: Revision, why: str) -> tuple[HubCommit, CacheOutcome]:
        try:
            commit, confirmed_at = self._commit_of(revision)
            hub = HubCommit(revision.repository, commit)
            if (outcome := self.take(hub)).reason:
                if not is_usable(hub):
                    raise ForkError(Reason(outcome.reason), outcome.detail)
                outcome = outcome.model_copy(update={"source": "local"})
            if confirmed_at:
                revision.note(commit, confirmed_at)
        except (ForkError, OSError) as error:
            cause = error if isinstance(error, ForkError) else ForkError(Reason.CANNOT_INSTALL, str(error))
            raise ForkError(
                cause.reason,
                f"the files of {revision} are in neither a folder nor {constants.HF_HUB_CACHE}, {why}, "
                f"and no peer supplied them: {cause.detail}",
            ) from None
        return hub, outcome

    def _commit_of(self, revision: Revision) -> tuple[str, int | None]:
        """With the time at which the hub told a peer, unless it is the cache's word."""
        cached = revision.cached()
        hub = HubCommit(revision.repository, cached or "")
        # A cache that has only what peers gave it must not cling to a commit that they have all left.
        is_own = is_usable(hub) and (has_cached_weights(hub) or not Record.read(hub))
        if cached and (revision.is_commit or is_own):
            return cached, None
        try:
            peers = self._peers()
            identity = revision_identity(revision, None, peers.key)
            manifests = peers.manifests(identity, is_needed=not cached)
        except ForkError:
            if cached:
                return cached, None
            raise
        if cached and any(manifest.identity.content == cached for manifest in manifests):
            return cached, None
        latest = max(manifests, key=lambda manifest: manifest.written_at)
        return str(latest.identity.content), latest.written_at

    def _has_everything(self, hub: HubCommit) -> bool:
        if record := Record.read(hub):
            others = [HubCommit(hub.repository, hub.commit, self._download_dir)] if self._download_dir else []
            return all(map(record.is_at_hand, (hub, *others)))
        if hub.listing:
            return all((hub.snapshot / name).exists() for name in small_names(hub.listing))
        return is_usable(hub) and has_cached_weights(hub)


def is_usable(hub: HubCommit) -> bool:
    """Whether the snapshot has a configuration or a tokenizer."""
    return any((hub.snapshot / name).exists() for name in LEADING_FILES)


def go_offline() -> None:
    """For this process and its children. Nothing else keeps huggingface_hub and vLLM from their retries."""
    constants.HF_HUB_OFFLINE = True
    os.environ["HF_HUB_OFFLINE"] = "1"
