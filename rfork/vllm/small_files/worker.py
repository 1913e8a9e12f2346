"""A worker's part: having the files that its front end had, and offering them."""

import os
from contextlib import closing, suppress
from weakref import WeakSet

from huggingface_hub import constants
from vllm.config import VllmConfig

from rfork.caches.file_set import pack
from rfork.caches.key import CacheKey
from rfork.checkpoint.hub.requests import Token
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.hub.stand_in import stand_in_for
from rfork.checkpoint.locations import HubCommit
from rfork.errors import ForkError
from rfork.loading.files import FileSearch
from rfork.loading.model_files import ModelFiles, is_usable, offer_model_files
from rfork.swarm.offering.seeder import Seeder
from rfork.util import threads
from rfork.vllm.small_files.model_info import model_info_cache, model_info_identity
from rfork.vllm.small_files.summary import Summary
from rfork.vllm.storage import settings_of

# A worker may load its model more than once.
_offering: WeakSet[Seeder] = WeakSet()


def follow_front_end(config: VllmConfig) -> None:
    """Fetch the front end's small files if they are missing here.

    Under Ray, a worker may be on a host that has no front end, and so an empty cache.
    """
    summary, settings = Summary.of(config.load_config), settings_of(config.load_config)
    stand_in_for(summary.commits, settings.stall_timeout, is_hub_down=summary.is_hub_down)
    if summary.is_offline:
        constants.HF_HUB_OFFLINE, os.environ["HF_HUB_OFFLINE"] = True, "1"
    elif not summary.is_hub_down:
        return
    for repository, name, commit in summary.commits if settings.caches != "off" else ():
        if not is_usable(hub := HubCommit(repository, commit)):
            with suppress(ForkError, OSError), closing(FileSearch(settings)) as peers:
                ModelFiles(lambda: peers, None, settings.stall_timeout, config.load_config.download_dir).take(
                    hub
                )
                Revision(repository, name).note(commit, confirmed_at=1)


def offer_files(summary: Summary, seeder: Seeder, token: Token) -> None:
    """Offer the front end's small files, in the background.

    The first replica may have headers and a few files to download.
    """
    if seeder.settings.caches != "off" and seeder not in _offering:
        _offering.add(seeder)
        threads.start("files", _offer, summary, seeder, token)


def _offer(summary: Summary, seeder: Seeder, token: Token) -> None:
    for name, module_hash in summary.model_infos.items():
        with suppress(ForkError):
            key = CacheKey.of(seeder.settings)
            files = pack(model_info_identity(name, module_hash, key), [model_info_cache(name)], key)
            # A read-only cache may still have the file of another vLLM.
            if module_hash.encode() in bytes(files.buffer.view):
                seeder.publish(
                    files.payload(), f"the model info of {name.removesuffix('.json').split('-')[-1]}"
                )
    for repository, name, commit in summary.commits:
        offer_model_files(seeder, Revision(repository, name), commit, token)
