"""The `stream` backend, which needs only sockets."""

from rfork.transfer.stream.agent import StreamAgent as StreamAgent
