"""The Mooncake backend."""

from rfork.transfer.mooncake.agent import MooncakeAgent, describe_stock_engine

__all__ = ["MooncakeAgent", "describe_stock_engine"]
