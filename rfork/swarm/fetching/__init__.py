"""A replica's side of the swarm: which chunk to ask of which seed, and the loop that does."""
