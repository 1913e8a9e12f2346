"""A seed's side of the swarm: its publications, their readers, and its HTTP routes."""
