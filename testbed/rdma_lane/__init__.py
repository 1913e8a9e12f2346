"""Mooncake's real RDMA transport, between hosts that have stand-in InfiniBand devices."""
