"""Tensors, their manifest and their digests. Nothing here touches the network."""
