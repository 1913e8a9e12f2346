"""Getting one checkpoint into memory and on offer: from a peer if one has it, else from storage."""

import math
from contextlib import ExitStack

from rfork.checkpoint.content import checkpoint_identity
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import changed
from rfork.errors import ForkError, Reason, printable
from rfork.loading.search import Outcome, Search
from rfork.payload.identity import Identity
from rfork.payload.names import OfferedNames
from rfork.report import Journal
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.seeder import Seeder
from rfork.weights.extent import Extent
from rfork.weights.inventory import describe
from rfork.weights.manifest import Manifest, View
from seed_server.seed.arena import Arena
from seed_server.seed.budget import Budget
from seed_server.seed.checkpoint import Checkpoint
from seed_server.seed.reading import read_tensors
from seed_server.seed.shards import StoredTensor


class Holding:
    def __init__(self, checkpoint: Checkpoint, identity: Identity, budget: Budget) -> None:
        self._checkpoint = checkpoint
        self._identity = identity
        self._arena = Arena(budget, checkpoint.name)
        self._journal = Journal(printable(checkpoint.name))
        self._journal.report.identity = identity.as_dict()

    def load(self, presence: SwarmNode, node: Seeder) -> None:
        settings, journal = presence.settings, self._journal
        search = Search(
            self._identity,
            self._place,
            settings,
            presence.discovery,
            journal,
            node,
            can_read_storage=self._checkpoint.unreadable is None,
            content=self._checkpoint.content,
        )
        with ExitStack() as stack:
            stack.callback(search.end)
            if search.run() is Outcome.FORKED:
                with journal.phase("publish"):
                    search.keep_serving(node)
            elif self._checkpoint.unreadable or not settings.fallback:
                journal.failed(search.failure)
                journal.finish(settings.report_dir)
                raise CheckpointError(
                    f"no peer supplied {self._checkpoint.name} ({str(search.failure).rstrip('.')}), "
                    f"and {self._checkpoint.unreadable or '`fallback` is off, so storage is not read'}"
                )
            else:
                journal.read_storage(search.failure)
                self._read_storage(node)
        node.record(journal.finish(settings.report_dir))

    def _place(self, manifest: Manifest) -> list[Extent]:
        ours = self._checkpoint
        if manifest.layout != "checkpoint" or manifest.nbytes > (ours.nbytes or math.inf):
            raise ForkError(Reason.BAD_MANIFEST, f"the manifest is not that of {ours.name}, or is larger")
        if ours.tensors is not None and manifest.views != _views(ours.tensors):
            raise ForkError(Reason.TENSOR_MISMATCH, f"the seed's tensors are not those of {ours.name}")
        return self._arena.allocate([storage.nbytes for storage in manifest.storages])

    def _read_storage(self, node: Seeder) -> None:
        journal, report, content = self._journal, self._journal.report, self._checkpoint.content
        self._arena.release()
        with journal.phase("storage"):
            tensors = self._checkpoint.fetch()
            stored = [tensor for tensor in tensors if tensor.nbytes]
            extents = self._arena.allocate([tensor.nbytes for tensor in stored])
            read_tensors(report.model, stored, extents, node.settings.wait_timeout)
            content.check_unchanged()
            identity = checkpoint_identity(content.name, self._checkpoint.location, node.settings)
            if identity.traits != self._identity.traits:
                raise changed(f"the configuration of {self._checkpoint.name}")
        with journal.phase("publish"):
            manifest = describe(extents, _views(tensors), identity, "checkpoint")
            report.layout, report.bytes = manifest.layout, manifest.nbytes
            node.publish(manifest, extents, model=report.model, naming=OfferedNames.of_storage(content))


def _views(tensors: list[StoredTensor]) -> list[View]:
    views, storages = [], 0
    for tensor in tensors:
        shape = tensor.shape
        stride = tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))
        views.append(
            View(tensor.name, "tensor", tensor.dtype, shape, stride, storages if tensor.nbytes else None, 0)
        )
        storages += tensor.nbytes > 0
    return views
