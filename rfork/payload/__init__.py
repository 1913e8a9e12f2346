"""What the swarm moves: an identity, segments of bytes, and a digest for each chunk. No torch."""
