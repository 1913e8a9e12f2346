"""Any nn.Module as a destination."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from rfork.errors import ForkError, Reason
from rfork.loading.destination import Destination
from rfork.loading.search import Search, Wanted
from rfork.loading.unverified import fork_unverified
from rfork.payload import Payload
from rfork.protocol.identity import Identity
from rfork.weights.extent import Extent
from rfork.weights.manifest import TensorManifest
from rfork.weights.meta import MetaTensors
from rfork.weights.module import ModuleWeights


@dataclass
class ModuleDestination(Destination[TensorManifest]):
    """A module that is filled in place."""

    module: nn.Module
    identity: Identity
    meta: MetaTensors | None = None
    """Those of its tensors that need memory first."""
    undoable: bool = False
    """Whether to save what reading storage would not fill again."""
    unverified_keys: Sequence[str] = ()
    """Allows seeds that have only RFork's routes, and one of these keys."""
    kind = TensorManifest
    _before_loading: dict[str, str] | None = None

    def wanted(self) -> Wanted:
        try:
            self._weights = ModuleWeights(self.module, self.meta)
        except ForkError as error:
            self.undoable, self.unverified_keys = False, ()
            return Wanted(self.identity, obstacle=_for_a_module(error))
        # torch counts the writes to each tensor, but for those made in inference mode.
        tensors = self._weights.inventory.tensors.values()
        return Wanted(
            self.identity, milestone=lambda: sum(t._version for t in tensors if not t.is_inference())
        )

    def place(self, manifest: TensorManifest) -> list[Extent]:
        return (self._weights.place_undoably if self.undoable else self._weights.place)(manifest)

    def adopt(self, search: Search[TensorManifest]) -> None:
        self._weights.finish()

    def fill_otherwise(self, search: Search[TensorManifest], failure: ForkError) -> ForkError | None:
        if not self.unverified_keys:
            return failure
        return fork_unverified(self._weights.inventory, search.finder, self.unverified_keys, failure)

    def reset(self) -> None:
        if self.undoable:
            self._weights.undo()
            self._before_loading = self._weights.plain_values()

    def describe(self) -> Payload:
        try:
            weights = ModuleWeights(self.module)
            return Payload(weights.describe(self.identity, self._before_loading), weights.inventory.extents)
        except ForkError as error:
            error.remedy = _for_a_module(error).remedy
            raise


def _for_a_module(error: ForkError) -> ForkError:
    """The usual remedy is a checkpoint seed, which cannot fill a module."""
    remedy = "Change what is named: rfork moves plain, dense tensors that have values. Or use `rfork.read_checkpoint`."
    return error.with_remedy(remedy) if error.reason is Reason.UNSUPPORTED_MODEL else error
