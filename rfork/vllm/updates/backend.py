"""The workers' half of vLLM's weight-transfer backend `rfork`."""

import os
import time
import uuid
from dataclasses import dataclass, field

from pydantic import ValidationError
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from rfork.errors import ForkError, Reason, SettingsError, first_problem
from rfork.protocol.updates import Order
from rfork.updates.model import Broken
from rfork.updates.replica import record
from rfork.updates.updater import Updater
from rfork.util.log import logger


@dataclass
class RforkInitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """`RforkInitInfo` is empty: there is no group to form, so replicas may come and go."""


@dataclass
class RforkUpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """`RforkUpdateInfo` names one whole version."""

    model: str
    """NAME@VERSION, a directory, a Hub id or a URI."""
    seeds: list[str] = field(default_factory=list)
    """URLs to ask beside those that the worker's settings lead to, such as the publisher's."""


class RforkWeightTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """This is the workers' half of vLLM's weight-transfer backend `rfork`.

    `update_weights` stages, verifies and applies a version in one call, so a failure leaves the old one whole.
    """

    init_info_cls = RforkInitInfo
    update_info_cls = RforkUpdateInfo
    supports_draft_weight_update = False
    updater: Updater | None = None
    """The worker's, set once its model is loaded."""

    def init_transfer_engine(self, init_info: RforkInitInfo) -> None:
        """Do nothing, since there is no group to form."""

    def start_weight_update(self) -> None:
        """Do nothing, since nothing changes before the version has been verified."""

    def update_weights(self, update_info: dict[str, object]) -> None:
        """Unlike vLLM's own, this needs no accelerator."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: RforkUpdateInfo) -> None:
        """Called on all ranks. It raises ForkError on all of them, with the old version in place."""
        if (updater := self.updater) is None:
            raise ForkError(
                Reason.CANNOT_UPDATE, "this worker was added by elastic EP, and cannot be updated"
            )
        try:
            order = Order(
                ticket=(0, uuid.uuid4().hex),
                model=update_info.model,
                seeds=update_info.seeds,
                wait_seconds=updater.node.settings.wait_timeout,
            )
        except ValidationError as error:
            raise SettingsError(f"bad update_info: {first_problem(error)}") from None
        began = time.monotonic()
        updater.stage_and_wait(order)
        try:
            result = updater.apply(order, paused=True)
        except Broken as error:
            logger.critical("rfork: stopping, so as not to serve a mixture of two versions: %s", error)
            os._exit(1)
        record(updater, order, result.changed(pause_seconds=time.monotonic() - began))
        if failure := result.error:
            raise failure

    def finish_weight_update(self) -> None:
        """Do nothing, since `update_weights` has applied the version."""

    def shutdown(self) -> None:
        """Do nothing, since the worker stays a seed."""
