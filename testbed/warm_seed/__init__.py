"""Real rfork-seed processes, their checkpoints, and a Hub on loopback."""
