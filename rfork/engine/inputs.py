"""Everything that a storage load of one model would read, as the parts of its identities."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from rfork.checkpoint.content import Content, Selection, checkpoint_identity
from rfork.checkpoint.files import Files
from rfork.checkpoint.hub.file import HubFile
from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import alike_formats
from rfork.checkpoint.side_files import check_dense_weights, config_depends_on_weights, side_files_digest
from rfork.checkpoint.stored import is_slow
from rfork.engine.interface import Configuration, StorageLoader, StorageUnreachable
from rfork.engine.own_files import OwnFiles
from rfork.errors import ForkError, Reason
from rfork.payload import OfferedNames
from rfork.protocol.configs import SMALL_FILES
from rfork.protocol.identity import COMMIT_NAME, CONTENT_RULE, Identity, digest_of
from rfork.settings import Settings

if TYPE_CHECKING:
    from rfork.engine.checkpoint_load import CheckpointFeed


class Inputs:
    """`Inputs` is everything that a storage load of one model would read.

    It lasts however often the model is built. Failures are ForkErrors.
    """

    def __init__(self, configuration: Configuration, storage: StorageLoader, settings: Settings) -> None:
        self.content: Content | None = None
        self.checkpoint: Identity | None = None
        """What a checkpoint seed must offer, if one can feed this model."""
        self.has_no_files = False
        self.traits = dict(CONTENT_RULE)
        self.own_files = OwnFiles(configuration, settings)
        self._select: Callable[[], Selection] = partial(Selection, ())
        self._configuration, self._storage, self._settings = configuration, storage, settings

    @property
    def location(self) -> Location:
        """Return where the model's small files are. It raises CheckpointError."""
        return self._storage.location()

    def note_side_files(self) -> None:
        """Call before the model is built, which reads them."""
        try:
            if "side_files" not in self.traits:
                self.traits[SMALL_FILES] = self.own_files.small_files(self.location)
                self.traits["side_files"] = self._side_files()
        except CheckpointError as error:
            raise ForkError(Reason.NO_IDENTITY, str(error)) from None

    def identify(self, model: nn.Module) -> None:
        """Work out which files the model's weights come from.

        It raises if the weights that storage would give cannot be told from others.
        """
        if self.content is not None:
            return
        self.note_side_files()
        settings = self._settings
        self.traits["tokenizer"] = self._configuration.tokenizer_digest(model)
        files = self._storage.weight_files(model)
        self.traits |= files.traits
        problem = f"{self._configuration.name} has no weight files"
        try:
            try:
                self._select = files.select
                content = Content(self._select, settings)
                self.has_no_files = content.name is None or content.name.startswith(COMMIT_NAME)
            except StorageUnreachable as error:
                problem = str(error)
                content = Content(partial(Selection, alike_formats(files.storage_format, None)), settings)
            if content.name is None and settings.weights_version is None:
                raise CheckpointError(problem)
            location = self.location
            self.traits |= self.own_files.identify(model, location, self._weight_files)
            # Without files, nothing would show that a seed holds the ones that such a model picks.
            picks_files = files.is_chosen_by_model and content.name is None
            is_unlisted = self.has_no_files and content.name is not None
            if is_unlisted:
                check_dense_weights(location)
            if files.is_one_checkpoint and not (
                self.own_files.opens_weight_files
                or picks_files
                or (is_unlisted and config_depends_on_weights(location))
            ):
                self.checkpoint = checkpoint_identity(content.name, location, settings)
        except CheckpointError as error:
            raise ForkError(Reason.NO_IDENTITY, str(error)) from None
        self.content = content

    def can_share_reading(self) -> bool:
        """Return whether ranges of the files can be read in place of the engine's loader."""
        if self.checkpoint is None or self.content is None or self._settings.shared_reading == "never":
            return False
        try:
            files = self.content.open()
        except CheckpointError:
            return False
        return bool(files) and all(name.endswith(".safetensors") for name in files)

    def gains_by_sharing(self, is_alone: Callable[[], bool]) -> bool:
        """Return whether sharing the reading pays.

        It does not if storage is fast, if the user has chosen how to read it, or if this instance `is_alone` and the
        engine has a faster way.
        """
        if self._settings.shared_reading == "always":
            return True
        if self._storage.is_tuned_by_user() or self.content is None:
            return False
        try:
            files = self.content.open().values()
            remote = next((file for file in files if isinstance(file, HubFile)), None)
            return is_slow(files) and not (remote and remote.comes_through_xet() and is_alone())
        except CheckpointError:
            return False

    def offered_as(self, feed: "CheckpointFeed | None") -> tuple[str | None, OfferedNames]:
        """Return the content of the weights that were just loaded, and all their names."""
        if self.content is None:
            raise ForkError(Reason.NO_IDENTITY, "the weight files have not been identified")
        self.own_files.check_nothing_else_was_read(self.location, self._weight_files)
        if feed and (reading := feed.reading) and reading.begun_with:
            # Pass the content on, though this replica may have no files.
            return reading.manifest.identity.content, reading.names
        self._check_unchanged(self.content)
        return self.content.name, self.content.offered_names()

    def _check_unchanged(self, content: Content) -> None:
        """Weights whose files were replaced while they were being read match no identity."""
        try:
            content.check_unchanged()
            small_files = self.own_files.small_files(self.location)
            if (self._side_files(), small_files) != (self.traits["side_files"], self.traits[SMALL_FILES]):
                raise CheckpointError("the files beside the weights changed while they were being read")
        except CheckpointError as error:
            raise ForkError(Reason.WEIGHTS_CHANGED, str(error)).with_remedy(
                Reason.STORAGE_CHANGED.remedy
            ) from None

    def _weight_files(self) -> Files:
        """Those that the loader reads, as far as they can be listed."""
        with suppress(CheckpointError):
            return self._select().files
        return {}

    def _side_files(self) -> str:
        beside = side_files_digest(self._storage.location(), self._configuration.side_file_endings)
        named = self._configuration.named_files()
        return digest_of([beside, named]) if named else beside
