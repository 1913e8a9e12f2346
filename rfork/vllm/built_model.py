"""A model that has just been built, as rfork sees it: its identities, and the layout that can fork it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rfork.errors import ForkError, Reason
from rfork.payload.identity import Identity
from rfork.protocol.messages import Layout
from rfork.settings import Settings
from rfork.vllm import traits, versions
from rfork.vllm.building import Builder
from rfork.vllm.inputs import Inputs
from rfork.vllm.ranks import Ranks
from rfork.weights.inspecting import inspecting
from rfork.weights.layouts import processed as processed_layout
from rfork.weights.layouts.choice import Layouts


class BuiltModel:
    def __init__(
        self,
        builder: Builder,
        inputs: Inputs,
        ranks: Ranks,
        settings: Settings,
        vllm_config: Any,
        model_config: Any,
    ) -> None:
        """Builds the model. All ranks do this together, and agree on the layout."""
        self.layouts: Layouts | None = None
        self.obstacle: ForkError | None = None
        """Why there is no layout."""
        self._settings = settings
        known: dict[str, str] = {}
        with self._noting_obstacles("reading the configuration"):
            known = traits.config_traits(vllm_config, model_config, builder.prefix, settings.storage_format)
            inputs.note_side_files()
        builder.build()
        self.identity = Identity.of(None, known, settings)
        processed = False
        with self._noting_obstacles("inspecting the model"):
            inputs.identify(builder.model)
            known |= inputs.traits
            self.identity = Identity.of(inputs.content.name if inputs.content else None, known, settings)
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

    def _choose_layout(self, builder: Builder, known: dict[str, str]) -> None:
        known = known | traits.model_traits(builder.model, self.layout_name)
        self.identity = Identity.of(self.identity.content, known, self._settings)
        self.layouts = Layouts(builder.model, builder.device, self.layout_name)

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
