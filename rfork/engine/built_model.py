"""The model of one load, as rfork sees it: its identity, the layouts that can fork it, and its checkpoint's headers.

A replica with no weight files would build another model than storage does, so it borrows the headers from a seed.
"""

from dataclasses import dataclass

import torch

from rfork.engine.inputs import Inputs
from rfork.engine.interface import EngineModel
from rfork.engine.traits import code_traits, structure_digest
from rfork.errors import ForkError, Reason
from rfork.loading.search import Search
from rfork.protocol.identity import COMMIT_NAME, Identity
from rfork.protocol.messages import Layout
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.finder import Candidate
from rfork.util.ranks import Ranks
from rfork.weights.inspecting import attempt
from rfork.weights.layouts.choice import Layouts
from rfork.weights.layouts.state import walk_model
from rfork.weights.manifest import TensorManifest
from rfork.weights.model_code import outside_code


@dataclass
class BuiltModel:
    """A built model is the model of one load. It may be built several times, by all ranks together."""

    engine: EngineModel
    settings: Settings
    ranks: Ranks
    journal: Journal
    layouts: Layouts | None = None
    unsupported_reason: ForkError | None = None
    """Why there are no layouts."""
    loaded_only: bool = False
    """Whether later builds do without the processed layout."""
    borrowed_dtypes: dict[str, str] | None = None
    """What a seed has told of the checkpoint's headers, if this replica has no files."""

    def __post_init__(self) -> None:
        self.configuration, self.builder, self.storage = self.engine
        self.inputs = Inputs(self.configuration, self.storage, self.settings)
        self.is_draft = self.configuration.is_draft
        self.traits: dict[str, str] | None = None
        """All that the weights depend on apart from their values, which is what compiled graphs are filed under."""
        self.identity = Identity.of(None, {}, self.settings)
        # A constructor may change the options, or fill a cache, so the first build speaks for the later ones.
        self._surroundings: dict[str, str] = {}
        self._processing: dict[str, str] = {}
        self._constructed: dict[str, str] = {}

    @property
    def is_built(self) -> bool:
        """Return whether there is a model."""
        return hasattr(self.builder, "model")

    def build(self) -> None:
        """Construct the model, and work out `identity` and either `layouts` or `unsupported_reason`."""
        self.layouts, self.traits, self.identity = None, None, Identity.of(None, {}, self.settings)
        with self.journal.phase("build"):
            failure = attempt("reading the configuration", self._read_configuration)
            before = _random_state()
            with self.inputs.own_files.watching_constructor():
                self.builder.build()
            self._draws_random_values = _random_state() != before
            processed: bool | ForkError = (
                attempt("inspecting the model", self._identify) if failure is None else failure
            )
            best: Layout = "processed" if all(self.ranks.gather("layout", processed is True)) else "loaded"
            if isinstance(processed, ForkError):
                failure = processed
            else:
                failure = attempt("inspecting the model", lambda: self._choose_layouts(best))
            if obstacle := self.ranks.agree_on_failure("obstacle", failure):
                self.layouts = None
                if obstacle.reason is Reason.UNSUPPORTED_MODEL and self.inputs.checkpoint is None:
                    obstacle = obstacle.with_remedy("None: `rfork-seed` cannot feed this model either.")
            self.unsupported_reason = obstacle

    def discard(self) -> None:
        """Free the model."""
        self.layouts = None
        self.builder.discard()

    def rebuild(self) -> None:
        """Start again, with the values that only the constructor sets, such as padding and default scales."""
        self.discard()
        self.build()

    def borrow_headers(self, dtypes: dict[str, str]) -> None:
        """Note what a seed has told of the checkpoint's headers. The next build is of another model."""
        self.borrowed_dtypes, self._constructed = dtypes, {}

    def _add_traits(self, more: dict[str, str]) -> None:
        content = self.inputs.content.name if self.inputs.content else None
        self.identity = Identity.of(content, self.identity.traits | more, self.settings)

    def _read_configuration(self) -> None:
        self._add_traits(self.configuration.traits())
        self._surroundings = self._surroundings or self.configuration.surrounding_traits()
        self._processing = self._processing or self.configuration.processing_traits()
        self._add_traits(self._surroundings)
        self.inputs.note_side_files()

    def _identify(self) -> bool:
        """Gives whether the processed layout is worth trying."""
        model = self.builder.model
        contents = walk_model(model)
        if not self._constructed:
            self._constructed = code_traits(model, contents, self.configuration.places)
            # A parameter that the checkpoint lacks keeps its random values.
            if self._draws_random_values or outside_code(model):
                self._constructed["seed"] = str(self.configuration.seed)
        self._add_traits(self._constructed | {"structure": structure_digest(contents)})
        try:
            self.inputs.identify(model)
        finally:  # The model is compiled even if its weights have no identity.
            self._add_traits(self.inputs.traits)
            self.traits = dict(self.identity.traits)
        self.configuration.check_weights_stay_put()
        return self.settings.layout == "auto" and self.configuration.allows_processed_layout(
            model, self.builder.device
        )

    def _choose_layouts(self, best: Layout) -> None:
        self._add_traits({"layout": str(best)} | (self._processing if best == "processed" else {}))
        self.layouts = Layouts(self.builder.model, self.builder.device, best)
        if self.loaded_only and self.layouts.loaded:
            self.layouts.processed = None


def _random_state() -> list[bytes]:
    generators = [torch.default_generator, *torch.cuda.default_generators]
    return [generator.get_state().numpy().tobytes() for generator in generators]


_FLOATS = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_SAME_CHECKPOINT = {
    "content",
    "weights_version",
    "model_config",
    "role",
    "model_url",
    "storage_format",
    "content_rule",
}


def learn_from_seeds(built: BuiltModel, search: Search[TensorManifest]) -> bool:
    """Build the model anew if a seed's headers show that it must differ. It returns whether it had to."""
    asks = built.inputs.has_no_files and built.inputs.content is not None
    dtypes = max(built.ranks.gather("headers", _borrow_dtypes(search) if asks else {}), key=len)
    if not (dtypes and built.configuration.depends_on_dtypes(dtypes)):
        return False
    built.discard()
    built.configuration.apply_dtypes(dtypes)
    built.borrow_headers(dtypes)
    built.build()
    return True


def checkpoint_dtypes(built: BuiltModel) -> dict[str, str]:
    """Return what a seed passes on of the headers. Only a `weights_version` or a commit lets a replica lack
    the files.
    """
    origins = built.inputs.content.names.origins if built.inputs.content else ()
    if built.settings.weights_version is None and not any(name.startswith(COMMIT_NAME) for name in origins):
        return {}
    return built.borrowed_dtypes or built.configuration.stored_dtypes()


def _borrow_dtypes(search: Search[TensorManifest]) -> dict[str, str]:
    """From any seed of the same checkpoint that the search came across."""
    differences, identity, checkpoint = (
        search.finder.differences,
        search.request.identity,
        search.request.checkpoint,
    )
    for url, status in search.survey.statuses.items():
        for offer in status.offers:
            is_checkpoint = checkpoint is not None and not differences(checkpoint, offer)
            if not is_checkpoint and differences(identity, offer).keys() & _SAME_CHECKPOINT:
                continue
            try:
                manifest = search.finder.manifest_of(Candidate(url, offer), offer.identity, TensorManifest)
            except ForkError as error:
                search.finder.give_up_on(url, offer.generation, error, 0)
                continue
            if is_checkpoint:
                return {view.name: _FLOATS.get(view.dtype, "U8") for view in manifest.views}
            return manifest.checkpoint_dtypes
    return {}
