"""A model that has just been built, as rfork sees it: its identities, and the layout that can fork it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rfork.errors import ForkError, Reason
from rfork.identity import Identity
from rfork.settings import Settings
from rfork.vllm import processed_layout, traits, versions
from rfork.vllm.building import Builder
from rfork.vllm.checkpoint_feed import can_feed
from rfork.vllm.content import config_json, content_of
from rfork.vllm.inspecting import inspecting
from rfork.vllm.layouts import Layouts
from rfork.vllm.ranks import Ranks
from rfork.vllm.storage import weights_location
from rfork.weights.content import checkpoint_identity
from rfork.weights.safetensors_file import CheckpointError
from rfork.wire import Layout


class Subject:
    def __init__(
        self, builder: Builder, ranks: Ranks, settings: Settings, vllm_config: Any, model_config: Any
    ) -> None:
        """Builds the model. All ranks do this together, and agree on the layout."""
        self.layouts: Layouts | None = None
        self.checkpoint: Identity | None = None
        self.obstacle: ForkError | None = None
        """Why there is no layout."""
        self.has_no_files = False
        self._settings = settings
        self._model_config = model_config
        known: dict[str, str] = {}
        with self._noting_obstacles("reading the configuration"):
            known = traits.config_traits(vllm_config, model_config, builder.prefix, settings.storage_format)
        builder.build()
        self._secondary = list(getattr(builder.model, "secondary_weights", None) or ())
        self.identity = Identity.of(None, known, settings)
        processed = False
        with self._noting_obstacles("inspecting the model"):
            self.identity = Identity.of(self._identify_content(), known, settings)
            if can_feed(builder.model) and traits.reads_the_usual_files(settings.storage_format):
                config = None if settings.weights_version is None else config_json(model_config)
                self.checkpoint = checkpoint_identity(self.identity.content, config, settings)
            _check_weights_stay_put(vllm_config)
            processed = settings.layout == "auto" and processed_layout.is_possible(
                builder.model, builder.device
            )
        self.layout_name: Layout = "processed" if all(ranks.gather("layout", processed)) else "loaded"
        if self.obstacle is None:
            with self._noting_obstacles("inspecting the model"):
                self._choose_layout(builder, known)
        obstacles = ranks.gather(
            "obstacle",
            self.obstacle and f"rank {ranks.rank} got {self.obstacle.reason}: {self.obstacle.detail}",
        )
        if other := next(filter(None, obstacles), None):
            self.layouts, self.obstacle = None, self.obstacle or ForkError(Reason.RANK_FAILED, other)

    def check_files_unchanged(self) -> None:
        """A checkpoint that was replaced while it was being read matches no identity."""
        if self.identity.content and self._identify_content() != self.identity.content:
            raise ForkError(Reason.WEIGHTS_CHANGED, "the weight files changed while they were being read")

    def _choose_layout(self, builder: Builder, known: dict[str, str]) -> None:
        known = known | traits.model_traits(builder.model, self.layout_name)
        self.identity = Identity.of(self.identity.content, known, self._settings)
        self.layouts = Layouts(builder.model, builder.device, self.layout_name)

    def _identify_content(self) -> str | None:
        location = weights_location(self._model_config)
        try:
            content = content_of(self._model_config, self._secondary, self._settings.stall_timeout)
            self.has_no_files = content is None and Path(location).is_dir()
            problem = f"{location} has no weight files"
        except CheckpointError as error:
            content, problem = None, str(error)
        if content is None and self._settings.weights_version is None:
            raise ForkError(Reason.NO_IDENTITY, problem)
        return content

    @contextmanager
    def _noting_obstacles(self, what: str) -> Iterator[None]:
        try:
            with inspecting(what):
                yield
        except ForkError as error:
            # Without its traceback, whose frames would keep the model's tensors alive.
            self.obstacle = self.obstacle or ForkError(error.reason, error.detail)


def _check_weights_stay_put(vllm_config: Any) -> None:
    offload = vllm_config.offload_config
    for applies, feature in (
        (vllm_config.parallel_config.enable_eplb, "expert load balancing moves weights while serving"),
        (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "offloading moves weights while serving",
        ),
        (versions.tracks_loaded_parameters(), "direct reload must see the checkpoint being loaded"),
    ):
        if applies:
            raise ForkError(Reason.UNSUPPORTED_MODEL, feature)
