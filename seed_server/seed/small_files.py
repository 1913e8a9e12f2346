"""The small files of a MODEL that is a hub id."""

from contextlib import ExitStack, closing, suppress

from rfork.checkpoint.locations import HubCommit
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.loading.file_search import FileSearch
from rfork.swarm.offering.publication import Publication
from rfork.swarm.offering.seeder import Seeder


def offer_small_files(checkpoint: Checkpoint, seeder: Seeder) -> list[Publication]:
    """From a peer if one has them, else from the hub."""
    settings, hub = seeder.settings, checkpoint.location
    if settings.caches == "off" or not isinstance(hub, HubCommit):
        return []
    # These need huggingface_hub, which a seed of folders may lack.
    from rfork.checkpoint.hub_cache.revisions import Revision
    from rfork.loading.model_file_offers import offer_model_files
    from rfork.loading.model_files import ModelFiles

    revision = Revision.parse(checkpoint.name)
    with ExitStack() as stack:
        ModelFiles(
            lambda: stack.enter_context(closing(FileSearch(settings))), None, settings.stall_timeout
        ).take(hub)
    if hub.listing:
        with suppress(OSError):  # A cache may be read-only.
            revision.note(hub.commit)
    return offer_model_files(seeder, revision, hub.commit)
