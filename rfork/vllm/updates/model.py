"""A worker's model, as an update sees it."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig

from rfork.checkpoint.locations import Location
from rfork.engine.agent import WorkerAgent
from rfork.errors import ForkError, Reason
from rfork.settings import Settings
from rfork.updates.compatibility import Outline
from rfork.updates.graphs import GraphInputs
from rfork.updates.model import UpdatableModel
from rfork.updates.source import as_fork_error
from rfork.updates.version import NamedTensors
from rfork.util.ranks import Ranks
from rfork.vllm.updates import meaning
from rfork.vllm.updates.reloading import LostWeight, MendedReload, tied_heads
from rfork.vllm.updates.twin import Twins
from rfork.weights.file_reads import FileReads
from rfork.weights.layouts.state import walk_model
from rfork.weights.model_code import module_of, outside_code, package_of
from rfork.weights.walk import Contents

# What a model makes as it runs and that holds no weights: the kernels' own state, caches of keys, positions and masks.
_STATE_OF_A_RUN = re.compile(
    r"(^|\.)(impl|quant_method|runner|base_layer\.quant_method|punica_wrapper|attn_backend)(\.|$)|lora|"
    r"(kv|k|v|cos_sin|cos|sin)_cache|cached?_(cos|sin)|rotary|rope|freq|workspace|scratch|buffer|mask|hidden_states|_state\b"
)
# Such a name counts as derived, whatever else it says. Adapters and attention have weights of their own.
_LIKE_A_WEIGHT = re.compile(r"^(?!.*(lora|punica|\.impl\.)).*(weight|bias|proj|embed)[^.]*$")


class VllmModel(UpdatableModel):
    """`VllmModel` is one worker's target model. A draft stays as it is."""

    takes_other_tensors = True

    def __init__(self, worker: Any, agent: WorkerAgent, settings: Settings) -> None:
        """Call before the model is built."""
        self.runs_outside_code = False
        self._worker = worker
        self._agent = agent
        self._settings = settings
        self._config: VllmConfig = worker.vllm_config
        self._twins = Twins(self._config)
        self._graph_inputs: GraphInputs | None = None
        self._as_loaded: set[str] = set()

    def note_built(self, model: nn.Module) -> None:
        """Call when the model has been built."""
        self.runs_outside_code = bool(outside_code(model))

    def note_loaded(self, ranks: Ranks) -> None:
        """Call on all ranks when the model has been loaded, before it has run."""
        by_config = getattr(self._config.model_config.hf_text_config, "tie_word_embeddings", False)
        self.ties_head = any(ranks.gather("tied", bool(by_config or tied_heads(self._model))))
        self._as_loaded = set(walk_model(self._model).tensors)

    def complete(self, config: Any) -> Any:
        return meaning.of_config(config, self._config.model_config)

    def describe_files(self, location: Location) -> dict[str, str]:
        model_config = self._config.model_config
        return meaning.of_small_files(
            location, model_config, self._settings, every_file=self.runs_outside_code
        )

    def rehearse(self, outline: Outline, real: Mapping[str, torch.Tensor]) -> None:
        reads, packages = FileReads(), {package_of(module_of(code)) for code in outside_code(self._model)}
        try:
            with as_fork_error(Reason.CANNOT_UPDATE), reads.watching(packages) if packages else nullcontext():
                self._twins.rehearse(self._model, outline, real, ties_head=self.ties_head)
            for name in reads.weight_files:
                raise ForkError(
                    Reason.CANNOT_UPDATE, f"its code reads {name} itself, which no version would replace"
                )
        except ForkError as error:
            detail = f"{type(self._model).__name__} does not survive this vLLM's reload: {error.detail}"
            raise ForkError(Reason.CANNOT_UPDATE, detail) from None

    def check_fills(self, ours: Outline, theirs: Outline) -> None:
        self._twins.check_fills(ours, theirs, ties_head=self.ties_head)

    def load(self, tensors: NamedTensors) -> None:
        worker = self._worker
        # After a failure, the graphs still know the model as it was before that.
        if self._graph_inputs is None:
            contents = walk_model(self._model)
            self._check_nothing_was_derived(contents)
            self._graph_inputs = GraphInputs(self._model, contents, self._is_captured)
        self._agent.forget_weights()
        if getattr(worker, "_weight_update_active", False):  # Its session does what the worker would add.
            self._reloader.load(tensors)
        else:
            self._reloader.load(
                tensors, lambda weights: type(worker).reload_weights(worker, weights_iterator=weights)
            )
        self._as_loaded |= self._graph_inputs.keep_valid()
        self._graph_inputs = None
        worker.synchronize_device()

    def restore(self, tensors: NamedTensors) -> None:
        """Load the version before. The layer of a lost weight was left alone the first time too."""
        try:
            self.load(tensors)
        except LostWeight:
            self._graph_inputs = None

    @property
    def _model(self) -> nn.Module:
        model: nn.Module = self._worker.get_model()
        return model

    @cached_property
    def _reloader(self) -> MendedReload:
        return MendedReload(self._model, self._config)

    def _is_captured(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and self._config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE

    def _check_nothing_was_derived(self, contents: Contents) -> None:
        """A twin never runs, so it cannot show what a model works out from its weights at its first request."""
        for path in sorted(contents.tensors.keys() - self._as_loaded):
            tensor = contents.tensors[path]
            if (
                tensor.is_floating_point()
                and tensor.numel()
                and not tensor.is_meta
                and (_LIKE_A_WEIGHT.search(path) or not _STATE_OF_A_RUN.search(path))
            ):
                detail = f"the model made {path} as it ran, perhaps from its weights, and no reload renews it"
                raise ForkError(Reason.CANNOT_UPDATE, detail)
