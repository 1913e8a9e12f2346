"""Everything that a storage load of one model would read, as the parts of its identities."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar
from weakref import WeakKeyDictionary

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.checkpoint.content import Content, Selection, checkpoint_identity
from rfork.checkpoint.files import Files
from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import alike_formats
from rfork.checkpoint.side_files import check_dense_weights, config_depends_on_weights, side_files_digest
from rfork.checkpoint.stored.speed import is_slow
from rfork.errors import ForkError, Reason
from rfork.payload import OfferedNames
from rfork.protocol.configs import SMALL_FILES
from rfork.protocol.identity import COMMIT_NAME, CONTENT_RULE, Identity, digest_of
from rfork.settings import Settings
from rfork.vllm import side_inputs
from rfork.vllm.checkpoint_feed import CheckpointFeed
from rfork.vllm.content import Selector, StorageUnreachable
from rfork.vllm.own_files import OwnFiles
from rfork.vllm.storage import weights_location
from rfork.weights.model_code import opens_its_own_files

_OWN_READERS = ("fastsafetensors", "instanttensor")


class Inputs:
    """Lasts for one load, however often the model is built. Failures are ForkErrors."""

    of_loaded: ClassVar[WeakKeyDictionary[nn.Module, "Inputs"]] = WeakKeyDictionary()
    """Those of each model that rfork has loaded."""

    def __init__(
        self, storage: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, settings: Settings
    ) -> None:
        self.content: Content | None = None
        self.checkpoint: Identity | None = None
        """What a checkpoint seed must offer, if one can feed this model."""
        self.has_no_files = False
        self.traits = dict(CONTENT_RULE)
        self.own_files = OwnFiles(model_config, settings)
        self._select: Callable[[], Selection] = partial(Selection, ())
        self._model_config = model_config
        self._settings = settings
        self._selector = Selector(storage, model_config, settings)
        self._ignore_patterns = storage.load_config.ignore_patterns
        self._load_strategy = storage.load_config.safetensors_load_strategy
        self._quantization = vllm_config.quant_config

    @property
    def location(self) -> Location:
        """Of the model's small files. Raises CheckpointError."""
        return self._selector.configuration()

    def note_side_files(self) -> None:
        """Call before the model is built, which reads them."""
        try:
            if "side_files" not in self.traits:
                self.traits[SMALL_FILES] = self.own_files.small_files(self.location)
                self.traits["side_files"] = self._side_files()
        except CheckpointError as error:
            raise ForkError(Reason.NO_IDENTITY, str(error)) from None

    def identify(self, model: nn.Module) -> None:
        """Raises if the weights that storage would give cannot be told from others."""
        if self.content is not None:
            return
        self.note_side_files()
        selector, settings = self._selector, self._settings
        self.traits["tokenizer"] = side_inputs.tokenizer_digest(model, self._model_config)
        if not selector.can_ask:
            self.traits["storage_config"] = digest_of([settings.storage_config, self._ignore_patterns])
        sources, opens_files = selector.sources(model), opens_its_own_files(model)
        problem = f"{weights_location(self._model_config)} has no weight files"
        try:
            try:
                self._select = partial(selector.select, sources)
                content = Content(self._select, settings)
                self.has_no_files = content.name is None or content.name.startswith(COMMIT_NAME)
            except StorageUnreachable as error:
                problem = str(error)
                content = Content(partial(Selection, alike_formats(settings.storage_format, None)), settings)
            if content.name is None and settings.weights_version is None:
                raise CheckpointError(problem)
            self.traits |= self.own_files.identify(model, self.location, self._weight_files, opens_files)
            # Without files, nothing would show that a seed holds the ones that such a model picks.
            picks_files = sources[0].allow_patterns_overrides and content.name is None
            is_dummy = settings.storage_format == "dummy"
            is_unlisted = self.has_no_files and content.name is not None
            if is_unlisted:
                check_dense_weights(selector.configuration())
            if (
                selector.can_ask
                and len(sources) == 1
                and not (opens_files or picks_files or is_dummy)
                and not (is_unlisted and config_depends_on_weights(selector.configuration()))
            ):
                self.checkpoint = checkpoint_identity(content.name, selector.configuration(), settings)
        except CheckpointError as error:
            raise ForkError(Reason.NO_IDENTITY, str(error)) from None
        self.content = content

    def can_share_reading(self) -> bool:
        """Whether ranges of the files can be read in place of vLLM's loader."""
        if self.checkpoint is None or self.content is None or self._settings.shared_reading == "never":
            return False
        try:
            files = self.content.open()
        except CheckpointError:
            return False
        return bool(files) and all(name.endswith(".safetensors") for name in files)

    def gains_by_sharing(self) -> bool:
        """Not if storage is fast, or if the user has chosen how vLLM is to read it."""
        settings, images = self._settings, self._model_config.multimodal_config
        if settings.shared_reading == "always":
            return True
        is_chosen = settings.storage_config or self._load_strategy or settings.storage_format in _OWN_READERS
        if is_chosen or getattr(images, "mm_encoder_only", False) or self.content is None:
            return False
        try:
            return is_slow(self.content.open().values())
        except CheckpointError:
            return False

    def offered_as(self, feed: CheckpointFeed | None) -> tuple[str | None, OfferedNames]:
        """The content of the weights that were just loaded, and all their names."""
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
        endings = tuple(self._quantization.get_config_filenames()) if self._quantization else ()
        beside = side_files_digest(self._selector.configuration(), endings)
        named = side_inputs.named_files(self._model_config)
        return digest_of([beside, named]) if named else beside
