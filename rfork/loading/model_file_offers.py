"""Offering a hub model's small files, and the commit that its revision means."""

from rfork.caches.key import CacheKey
from rfork.caches.model_files import commit_identity, pack_commit, pack_revision
from rfork.checkpoint.hub_cache.revisions import Revision
from rfork.checkpoint.hub_cache.small_files import complete_record
from rfork.checkpoint.hub_requests import Token
from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError, printable
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import Seeder
from rfork.util.log import logger


def offer_model_files(
    seeder: Seeder, revision: Revision, commit: str, token: Token = None
) -> list[Publication]:
    """It may download what the cache lacks. A failure is logged, and costs only the offer."""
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
