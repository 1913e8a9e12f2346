"""A Hub model's small files: taking them from peers, whether or not the Hub answers, and offering them."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from huggingface_hub import constants

from rfork.caches.install import install
from rfork.caches.key import CacheKey
from rfork.caches.model_files import (
    LEADING_FILES,
    commit_caches,
    commit_identity,
    pack_commit,
    pack_revision,
    revision_identity,
)
from rfork.checkpoint.hub.record import CommitRecord
from rfork.checkpoint.hub.requests import HubDown, Token
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.hub.small_files import complete_record, small_names
from rfork.checkpoint.hub.snapshots import has_cached_weights
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError, Reason, printable
from rfork.report import CacheOutcome
from rfork.util.files import write_atomically
from rfork.util.log import format_bytes, logger

if TYPE_CHECKING:  # A front end that has its files need not import the swarm.
    from rfork.loading.files import FileSearch
    from rfork.swarm.offering.publication import Publication
    from rfork.swarm.offering.seeder import Seeder


class ModelFiles:
    """`ModelFiles` brings a Hub model's small files into the cache, for one start.

    While the Hub answers, it says which commit a revision means.
    """

    def __init__(
        self, peers: Callable[[], "FileSearch"], token: Token, timeout: float, download_dir: str | None = None
    ) -> None:
        """`peers` raises ForkError if they may not be asked. With a `download_dir`, files go there too."""
        self.outage: str | None = None
        """What is wrong with the Hub, if this start has gone on without it."""
        self.outcomes: dict[Revision, CacheOutcome] = {}
        self._commits: dict[Revision, HubCommit | None] = {}
        self._peers = peers
        self._token = token
        self._timeout = timeout
        self._download_dir = download_dir

    def obtain(self, revision: Revision) -> HubCommit | None:
        """Fetch a revision's files and return its commit, or None to leave that to the caller's own requests.

        Offline, raises ForkError if no peer supplies the files.
        """
        if revision not in self._commits:
            started = time.monotonic()
            try:
                self._commits[revision], outcome = self._obtain(revision)
            except ForkError as error:
                if constants.HF_HUB_OFFLINE:
                    raise
                logger.warning("rfork: waiting for the hub, since %s", printable(error.detail))
                outcome = CacheOutcome(source="origin", reason=error.reason.value, detail=error.detail)
            self.outcomes[revision] = outcome.model_copy(update={"seconds": time.monotonic() - started})
        return self._commits.get(revision)

    def commits(self) -> list[tuple[str, str, str]]:
        """Return each repository and revision, with its commit. If the caller had to wait for that, it is in
        the cache.
        """
        commits = {revision: revision.cached() for revision in self.outcomes if revision not in self._commits}
        commits |= {revision: hub.commit for revision, hub in self._commits.items() if hub}
        return [
            (revision.repository, revision.name, commit) for revision, commit in commits.items() if commit
        ]

    def take(self, hub: HubCommit) -> CacheOutcome:
        """Install the files of this commit, unless they are here. Its listing is the Hub's, or empty."""
        outcome = self._take(hub)
        _note_missing_files(hub)
        return outcome

    def _take(self, hub: HubCommit) -> CacheOutcome:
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
            return self.do_without_hub(revision, "HF_HUB_OFFLINE is set")
        if self.outage:
            with suppress(ForkError):
                return self.do_without_hub(revision, self.outage)
        try:
            hub = revision.ask_hub(self._token, self._timeout)
        except HubDown as outage:
            why = f"the hub at {constants.ENDPOINT} is down ({printable(str(outage))})"
            found = self.do_without_hub(revision, why)
            logger.warning("rfork: %s, so the cache stands in for it", why)
            self.outage = why
            return found
        except Exception:  # noqa: BLE001 - it denies or does not know the model, which the caller will be told too
            return None, CacheOutcome(source="origin")
        self.outage = None
        with suppress(OSError):  # A cache may be read-only.
            revision.note(hub.commit)
        return hub, self.take(hub)

    def do_without_hub(self, revision: Revision, why: str) -> tuple[HubCommit, CacheOutcome]:
        """Return the commit that the cache or the peers name, and take its files.

        It raises ForkError, with `why` the Hub is not asked.
        """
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
        """With the time at which the Hub told a peer, unless it is the cache's word."""
        cached = revision.cached()
        hub = HubCommit(revision.repository, cached or "")
        # A cache that has only what peers gave it must not cling to a commit that they have all left.
        is_own = is_usable(hub) and (has_cached_weights(hub) or not CommitRecord.read(hub))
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
        if record := CommitRecord.read(hub):
            others = [HubCommit(hub.repository, hub.commit, self._download_dir)] if self._download_dir else []
            return all(map(record.is_at_hand, (hub, *others)))
        if hub.listing:
            return all((hub.snapshot / name).exists() for name in small_names(hub.listing))
        return is_usable(hub) and has_cached_weights(hub)


def is_usable(hub: HubCommit) -> bool:
    """Return whether the snapshot has a configuration or a tokenizer."""
    return any((hub.snapshot / name).exists() for name in LEADING_FILES)


def _note_missing_files(hub: HubCommit) -> None:
    """Without the Hub, transformers needs the cache's word that a repository has no config.json."""
    if (record := CommitRecord.read(hub)) and record.is_complete:
        for name in set(LEADING_FILES) - record.files.keys():
            with suppress(OSError):  # A cache may be read-only.
                write_atomically(hub.snapshot.parents[1] / ".no_exist" / hub.commit / name, b"")


def offer_model_files(
    seeder: "Seeder", revision: Revision, commit: str, token: Token = None
) -> list["Publication"]:
    """Offer a commit's small files, and download those that the cache lacks.

    A failure is logged, and costs only the offer.
    """
    hub, publications = HubCommit(revision.repository, commit), []
    try:
        key = CacheKey.of(seeder.settings)
        record = complete_record(hub, token, seeder.settings.stall_timeout)
        if all(p.manifest.identity != commit_identity(hub, key) for p in seeder.offered(files=True)):
            files = pack_commit(hub, record, key)
            publications.append(seeder.publish(files.payload(), f"the files of {hub.repository}"))
        if note := pack_revision(revision, commit, key):
            publications.append(seeder.publish(note.payload(), f"the commit of {revision}"))
    except (CheckpointError, ForkError) as error:
        if not seeder.draining:
            logger.warning("rfork: the files of %s are not offered: %s", revision, printable(str(error)))
    return publications
