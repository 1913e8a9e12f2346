"""The model of one load, as rfork sees it: its identity, and the layouts that can fork it."""

from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rfork.errors import ForkError, Reason
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Layout
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.util.ranks import Ranks
from rfork.vllm import processed_layout, traits
from rfork.vllm.building import Builder
from rfork.vllm.inputs import Inputs
from rfork.weights.inspecting import attempt
from rfork.weights.layouts.choice import Layouts
from rfork.weights.layouts.state import walk_model
from rfork.weights.model_code import outside_code


@dataclass
class BuiltModel:
    """It may be built several times. All ranks do so together, and agree on the layout."""

    traits_of: ClassVar[WeakKeyDictionary[nn.Module, dict[str, str]]] = WeakKeyDictionary()
    """For each model that has been built, all that its weights depend on apart from their values."""

    storage: BaseModelLoader
    vllm_config: VllmConfig
    config: ModelConfig
    prefix: str
    settings: Settings
    ranks: Ranks
    journal: Journal
    layouts: Layouts | None = None
    obstacle: ForkError | None = None
    """Why there are no layouts."""
    loaded_only: bool = False
    """Whether later builds do without the processed layout."""
    borrowed_dtypes: dict[str, str] | None = None
    """What a seed has told of the checkpoint's headers, if this replica has no files."""

    def __post_init__(self) -> None:
        self.builder = Builder(self.storage, self.vllm_config, self.config, self.prefix)
        self.inputs = Inputs(self.storage, self.vllm_config, self.config, self.settings)
        self.is_draft = traits.is_draft(self.vllm_config, self.config)
        self.identity = Identity.of(None, {}, self.settings)
        # A constructor may change the options, or fill a cache, so the first build speaks for the later ones.
        self._surroundings: dict[str, str] = {}
        self._processing: dict[str, str] = {}
        self._constructed: dict[str, str] = {}

    @property
    def is_built(self) -> bool:
        """Whether there is a model."""
        return hasattr(self.builder, "model")

    def build(self) -> None:
        """Construct the model, and work out `identity` and either `layouts` or `obstacle`."""
        self.layouts, self.identity = None, Identity.of(None, {}, self.settings)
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
            self.obstacle = obstacle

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
        storage_format = self.settings.storage_format
        self._add_traits(traits.config_traits(self.vllm_config, self.config, self.prefix, storage_format))
        self._surroundings = self._surroundings or traits.surrounding_traits(self.vllm_config)
        self._processing = self._processing or traits.processing_traits(self.vllm_config)
        self._add_traits(self._surroundings)
        self.inputs.note_side_files()

    def _identify(self) -> bool:
        """Gives whether the processed layout is worth trying."""
        model = self.builder.model
        contents = walk_model(model)
        if not self._constructed:
            self._constructed = traits.code_traits(model, contents, self.config)
            # A parameter that the checkpoint lacks keeps its random values.
            if self._draws_random_values or outside_code(model):
                self._constructed["seed"] = str(self.config.seed)
        self._add_traits(self._constructed | {"structure": traits.structure_digest(contents)})
        try:
            self.inputs.identify(model)
        finally:  # The model is compiled even if its weights have no identity.
            self._add_traits(self.inputs.traits)
            self.traits_of[model] = dict(self.identity.traits)
        check_weights_stay_put(self.vllm_config)
        return self.settings.layout == "auto" and processed_layout.is_possible(model, self.builder.device)

    def _choose_layouts(self, best: Layout) -> None:
        self._add_traits({"layout": str(best)} | (self._processing if best == "processed" else {}))
        self.layouts = Layouts(self.builder.model, self.builder.device, best)
        if self.loaded_only and self.layouts.loaded:
            self.layouts.processed = None


def _random_state() -> list[bytes]:
    generators = [torch.default_generator, *torch.cuda.default_generators]
    return [generator.get_state().numpy().tobytes() for generator in generators]


def check_weights_stay_put(vllm_config: VllmConfig) -> None:
    """Raises ForkError if vLLM moves the weights, or keeps them where a fork cannot."""
    offload, engram = vllm_config.offload_config, getattr(vllm_config, "engram_config", None)
    for applies, feature in (
        (vllm_config.parallel_config.enable_eplb, "expert load balancing moves weights while serving"),
        (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "offloading moves weights while serving",
        ),
        (
            getattr(engram, "peer_group_size", 0),
            "each engine of an Engram peer group holds the rows that its order of arrival gave it",
        ),
        (
            getattr(engram, "disk_offload", False) or getattr(engram, "dp_shared_memory", False),
            "its Engram tables lie in files or memory that the worker does not own",
        ),
    ):
        if applies:
            raise ForkError(Reason.UNSUPPORTED_MODEL, feature)
