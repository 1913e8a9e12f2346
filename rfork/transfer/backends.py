"""Which backends this machine has, and how to start one."""

import os
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec

from rfork.errors import Reason
from rfork.transfer.base import TransferAgent
from rfork.transfer.types import AgentConfig, AgentDesc, TransferError

ENGINES = ("mooncake", "nixl")
"""In order of preference."""

_AGENTS = {"mooncake": "MooncakeAgent", "nixl": "NixlAgent", "stream": "StreamAgent"}
_PACKAGES = {"mooncake": ("mooncake",), "nixl": ("nixl_cu13", "nixl_cu12")}


def is_installed(backend: str) -> bool:
    """Return whether the backend's wheel is there. It may still lack a system library: `rfork doctor` tries it."""
    return backend == "stream" or any(find_spec(package) for package in _PACKAGES.get(backend, ()))


def create_agent(
    backend: str, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None
) -> TransferAgent:
    """Start an agent of the backend `stream`, `mooncake` or `nixl`. It raises TransferError if it cannot."""
    if backend not in _AGENTS:
        raise TransferError(
            f"unknown back end {backend!r}: use {', '.join(_AGENTS)}", Reason.TRANSPORT_UNAVAILABLE
        )
    agent: TransferAgent = getattr(import_module(f"rfork.transfer.{backend}"), _AGENTS[backend])(
        config, registrar
    )
    return agent


def is_ucx_forced_to_tcp() -> bool:
    """Return whether UCX_TLS leaves NIXL no other way to a peer."""
    return set(os.getenv("UCX_TLS", "all").split(",")) <= {"tcp", "self", "cuda_copy"}
