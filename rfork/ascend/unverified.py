"""Reading from a seed that offers only RFork's routes. It has no digests, so nothing is checked."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rfork.ascend.messages import EngineInfo, ShapeInfo, TensorEntry
from rfork.errors import ForkError, Reason
from rfork.loading.load import Load, Source, SourceFailed
from rfork.loading.module import ModuleSink
from rfork.net.client import Client
from rfork.protocol.messages import MAX_MANIFEST_BYTES, RFORK_INFO_ROUTE, RFORK_SHAPE_ROUTE
from rfork.swarm.finder import Finder
from rfork.transfer import TransferAgent
from rfork.transfer.mooncake import describe_stock_engine
from rfork.transfer.types import (
    TransferError,
    TransferOp,
    TransferPath,
    TransferRequest,
    TransferState,
    descs_by_type,
)
from rfork.weights.binding import check_same_names
from rfork.weights.extent import finish_device_work
from rfork.weights.inventory import Inventory

# Mooncake's registration is quadratic in the regions that it holds.
_TENSORS_AT_A_TIME = 1024


@dataclass
class UnverifiedSeeds(Source):
    """This source reads from seeds that have only RFork's routes.

    The first that knows one of the `keys` fills the module.
    """

    sink: ModuleSink
    keys: Sequence[str]

    def fill(self, load: Load) -> None:
        finder, journal, failure = load.search.finder, load.journal, None
        if (inventory := self.sink.inventory) is None:
            raise SourceFailed
        for url in list(finder.unverified):
            started = time.monotonic()
            try:
                with journal.phase("transfer"):
                    count, path = _read(inventory, url, self.keys, finder)
            except ForkError as error:
                load.failures.add(url, error, time.monotonic() - started)
                failure = ForkError(error.reason, f"{url}: {error.detail}")
            else:
                journal.received(url, "mooncake", count, path)
                return journal.loaded("module", count, verified=False)
        raise SourceFailed(failure)


def _read(inventory: Inventory, url: str, keys: Sequence[str], finder: Finder) -> tuple[int, str]:
    """Gives the bytes read, and their path."""
    transport = finder.node.transports.choose(url, ["mooncake"])
    session, entries, shapes = _ask(finder.client, url, keys)
    # RFork lists a tied tensor under one of its names.
    listed = {id(inventory.tensors[name]) for name in entries if name in inventory.tensors}
    check_same_names(
        {n for n, t in inventory.tensors.items() if n in entries or id(t) not in listed}, entries
    )
    reads = {}
    for name, (address, numel, element_size, *_) in entries.items():
        tensor, shape = inventory.tensors[name], shapes.get(name)
        if (numel, element_size) != (tensor.numel(), tensor.element_size()) or not tensor.is_contiguous():
            raise ForkError(
                Reason.TENSOR_MISMATCH,
                f"{name} must be contiguous with {numel} elements of {element_size} bytes, as on the seed, "
                f"but has {tensor.numel()} of {tensor.element_size()}",
            )
        if shape is not None and _count(shape) != numel:
            raise ForkError(
                Reason.TENSOR_MISMATCH, f"{name} has {numel} elements, but the seed's shape is {shape}"
            )
        reads[id(tensor)] = (tensor.data_ptr(), address, numel * element_size, tensor.get_device())

    rows = list(reads.values())
    remote = descs_by_type((theirs, size, device) for _, theirs, size, device in rows)
    finish_device_work(inventory.extents)
    path = TransferPath.TCP
    with finder.node.transports.start_reader(transport, url) as agent:
        agent.load_remote_agent(url, describe_stock_engine(session, remote))
        for start in range(0, len(rows), _TENSORS_AT_A_TIME):
            path = _read_tensors(agent, url, rows[start : start + _TENSORS_AT_A_TIME])
    for name in entries.keys() & shapes.keys():
        tensor = inventory.tensors[name]
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.view(shapes[name])
    return sum(size for _, _, size, _ in reads.values()), path.value


def _read_tensors(agent: TransferAgent, url: str, rows: list[tuple[int, int, int, int]]) -> TransferPath:
    """Each row has our address, the seed's, the length and the device."""
    local = descs_by_type((ours, size, device) for ours, _, size, device in rows)
    remote = descs_by_type((theirs, size, device) for _, theirs, size, device in rows)
    for ours, theirs in zip(local, remote, strict=True):
        agent.register_memory(ours)
        request = TransferRequest(TransferOp.READ, ours, theirs, url)
        path, status = agent.get_transfer_path(request), agent.submit_transfer_requests(request)
        if status.wait() is not TransferState.SUCCESS:
            raise status.error or TransferError("the transfer failed")
        agent.deregister_memory(ours)
    return path


def _count(shape: list[int]) -> int | None:
    return math.prod(shape) if math.prod(size or 1 for size in shape) < 1 << 60 else None


def _ask(
    client: Client, url: str, keys: Sequence[str]
) -> tuple[str, dict[str, TensorEntry], dict[str, list[int]]]:
    for key in keys:
        response = client.request(
            "GET", url, RFORK_INFO_ROUTE, query={"seed_key": key}, limit=MAX_MANIFEST_BYTES
        )
        if response.status != 404:
            break
    else:
        raise ForkError(Reason.IDENTITY_MISMATCH, "the seed has another key: pass it as seed_key")
    session, entries = response.parsed(EngineInfo).rfork_transfer_engine_info
    shapes = {name: entry[3] for name, entry in entries.items() if len(entry) == 4 and entry[3] is not None}
    if len(shapes) < len(entries):
        response = client.request(
            "GET", url, RFORK_SHAPE_ROUTE, query={"seed_key": key}, limit=MAX_MANIFEST_BYTES
        )
        if response.status != 404:  # Older seeds lack the route.
            shapes = (response.parsed(ShapeInfo).rfork_transfer_engine_shape_info or {}) | shapes
    return session, entries, shapes
