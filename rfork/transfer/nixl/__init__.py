"""The NIXL back end."""

from rfork.transfer.nixl.agent import NixlAgent as NixlAgent
