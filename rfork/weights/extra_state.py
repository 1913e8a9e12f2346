"""What `load_state_dict` sets beyond a module's tensors: through `set_extra_state`, hooks and overrides."""

import copy

import torch
from torch import nn

from rfork.errors import ForkError, Reason
from rfork.protocol.identity import digest_of
from rfork.weights import attributes
from rfork.weights.binding import check_same_names
from rfork.weights.inspecting import inspecting
from rfork.weights.layouts.state import values_of
from rfork.weights.manifest import ExtraState, TensorManifest
from rfork.weights.state_entries import OPAQUE, EntryCodec
from rfork.weights.walk import Contents, walk

_METHODS = (
    "get_extra_state",
    "set_extra_state",
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def customises_loading(root: nn.Module) -> bool:
    """Return whether the module has its own ways of saving or loading its state dict.

    If not, its state dict is its tensors and no more. torch.nn's own overrides only upgrade old files.
    """
    methods = (getattr(kind, name) for kind in set(map(type, root.modules())) for name in _METHODS)
    return any(
        not str(getattr(method, "__module__", None)).startswith("torch.nn.") for method in methods
    ) or any(getattr(module, table) for module in root.modules() for table in _HOOKS)


class StateDict:
    """`StateDict` is a module's state dict as it is when this is made."""

    def __init__(self, module: nn.Module, contents: Contents) -> None:
        self._module = module
        self._contents = contents
        self._codec = EntryCodec()
        held = set(map(id, contents.tensors.values()))
        with inspecting("the module's state_dict"):
            self._state = module.state_dict(keep_vars=True)
            self._entries = {
                name: self._codec.encode(name, value)
                for name, value in self._state.items()
                if id(value) not in held
            }

    def describe(self) -> ExtraState:
        """Return what a manifest carries of it."""
        values = attributes.encoded(self._contents) | self._contents.tokens
        return ExtraState(entries=self._entries, attributes=digest_of(values))

    def check_can_take(self, seeds: ExtraState | None) -> None:
        """Refuse before the transfer what would be refused after it."""
        theirs = seeds.entries if seeds else {}
        if seeds is None and self._entries:
            name = next(iter(self._entries))
            raise ForkError(
                Reason.TENSOR_MISMATCH, f"the seed lacks {name}, or its rfork is too old to send it"
            )
        check_same_names(self._entries, theirs)
        for name, text in theirs.items():
            if text == OPAQUE:
                raise ForkError(
                    Reason.TENSOR_MISMATCH, f"{name} is of a type that can be neither moved nor compared"
                )

    def take(self, manifest: TensorManifest) -> None:
        """Call once the tensors are the seed's. Unless all else is too, run `load_state_dict` and check."""
        seeds = manifest.extra_state
        if self.describe() == seeds:
            return
        theirs = seeds.entries if seeds else {}
        state = copy.copy(self._state)  # With the modules' versions, which it has as an attribute.
        state.update({name: self._codec.decode(name, text) for name, text in theirs.items()})
        digests = _digests(self._contents)
        inference = any(tensor.is_inference() for tensor in self._contents.tensors.values())
        names = ", ".join([name for name in theirs if theirs[name] != self._entries.get(name)][:3])
        with (
            inspecting(f"the module's load_state_dict of {names or 'the weights'}", Reason.TENSOR_MISMATCH),
            torch.inference_mode(inference),
        ):
            self._module.load_state_dict(state)
        after = walk(self._module)
        # A hook that transforms what it loads has now done so twice.
        for expected, found in (
            (theirs, StateDict(self._module, after)._entries),
            (digests, _digests(after)),
            (manifest.attributes, attributes.encoded(after)),
        ):
            for name in attributes.changed(found, expected):
                raise ForkError(
                    Reason.TENSOR_MISMATCH, f"{name} differs from the seed's after load_state_dict"
                )


def _digests(contents: Contents) -> dict[str, str]:
    return {name: values_of(tensor) for name, tensor in contents.tensors.items()}
