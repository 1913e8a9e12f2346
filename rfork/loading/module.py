"""Any nn.Module as the sink of a load."""

from dataclasses import dataclass

from torch import nn

from rfork.errors import ForkError, Reason
from rfork.loading.load import Sink
from rfork.loading.search import LoadRequest, Search
from rfork.payload import Payload
from rfork.protocol.identity import Identity
from rfork.weights.extent import Extent
from rfork.weights.inventory import Inventory
from rfork.weights.manifest import TensorManifest
from rfork.weights.meta import MetaTensors
from rfork.weights.module import ModuleWeights


@dataclass
class ModuleSink(Sink[TensorManifest]):
    """This sink is a module that is filled in place."""

    module: nn.Module
    identity: Identity
    meta: MetaTensors | None = None
    """Those of its tensors that need memory first."""
    undoable: bool = False
    """Whether to save what reading storage would not fill again."""
    inventory: Inventory | None = None
    """Its tensors, once `request` has found that they can be forked."""
    kind = TensorManifest
    _before_loading: dict[str, str] | None = None

    def request(self) -> LoadRequest:
        try:
            self._weights = ModuleWeights(self.module, self.meta)
        except ForkError as error:
            self.undoable = False
            return LoadRequest(self.identity, unsupported_reason=_for_a_module(error))
        self.inventory = self._weights.inventory
        # torch counts the writes to each tensor, but for those made in inference mode.
        tensors = self._weights.inventory.tensors.values()
        return LoadRequest(
            self.identity, milestone=lambda: sum(t._version for t in tensors if not t.is_inference())
        )

    def allocate(self, manifest: TensorManifest) -> list[Extent]:
        return (self._weights.place_undoably if self.undoable else self._weights.place)(manifest)

    def commit(self, search: Search[TensorManifest]) -> None:
        self._weights.finish()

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
