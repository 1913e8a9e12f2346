"""Transfer agents: one interface over Mooncake, NIXL and `stream`. See docs/reference/transfer-agents.md."""

from rfork.payload.regions import RegionExtractor, RegionGroup
from rfork.transfer.backends import create_agent, is_installed
from rfork.transfer.base import TransferAgent
from rfork.transfer.status import TransferStatus
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferPath,
    TransferRequest,
    TransferState,
)

MOONCAKE_AVAILABLE = is_installed("mooncake")
NIXL_AVAILABLE = is_installed("nixl")

__all__ = [
    "MOONCAKE_AVAILABLE",
    "NIXL_AVAILABLE",
    "AgentConfig",
    "AgentDesc",
    "MemoryDesc",
    "MemoryDescs",
    "MemoryType",
    "RegionExtractor",
    "RegionGroup",
    "TransferAgent",
    "TransferError",
    "TransferOp",
    "TransferPath",
    "TransferRequest",
    "TransferState",
    "TransferStatus",
    "create_agent",
]
