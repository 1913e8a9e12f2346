"""A second build of the running model, on which an update is tried before the real one is touched."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig, WeightTransferConfig, set_current_vllm_config
from vllm.distributed import utils as distributed_utils
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.interfaces import supports_pp
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.utils.torch_utils import set_default_torch_dtype

from rfork.engine.interface import Builder
from rfork.errors import ForkError, Reason
from rfork.updates.compatibility import Outline, some_of
from rfork.updates.observation import Observation, ZeroedMemory, made_up_tensors, plain_values
from rfork.updates.version import NamedTensors
from rfork.util.log import format_bytes
from rfork.util.memory import available_memory
from rfork.vllm import patching
from rfork.vllm.building import VllmBuilder
from rfork.vllm.updates import BACKEND
from rfork.vllm.updates.reloading import MendedReload
from rfork.weights.views import DTYPES

_MODEL_LOG = logging.getLogger("vllm.model_executor")
_LAYER = re.compile(r"\.(\d+)\.")


class _CutOff(Exception):
    """Stands for whatever ends a switch halfway."""


class _NeedsAllLayers(Exception):
    """The model's `load_weights` cannot pass over a layer that was not built."""


class Twins:
    """`Twins` builds twins of one model. All ranks do so together, since a constructor may use a collective."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        """Call before the model is built, which changes the configuration."""
        self._config = vllm_config
        model = vllm_config.model_config
        self._untouched = copy.deepcopy((vllm_config.quant_config, model.hf_config, model.hf_text_config))

    def rehearse(
        self, model: nn.Module, outline: Outline, real: Mapping[str, torch.Tensor], *, ties_head: bool
    ) -> None:
        """Raise ForkError unless a reload leaves a twin as a fresh load does, also after one that was cut off."""
        made_up = partial(made_up_tensors, outline, real, ties_head=ties_head)
        try:
            self._rehearse(_first_layers_of_each_kind(model), outline, made_up)
        except _NeedsAllLayers:
            self._rehearse(None, outline, made_up)

    def _rehearse(self, layers: int | None, outline: Outline, made_up: Callable[[int], NamedTensors]) -> None:
        _check_room(outline, layers, self._config)
        left_out: tuple[str, ...] = ()

        def tensors(variant: int) -> NamedTensors:
            return (named for named in made_up(variant) if not named[0].startswith(left_out))

        def loaded(builder: Builder, variant: int) -> Callable[[], Observation]:
            as_built = plain_values(builder.model)
            builder.fill_and_process(lambda: builder.model.load_weights(tensors(variant)))  # type: ignore[operator]
            return lambda: Observation(builder.model, as_built)

        with ZeroedMemory():
            with self._twin(layers) as (builder, _):
                modules = builder.model.named_modules()
                left_out = tuple(f"{name}." for name, each in modules if isinstance(each, PPMissingLayer))
                left_out = tuple(filter(_LAYER.search, left_out))
                try:
                    fresh = loaded(builder, 2)()
                except (KeyError, AttributeError, ValueError):
                    if layers is None:
                        raise
                    raise _NeedsAllLayers from None
            with self._twin(layers) as (builder, config):
                observe = loaded(builder, 1)
                before, reloader = observe(), MendedReload(builder.model, config)
                reloader.load(tensors(2))
                wrong = (updated := observe()).unlike(fresh, before)
                with suppress(_CutOff):
                    reloader.load(_cut_off(tensors(1), _tensors_before_the_cut(outline)))
                reloader.load(tensors(2))
                wrong = wrong or observe().unlike(updated, before)
        if wrong:
            raise ForkError(Reason.CANNOT_UPDATE, f"{some_of(wrong)} would be unlike a fresh load's")

    def check_fills(self, ours: Outline, theirs: Outline, *, ties_head: bool) -> None:
        """Give `load_weights` both sets of names, in a twin that has no memory. It raises ForkError."""
        with (
            self._twin(None, "meta") as (builder, config),
            set_default_torch_dtype(config.model_config.dtype),
        ):
            model = builder.model
            heads = [m for m in model.modules() if isinstance(m, ParallelLMHead)] if ties_head else []
            copies = {id(tensor) for head in heads for tensor in head.parameters()}
            wanted = {n: t for n, t in model.state_dict(keep_vars=True).items() if id(t) not in copies}
            needed, found = (_bytes_written(model, outline, wanted) for outline in (ours, theirs))
        if unfilled := [name for name, count in needed.items() if found[name] < count]:
            raise ForkError(Reason.VERSION_MISMATCH, f"they would not fill {some_of(unfilled)}")

    @contextmanager
    def _twin(self, layers: int | None, device: str | None = None) -> Iterator[tuple[Builder, VllmConfig]]:
        config, ropes = self._own_config(device), dict(rotary_embedding._ROPE_DICT)
        builder = VllmBuilder(DefaultModelLoader(config.load_config), config, config.model_config, "")
        whole_stage = distributed_utils.get_pp_indices

        def first_layers(*args: Any, **kwargs: Any) -> tuple[int, int]:
            start, end = whole_stage(*args, **kwargs)
            return start, min(end, start + (layers or end))

        with ExitStack() as undo:
            # A reload takes a shared rotary embedding apart too, so the twin gets its own.
            undo.callback(rotary_embedding._ROPE_DICT.update, ropes)
            undo.callback(rotary_embedding._ROPE_DICT.clear)
            rotary_embedding._ROPE_DICT.clear()
            undo.enter_context(set_current_vllm_config(config))
            # What vLLM says of a twin would be taken for news of the real model.
            undo.callback(_MODEL_LOG.setLevel, _MODEL_LOG.level)
            _MODEL_LOG.setLevel(logging.ERROR)
            # To `load_weights`, the other layers are those of another pipeline stage.
            with patching.replaced(distributed_utils, "get_pp_indices", first_layers):
                builder.build()
            undo.callback(builder.discard)
            yield builder, config

    def _own_config(self, device: str | None) -> VllmConfig:
        """A copy in which layers can register themselves under the names that the real ones have."""
        config = copy.copy(self._config)
        for part in ("model_config", "compilation_config", "load_config"):
            setattr(config, part, copy.copy(getattr(config, part)))
        model, compilation = config.model_config, config.compilation_config
        config.quant_config, model.hf_config, model.hf_text_config = copy.deepcopy(self._untouched)
        if device == "meta" and not getattr(model.hf_config, "quantization_config", None):
            config.quant_config = None  # Quantizing online needs values, and changes no name.
        for name, value in list(vars(compilation).items()):
            if isinstance(value, Counter | list | set):
                setattr(compilation, name, copy.copy(value))
        compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
        config.load_config.model_loader_extra_config = {}
        config.load_config.device = device or config.load_config.device
        # Kernels that cannot be reloaded say so only where this is set.
        config.weight_transfer_config = config.weight_transfer_config or WeightTransferConfig(backend=BACKEND)
        return config


class _Writes(TorchDispatchMode):
    """Counts the bytes that are copied into each storage."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[int]()

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.copy_.default and not args[1].is_meta:
            self.counts[args[0].untyped_storage()._cdata] += args[0].nbytes
        return function(*args, **(kwargs or {}))


def _bytes_written(model: nn.Module, outline: Outline, wanted: Mapping[str, torch.Tensor]) -> Counter[str]:
    # Memory that nothing writes to takes no pages.
    tensors = (
        (name, torch.empty(shape, dtype=DTYPES[dtype], device="cpu"))
        for name, (dtype, shape) in outline.items()
    )
    try:
        with torch.no_grad(), _Writes() as writes:
            model.load_weights(tensors)  # type: ignore[operator]
    except Exception as error:  # noqa: BLE001 - a model refuses a name in any way
        raise ForkError(
            Reason.VERSION_MISMATCH, f"the model's `load_weights` raises {error!r:.500}"
        ) from None
    return Counter({n: min(writes.counts[t.untyped_storage()._cdata], t.nbytes) for n, t in wanted.items()})


def _first_layers_of_each_kind(model: nn.Module) -> int | None:
    """How many layers a twin needs in order to have one of each kind. None for all."""
    needed = 0
    for stack in model.modules() if supports_pp(model) else ():
        start, end, layers = (getattr(stack, name, None) for name in ("start_layer", "end_layer", "layers"))
        if isinstance(start, int) and isinstance(layers, nn.ModuleList):
            kinds = [_kind_of(layer) for layer in layers[start:end]]
            needed = max([needed, *(kinds.index(kind) + 1 for kind in set(kinds))])
    # One layer may take something from the layer before it.
    return max(needed, 2) if needed else None


def _kind_of(layer: nn.Module) -> tuple[object, ...]:
    parts = [(name, type(m), type(getattr(m, "quant_method", None))) for name, m in layer.named_modules()]
    return *parts, *((name, tensor.shape, tensor.dtype) for name, tensor in layer.named_parameters())


def _check_room(outline: Outline, layers: int | None, config: VllmConfig) -> None:
    """A device that is full raises, but a host that is full kills the server."""
    sizes = {
        name: torch.Size(shape).numel() * DTYPES[dtype].itemsize for name, (dtype, shape) in outline.items()
    }
    needed = max(sizes.values(), default=0)
    if config.device_config.device.type == "cpu":
        built = (size for name, size in sizes.items() if not (layers and _layer_of(name) >= layers))
        needed += 3 * sum(built) // config.parallel_config.world_size
    if needed > available_memory():
        raise ForkError(Reason.CANNOT_UPDATE, f"trying it out needs {format_bytes(needed)} of host memory")


def _layer_of(name: str) -> int:
    return int(found[1]) if (found := _LAYER.search(name)) else -1


def _tensors_before_the_cut(outline: Outline) -> int:
    """The middle of the first layer, where vLLM has some of a module's tensors and waits for the rest."""
    first = [index for index, name in enumerate(outline) if _layer_of(name) == 0] or [len(outline) // 2]
    return first[len(first) // 2]


def _cut_off(tensors: NamedTensors, count: int) -> Iterator[tuple[str, torch.Tensor]]:
    yield from islice(tensors, count)
    raise _CutOff
