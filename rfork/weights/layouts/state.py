"""A model's state at one moment, in a form that keeps none of its tensors alive."""

from torch import Tensor, nn

from rfork.weights import attributes
from rfork.weights.digests import digest_tensor
from rfork.weights.inventory import Inventory, why_unmovable
from rfork.weights.walk import Contents, walk

NOT_THE_MODEL = (
    "vllm.config",
    "vllm.distributed",
    "vllm.platforms",
    "vllm.compilation",
    "vllm.transformers_utils",
    "vllm.tokenizers",
    "vllm.multimodal",
    "sglang.srt.configs",
    "sglang.srt.distributed",
    "sglang.srt.platforms",
    "sglang.srt.runtime_context",
    "sglang.srt.server_args",
    "transformers",
    "tokenizers",
    "triton",
)


def walk_model(model: nn.Module) -> Contents:
    """Return all that a model holds, less what belongs to its process."""
    return walk(model, NOT_THE_MODEL)


def weight_names(contents: Contents) -> list[str]:
    """Return the names in the model's state dict.

    Other tensors, such as rotary caches and scratch space, each replica builds itself.
    """
    names = [name for name, kind in contents.kinds.items() if kind not in ("transient_buffer", "tensor")]
    return [name for name in names if not (contents.tensors[name].is_meta and _is_unused(contents, name))]


def _is_unused(contents: Contents, name: str) -> bool:
    """A tower that is switched off may leave a tensor on the meta device. A quant method fills its own later."""
    return not hasattr(contents.owners[""].get_submodule(name.rpartition(".")[0]), "quant_method")


def inventory_of(contents: Contents, names: list[str]) -> Inventory:
    """Return the memory of the tensors named."""
    return Inventory({name: contents.tensors[name] for name in names}, contents.kinds)


class State:
    """`State` holds plain values, and digests of what is no weight, for telling what a step has changed."""

    def __init__(self, contents: Contents) -> None:
        weights = weight_names(contents)
        self.plain = attributes.encoded(contents)
        self.opaque = contents.tokens | contents.arrays
        self.objects = set(contents.owners) - set(contents.tensors)
        self.local: dict[str, str] = {}
        """Digests of the tensors that are not weights, nor views of weights."""
        self.views_of_weights: set[str] = set()
        self.unused = {name for name, tensor in contents.tensors.items() if tensor.is_meta} - set(weights)
        """Tensors that have no values, and that loading will not fill."""
        self.shapes = {name: tensor.shape for name, tensor in contents.tensors.items()}
        self._writes: dict[str, int] = {}
        weight_storages = {memory_of(contents.tensors[name]) for name in weights} - {None}
        digests: dict[int, str] = {}
        for name in contents.tensors.keys() - set(weights):
            tensor = contents.tensors[name]
            if memory_of(tensor) in weight_storages:
                self.views_of_weights.add(name)
            else:
                if id(tensor) not in digests:
                    digests[id(tensor)] = values_of(tensor)
                self.local[name] = digests[id(tensor)]
                self._writes[name] = 0 if tensor.is_inference() else tensor._version

    def locals_changed_since(self, before: "State", or_written: bool = False) -> list[str]:
        """Return the tensors that are no weights and have changed since an earlier state.

        `or_written` adds those that were written with the bytes that they happened to hold.
        """
        return sorted(
            name
            for name, digest in self.local.items()
            if before.local.get(name) != digest or (or_written and before._writes[name] != self._writes[name])
        )


def memory_of(tensor: Tensor) -> int | None:
    """Return a value that is equal for tensors that share a storage."""
    return None if why_unmovable(tensor) else tensor.untyped_storage()._cdata


def values_of(tensor: Tensor) -> str:
    """Return a digest of the tensor, or why it has none."""
    return why_unmovable(tensor) or digest_tensor(tensor)
