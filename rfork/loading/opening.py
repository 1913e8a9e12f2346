"""Opening a checkpoint by its name. An outage of the Hub is waited out, unless the cache or a peer has the weights."""

from collections.abc import Collection
from contextlib import closing, suppress
from functools import partial

from rfork.checkpoint import stored
from rfork.checkpoint.content import checkpoint_identity
from rfork.checkpoint.hub.requests import HubDown
from rfork.checkpoint.stored import Checkpoint
from rfork.errors import ForkError
from rfork.loading.files import FileSearch
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode


def open_checkpoint(name: str, settings: Settings, also_ask: Collection[str] = ()) -> Checkpoint:
    """Open a checkpoint by its name, and wait out an outage of the Hub only if no peer has the weights.

    `also_ask` are seeds beside those that discovery names. It raises RforkError.
    """
    open_at_once = partial(stored.open_checkpoint, name, settings, waits=False)
    with suppress(HubDown):
        try:
            checkpoint = open_at_once()
        except HubDown as outage:
            _take_small_files(name, settings, outage)
            checkpoint = open_at_once()
        if not checkpoint.unreadable or _is_offered(checkpoint, settings, also_ask):
            return checkpoint
    return stored.open_checkpoint(name, settings)


def _take_small_files(name: str, settings: Settings, outage: HubDown) -> None:
    """With them comes a peer's word on which commit the revision means. Raises the outage if no peer has them."""
    # These need huggingface_hub, which a reader of directories may lack.
    from rfork.checkpoint.hub.revisions import Revision
    from rfork.loading.model_files import ModelFiles

    if settings.caches == "off":
        raise outage
    try:
        with closing(FileSearch(settings)) as peers:
            ModelFiles(lambda: peers, None, settings.stall_timeout).do_without_hub(
                Revision.parse(name), str(outage)
            )
    except ForkError:
        raise outage from None


def _is_offered(checkpoint: Checkpoint, settings: Settings, also_ask: Collection[str]) -> bool:
    identity = checkpoint_identity(checkpoint.content.name, checkpoint.location, settings)
    with SwarmNode(settings, listen=False) as node:
        finder = Finder(node, Journal(checkpoint.name), checkpoint.content, also_ask=also_ask)
        survey = finder.survey(identity).wait(lambda survey: bool(finder.candidates(survey, identity)))
        return bool(finder.candidates(survey, identity))
