"""Listing the files that an engine's loader would read, in a directory, on the Hub or in a bucket."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os.path import relpath
from pathlib import Path

from rfork.checkpoint.content import Selection
from rfork.checkpoint.files import Files
from rfork.checkpoint.hub.record import recall_listing
from rfork.checkpoint.hub.requests import Token, is_known_down, once, patiently
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.hub.snapshots import HubSnapshot, commit_at, lacks_shards
from rfork.checkpoint.locations import HubCommit, LocalFolder
from rfork.checkpoint.object_stores import ObjectFolder, is_object_uri
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import alike_formats, has_weights, is_real
from rfork.checkpoint.stamps import unreadable_named
from rfork.engine.interface import StorageUnreachable
from rfork.settings import Settings

Listable = LocalFolder | HubCommit


@dataclass(frozen=True)
class WeightSource:
    """A weight source is one of the places from which a loader fills a model."""

    where: str
    prefix: str
    """What the loader puts before the names of its tensors."""
    locate: Callable[[], Listable]
    pick: Callable[[Listable], list[str]] | None
    """Asks the loader which files it would read there. Without that, all files count."""


class WeightListing:
    """This class lists the weight files of one model, and asks the Hub once about each revision."""

    def __init__(self, settings: Settings, token: Token = None) -> None:
        self._settings, self._token = settings, token
        self._commits: dict[tuple[Revision, str | None], HubCommit] = {}
        """By revision and cache, since a listed file knows which cache it is downloaded to."""

    def location(self, where: str, revision: Revision, cache: str | None) -> Listable:
        """Return the directory at `where`, or else the commit of the Hub. It raises StorageUnreachable."""
        if Path(where).is_dir():
            if cached := commit_at(Path(where)):
                # With a version, a directory that has no weights takes those of any seed with that label.
                return HubSnapshot(Path(where), cached, stands_for_weights=not self._settings.weights_version)
            return LocalFolder(Path(where))
        if (key := (revision, cache)) not in self._commits:
            self._commits[key] = self._commit(*key)
        return self._commits[key]

    def select(self, sources: Sequence[WeightSource], storage_format: str, *, is_usual: bool) -> Selection:
        """Return the files of all sources. It raises CheckpointError.

        Args:
            sources: The first has the model's main weights.
            storage_format: Names the family of files that the loader picks.
            is_usual: Whether the loader picks what a Hub commit's name stands for, even if nothing can be listed.
        """
        (files, location), *others = map(self._files, sources)
        if not files and (sources[0].pick is None or any(found for found, _ in others)):
            raise CheckpointError(f"{sources[0].where} lacks the main weights, and they are not all")
        for number, (source, (found, _)) in enumerate(zip(sources[1:], others, strict=True), 1):
            if files and not found:
                raise CheckpointError(f"{source.where} lacks the weights for {source.prefix!r}")
            files |= {f"/{number}/{source.prefix}/{name}": file for name, file in found.items()}
        formats = alike_formats(storage_format, location.names() if location and files else None)
        commit_name = (
            location.commit_name(files) if location and (files or (is_usual and not others)) else None
        )
        if not (files or commit_name or isinstance(location, LocalFolder)):
            raise StorageUnreachable(f"no weight files of {sources[0].where} can be listed")
        return Selection(formats, files, commit_name)

    def _files(self, source: WeightSource) -> tuple[Files, Listable | None]:
        if is_object_uri(source.where):
            try:
                objects = ObjectFolder(source.where, self._settings.stall_timeout)
            except CheckpointError as error:
                raise StorageUnreachable(str(error)) from error
            return objects.describe(objects.weight_files() if source.pick else objects.names()), None
        location = source.locate()
        with unreadable_named(source.where):
            if source.pick:
                return location.describe([] if _is_incomplete(location) else source.pick(location)), location
            names = [name for name in location.names() if not name.endswith(".md")]
            # Under other names than any loader's choice has.
            return {f"/beside/{name}": file for name, file in location.describe(names).items()}, location

    def _commit(self, revision: Revision, cache: str | None) -> HubCommit:
        """Listed by its record, else by the Hub, else by nobody."""
        token, timeout = self._token, self._settings.stall_timeout
        cached = None
        if commit := revision.cached():
            recall_listing(cached := HubCommit(revision.repository, commit, cache, token), timeout)
            if cached.listing and cached.is_listed_in_full and (revision.is_commit or is_known_down()):
                return cached
        ask = partial(HubCommit.ask_hub, revision.repository, revision.name, cache=cache, token=token)
        with suppress(Exception):  # As for the engine, the cache must then do.
            return (
                once(partial(ask, timeout), timeout)
                if cached and is_known_down()
                else patiently(ask, timeout)
            )
        if cached is None:
            raise StorageUnreachable(
                f"the commit of {revision.repository} is not known: pass it as --revision"
            )
        return cached


def picked_in(root: Path, prepare: Callable[[], Sequence[str]], where: str, subfolder: str = "") -> list[str]:
    """Return the names under `root` of the paths that a loader's `prepare` gives, or none if there are no weights."""
    try:
        paths = prepare()
    except (RuntimeError, OSError, ValueError, KeyError) as error:
        if (folder := root / subfolder).is_dir() and has_weights(folder):
            raise CheckpointError(f"the engine cannot pick the files of {where}: {error}") from error
        return []
    return [relpath(path, root) for path in paths] if any(is_real(Path(path)) for path in paths) else []


def _is_incomplete(location: Listable) -> bool:
    if isinstance(location, HubCommit):
        return not location.listing and lacks_shards(location.snapshot)
    return isinstance(location, HubSnapshot) and lacks_shards(location.path)
