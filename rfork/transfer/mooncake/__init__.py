"""The Mooncake back end."""

from rfork.transfer.mooncake.agent import MooncakeAgent, describe_stock_engine

__all__ = ["MooncakeAgent", "describe_stock_engine"]
