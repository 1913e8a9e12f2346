"""The NIXL backend."""

from rfork.transfer.nixl.agent import NixlAgent as NixlAgent
