"""The trainer's half of vLLM's weight-transfer backend `rfork`. Importing it registers that."""

import uuid
from collections import deque
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from vllm.distributed.weight_transfer.base import (
    TrainerInitInfo,
    TrainerWeightTransferEngine,
    VLLMWeightSyncClient,
    WeightSource,
)

from rfork.api import publish
from rfork.errors import SettingsError
from rfork.settings import Settings
from rfork.vllm.updates import BACKEND, register_backend


@dataclass
class RforkTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """This class configures the trainer's half of the backend.

    Give it to `WeightTransferTrainerFactory.trainer_init`, with this process's `rank`.
    """

    backend: ClassVar[str] = BACKEND
    name: str = "policy"
    settings: dict[str, Any] = field(default_factory=dict)
    """Of `rfork.publish`."""


class RforkTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """`RforkTrainerEngine` publishes each version from rank 0, which must be given every tensor, and has the workers
    fetch it.
    """

    init_info_cls = RforkTrainerInitInfo

    def __init__(
        self, info: RforkTrainerInitInfo, client: VLLMWeightSyncClient, source: WeightSource
    ) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender)
        self._info = info
        self._run = uuid.uuid4().hex[:8]  # A trainer that is restarted counts from 1 again.
        self._sent = 0

    @classmethod
    def trainer_init(
        cls,
        init_info: RforkTrainerInitInfo,
        *,
        client: VLLMWeightSyncClient,
        source: WeightSource | None = None,
    ) -> Self:
        """Call on every rank of the trainer. It raises SettingsError."""
        if source is None:
            raise SettingsError("the rfork back end needs a `source`, such as ModuleSource(model)")
        Settings.resolve(init_info.settings)
        if init_info.is_sender:
            client.init_weight_transfer_engine({})
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        """Call on every rank, with generation paused. It returns once the workers run the new version."""
        tensors = self.source.iter_full() if hasattr(self.source, "iter_full") else iter(self.source)
        if not self.is_sender:
            deque(tensors, maxlen=0)  # Gathering a sharded tensor takes every rank.
            return
        self._sent += 1
        with publish(tensors, self._info.name, f"{self._sent}-{self._run}", **self._info.settings) as version:
            self.client.start_weight_update()
            self.client.update_weights({"model": version.model, "seeds": [version.url]})
            self.client.finish_weight_update()


register_backend()
